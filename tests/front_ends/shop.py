"""An agent that pays for each order. It meets the tests through files in $SHOP.

An order is a word. With " ask" after it, the payment needs an approval.
"""

import asyncio
import json
import os
from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool
from google.genai import types

from session_store import idempotency_key

LEASE_SECONDS = 3


def file_of(order, kind):
    return Path(os.environ["SHOP"], f"{order.split()[0]}.{kind}")


async def pay(order: str, tool_context):
    with file_of(order, "paid").open("a") as lines:
        print(idempotency_key(tool_context), file=lines)
    if file_of(order, "kill").exists():
        file_of(order, "kill").unlink()
        os.kill(os.getpid(), 9)
    while file_of(order, "held").exists():
        await asyncio.sleep(0.02)
    return "paid"


class Clerk(BaseLlm):
    """It has the order paid. Then it raises each error that the test has left for it, one at each call."""

    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        *_, order = (
            part.text for each in llm_request.contents for part in each.parts if each.role == "user" and part.text
        )
        if order.startswith("{"):
            order = json.loads(order)["data"]["order"]
        if not any(part.function_response for part in llm_request.contents[-1].parts):
            yield LlmResponse(
                content=types.ModelContent(types.Part.from_function_call(name="pay", args={"order": order}))
            )
            return
        errors = file_of(order, "errors")
        if errors.exists() and (left := errors.read_text().splitlines()):
            errors.write_text("\n".join(left[1:]))
            raise RuntimeError(left[0])
        yield LlmResponse(content=types.ModelContent(f"Paid for {order}."))


def clerk(*more_tools):
    tool = FunctionTool(pay, require_confirmation=lambda order, **_: order.endswith("ask"))
    return LlmAgent(name="shop", description="Pays.", model=Clerk(), tools=[tool, *more_tools])
