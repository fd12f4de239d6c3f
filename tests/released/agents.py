"""The agents whose runs the fixtures hold. Their names and shapes go into idempotency keys, so do not change them."""

from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.events import RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.tools import FunctionTool
from google.adk.workflow import FunctionNode
from google.genai import types

from session_store import idempotency_key, operations


class Provider:
    """Stands for a payment provider, and notes the key of each request. `on_pay` is awaited in mid-payment."""

    def __init__(self, on_pay=None):
        self.requests, self.on_pay = [], on_pay

    async def request(self, step, context, effect=""):
        self.requests.append([step, idempotency_key(context, effect)])
        if step == "pay" and self.on_pay:
            await self.on_pay()
        return f"{step}: done"


class Clerk(BaseLlm):
    """Calls `pay`, with the last message as the call's id, and then reports that it has."""

    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[-1]
        answer = {"text": "Paid."} if last.function_response else {"function_call": {"name": "pay", "id": last.text}}
        yield LlmResponse(content=types.Content(role="model", parts=[types.Part(**answer)]))


def clerk(provider, require_confirmation=False):
    async def pay(tool_context):
        return await provider.request("pay", tool_context)

    return LlmAgent(name="clerk", model=Clerk(), tools=[FunctionTool(pay, require_confirmation=require_confirmation)])


def careful_clerk(provider):
    return clerk(provider, require_confirmation=True)


def checkout(provider):
    async def reserve(ctx):
        return await provider.request("reserve", ctx)

    async def pay(ctx):
        return await provider.request("pay", ctx)

    async def ship(ctx):
        return await provider.request("ship", ctx)

    return Workflow(name="checkout", edges=[("START", reserve, pay, ship)])


def instalments(provider):
    """A loop of two passes. Each asks a human, and then has an agent call a tool."""

    async def bill(ctx):
        await provider.request("bill", ctx)
        await provider.request("bill's fee", ctx, "fee")
        return Event(output="billed", state={"instalment": ctx.state.get("instalment", 0) + 1})

    async def ask(ctx):
        await provider.request("ask", ctx)
        name = f"instalment-{ctx.state['instalment']}"
        yield name if name in ctx.resume_inputs else RequestInput(interrupt_id=name, response_schema=bool)

    async def receipt(ctx):
        return await provider.request("receipt", ctx)

    async def settle(ctx):
        await ctx.run_node(receipt)
        done = await provider.request("settle", ctx)
        return Event(output=done, route="again" if ctx.state["instalment"] < 2 else "paid")

    async def ship(ctx):
        return await provider.request("ship", ctx)

    asking, settling = (FunctionNode(func=each, rerun_on_resume=True) for each in (ask, settle))
    edges = [("START", bill, asking, clerk(provider), settling), (settling, {"again": bill, "paid": ship})]
    return Workflow(name="instalments", edges=edges)


def runner_for(kind, service, agent, provider, **options):
    """A `Runner` or a `DurableRunner` for the agent that has this name here."""
    root = globals()[agent](provider)
    options |= {"agent" if isinstance(root, LlmAgent) else "node": root}
    return kind(app_name="shop", session_service=service, auto_create_session=True, **options)


async def send(runner, session_id, message=None, user_id="alice", **options):
    if isinstance(message, str):
        message = types.Content(role="user", parts=[types.Part(text=message)])
    run = runner.run_async(user_id=user_id, session_id=session_id, new_message=message, **options)
    return [event async for event in run]


async def approve(runner, session_id):
    [interrupt] = (await operations.list_interrupts(runner.session_service, session_id=session_id)).items
    return await send(runner, session_id, interrupt.reply(True))
