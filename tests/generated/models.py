"""A model that follows a plan. It names another amount each time that it is asked."""

import asyncio
import hashlib
import json
import re

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from tests.generated.work import receipt

_RANDOM = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_USAGE = types.GenerateContentResponseUsageMetadata(prompt_token_count=1000, candidates_token_count=1)
CODE = "```python\nmail()\n```"
FIRST_WORDS = "One moment"


class Overloaded(Exception):
    pass


def position_of(name, context):
    """How often the agent's model has answered since the user's last message. A prompt may have been compacted."""
    position, branch = 0, context._invocation_context.branch
    for event in context.session.events:
        is_a_nodes_input = event.node_info.path or not event.invocation_id  # The earliest releases give it no path.
        if event.author == "user" and not is_a_nodes_input and event.content and event.content.parts[0].text:
            position = 0
        has_code = event.content and any(part.executable_code for part in event.content.parts)
        speaker = event.author if has_code else (event.custom_metadata or {}).get("by")
        position += speaker == name and event.branch == branch
    return position


def fingerprint(request):
    """Of the prompt, so that it shows in the events if a model is told something else after a crash.

    The order is left out, as the events of parallel branches have none.
    """
    parts = [part.model_dump(exclude_none=True, mode="json") for each in request.contents for part in each.parts or ()]
    texts = sorted("".join(sorted(_RANDOM.sub("", json.dumps(part)))) for part in parts)
    texts += re.findall(r"Position .*", str(request.config and request.config.system_instruction))
    return f"{len(texts)} parts, {hashlib.sha256(repr(texts).encode()).hexdigest()[:8]}"


class PlannedModel(BaseLlm):
    """The agent's instruction gives it its position. After its plan it answers in words, and in a loop begins again."""

    model: str = "planned"
    name: str = ""
    # Each item is a list of calls, as pairs of a name and arguments, or else CODE.
    plan: list = []  # noqa: RUF012
    passes: int = 1
    fixed_ids: bool = False
    speaks_first: bool = False
    fails_at_the_end: bool = False
    delay: float = 0

    async def generate_content_async(self, llm_request, stream=False):
        await asyncio.sleep(self.delay)
        found = re.search(r"Position (\d+)", str(llm_request.config and llm_request.config.system_instruction))
        done, position = divmod(int(found[1]) if found else 0, len(self.plan) + 1)
        told = fingerprint(llm_request)
        if done >= self.passes or position == len(self.plan):
            if self.fails_at_the_end:
                raise Overloaded(told)
            words = [f"{self.name} was told {told}, ", f"and quotes {receipt()}"]
            for chunk in words if stream else ():
                yield LlmResponse(content=types.ModelContent(chunk), partial=True)
            yield self.answer([types.Part(text="".join(words))], told)
        elif self.plan[position] == CODE:
            yield self.answer([types.Part(text=CODE)], told)
        else:
            if self.speaks_first:
                yield LlmResponse(content=types.ModelContent(f"{FIRST_WORDS}, {receipt()}"), usage_metadata=_USAGE)
            yield self.answer([self.call(*each) for each in self.plan[position]], told)

    def call(self, name, arguments):
        filled = {key: value or f"amount {receipt()}" for key, value in arguments.items()}
        return types.Part(
            function_call=types.FunctionCall(name=name, args=filled, id="call_0" if self.fixed_ids else None)
        )

    def answer(self, parts, told):
        metadata = {"by": self.name, "told": told}
        return LlmResponse(
            content=types.Content(role="model", parts=parts), custom_metadata=metadata, usage_metadata=_USAGE
        )
