"""The apps that the servers of the HTTP tests load. They meet the tests through files in $PAYMENTS."""

import asyncio
import os
import re
from pathlib import Path

from google.adk import Workflow
from google.adk.agents import LlmAgent
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.adk.workflow import JoinNode
from google.genai import types

from session_store import idempotency_key


async def charge(context):
    """Adds a line to the session's counter, then waits for as long as the test holds the payment."""
    counter = Path(os.environ["PAYMENTS"], context.session.id)
    with counter.open("a") as lines:
        print(idempotency_key(context), file=lines)
    while counter.with_suffix(".held").exists():
        await asyncio.sleep(0.02)


def approval(id, result=None):
    def ask(node_input):
        if node_input.parts[0].text == "fail":
            raise RuntimeError("an unrelated turn fails")
        if node_input.parts[0].text == "go":
            yield RequestInput(interrupt_id=id, message="Pay?", response_schema=bool)

    async def pay(ctx, node_input):
        if node_input is True:
            await charge(ctx)
        return result

    ask.__name__, pay.__name__ = f"ask_{id}", f"pay_{id}"
    return "START", ask, pay


async def ship(n: int, tool_context):
    await charge(tool_context)
    return "sent"


class AsksToShipTwice(BaseLlm):
    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        if len(llm_request.contents) > 1:
            yield LlmResponse(content=types.ModelContent("done"))
        else:
            parts = [types.Part.from_function_call(name="ship", args={"n": n}) for n in range(2)]
            yield LlmResponse(content=types.ModelContent(parts))


class Dictated(BaseLlm):
    """Repeats the message word by word. After a word with "!" it waits, while a file of that name exists."""

    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        text = llm_request.contents[-1].parts[0].text
        for word in re.findall(r"\S+\s*", f"You said: {text}"):
            if stream:
                yield LlmResponse(content=types.ModelContent(word), partial=True)
            while "!" in word and Path(os.environ["PAYMENTS"], word.strip()).exists():
                await asyncio.sleep(0.02)
        yield LlmResponse(content=types.ModelContent(f"You said: {text}"))


parrot = LlmAgent(name="parrot", model=Dictated())
join = JoinNode(name="join")
single = Workflow(name="single", edges=[approval("q")])
unvisited = Workflow(name="unvisited", edges=[approval("q")])
double = Workflow(name="double", edges=[(*approval(id, "paid"), join) for id in "12"])
chat = LlmAgent(name="chat", model=AsksToShipTwice(), tools=[FunctionTool(ship, require_confirmation=True)])
