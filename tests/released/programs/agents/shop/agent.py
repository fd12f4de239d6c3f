"""A shop's refunds as a workflow, and its help desk as an agent on a stub model."""

from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.events import RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.tools import FunctionTool
from google.genai import types
from pydantic import BaseModel


class Decision(BaseModel):
    ok: bool


def check(node_input: str):
    amount = int(node_input)
    return Event(output=amount, route="large" if amount > 100 else "small", state={"amount": amount})


def ask(ctx):
    amount = ctx.state["amount"]
    yield RequestInput(interrupt_id="ask-1", message=f"Refund {amount}?", payload=amount, response_schema=Decision)


def refund(ctx):
    return f"refunded {ctx.state['amount']}"


def refunds(ask=ask):
    return Workflow(name="refunds", edges=[("START", check), (check, {"large": ask, "small": refund}), (ask, refund)])


root_agent = refunds()


class Stub(BaseLlm):
    """Calls `find_order`, and then answers."""

    model: str = "stub"
    answer: str = "It is on its way."

    async def generate_content_async(self, llm_request, stream=False):
        call = {"function_call": {"name": "find_order", "args": {"number": 7}}}
        part = {"text": self.answer} if llm_request.contents[-1].parts[-1].function_response else call
        usage = {"prompt_token_count": 10, "candidates_token_count": 2, "total_token_count": 12}
        yield LlmResponse(content={"role": "model", "parts": [part]}, usage_metadata=usage, model_version="stub")


def find_order(number: int):
    return {"shipped": True}


def help_desk(tool=find_order, model=None, require_confirmation=False, **options):
    tools = [FunctionTool(tool, require_confirmation=require_confirmation)]
    return LlmAgent(name="desk", model=model or Stub(), tools=tools, **options)


def message(text):
    return types.Content(role="user", parts=[types.Part(text=text)])


async def send(runner, session_id, content, user_id="alice", **options):
    content = message(content) if isinstance(content, str) else content
    run = runner.run_async(user_id=user_id, session_id=session_id, new_message=content, **options)
    return [event async for event in run]
