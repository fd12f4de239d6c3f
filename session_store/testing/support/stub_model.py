"""A model with no memory of its own, so that its answers show what the session put in its prompt."""

from collections.abc import AsyncGenerator
from typing import Any

from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import Field

from session_store.testing.support.events import message


class StubModel(BaseLlm):
    """Calls each tool in `calls` whose result is not yet in the prompt, and then answers with text."""

    model: str = "stub"
    calls: dict[str, dict[str, Any]] = Field(default_factory=dict)
    asks_until: str | None = None
    """Until this word is in the prompt, the model asks for more and calls no tool."""
    says: str | None = None
    watches: list[str] = Field(default_factory=list)
    """Without `says`, it answers with those of these words that its prompt holds, in the prompt's order."""

    async def generate_content_async(
        self, llm_request: LlmRequest, stream: bool = False
    ) -> AsyncGenerator[LlmResponse, None]:
        yield LlmResponse(content=self._answer(llm_request.contents))

    def _answer(self, prompt: list[types.Content]) -> types.Content:
        parts = [part for content in prompt for part in content.parts or []]
        results = [part.function_response for part in parts if part.function_response]
        text = " ".join(
            str(part.function_response.response) if part.function_response else part.text or "" for part in parts
        )
        if self.asks_until and self.asks_until not in text:
            return message("Tell me more.")
        for name, arguments in self.calls.items():
            if all(result.name != name for result in results):
                call = types.FunctionCall(name=name, args=arguments)
                return types.Content(role="model", parts=[types.Part(function_call=call)])
        seen = sorted((word for word in self.watches if word in text), key=text.index)
        # In capitals, so that this answer does not itself match a watched word in a later prompt.
        return message(self.says or " ".join(["saw", *seen]).upper())
