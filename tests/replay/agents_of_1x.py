"""Agents that run on 1.x and on 2.x. As a script, it holds their conversations in ADK's own tables.

Its arguments are the database's URL, and a file for what happened in each conversation.
"""

import asyncio
import json
import sys
from pathlib import Path

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps.app import App, EventsCompactionConfig, ResumabilityConfig
from google.adk.events import Event, EventActions
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions import DatabaseSessionService
from google.adk.tools import FunctionTool, LongRunningFunctionTool, exit_loop
from google.adk.tools.agent_tool import AgentTool
from google.genai import types
from pydantic import BaseModel

work = []
APPROVE, REFUSE, FINISHED, REWIND = {"confirmed": True}, {"confirmed": False}, {"status": "finished"}, None


class Model(BaseLlm):
    """Makes its calls, and speaks once they have results."""

    model: str = "stub"
    calls: tuple = ()
    says: str = "done"

    async def generate_content_async(self, llm_request, stream=False):
        work.append("model")
        has_results = any(part.function_response for each in llm_request.contents[-1:] for part in each.parts)
        calls = [types.Part.from_function_call(name=name, args=args) for name, args in self.calls if not has_results]
        yield LlmResponse(content=types.Content(role="model", parts=calls or [types.Part(text=self.says)]))


class Order(BaseModel):
    item: str
    count: int = 1


class Gate(BaseAgent):
    async def _run_async_impl(self, ctx):
        rounds = ctx.session.state.get("rounds", 0) + 1
        actions = EventActions(state_delta={"rounds": rounds}, escalate=rounds % 2 == 0)
        yield Event(author=self.name, invocation_id=ctx.invocation_id, branch=ctx.branch, actions=actions)


def pay(amount: int, tool_context):
    work.append("pay")
    tool_context.state["paid"] = tool_context.state.get("paid", 0) + amount
    tool_context.state["user:last"] = amount
    tool_context.state["temp:receipt"] = "r"
    return {"paid": amount}


def pack(item: str, tool_context):
    work.append("pack")
    tool_context.state["packed"] = item
    return "packed"


def log():
    work.append("log")


def quote(tool_context):
    work.append("quote")
    tool_context.actions.skip_summarization = True
    return {"price": 3}


def hand_over(tool_context):
    work.append("hand_over")
    tool_context.actions.transfer_to_agent = "billing"


def refund(tool_context):
    work.append("refund")
    if not tool_context.tool_confirmation:
        tool_context.request_confirmation(hint="Refund?")
        return {"status": "asked"}
    return {"status": "refunded"}


def export():
    work.append("export")
    return {"status": "started"}


def counts(key):
    def callback(callback_context=None, tool_context=None, **_):
        state = (callback_context or tool_context).state
        state[key] = state.get(key, 0) + 1

    return callback


def agent(name, *calls, says=None, **options):
    return LlmAgent(name=name, model=Model(calls=calls, says=says or f"{name} speaks"), **options)


PAY, PACK = ("pay", {"amount": 5}), ("pack", {"item": "tea"})
TRANSFER = ("transfer_to_agent", {"agent_name": "billing"})
CALLBACKS = [f"{when}_{what}_callback" for when in ("before", "after") for what in ("agent", "model", "tool")]
TALK = ("one", "two", "three")


def payer(name="clerk", **options):
    return agent(name, PAY, tools=[pay], **options)


def careful():
    return agent("clerk", PAY, tools=[FunctionTool(pay, require_confirmation=True)])


def exporter():
    return agent("clerk", ("export", {}), tools=[LongRunningFunctionTool(export)])


def around(middle):
    return SequentialAgent(name="line", sub_agents=[agent("first"), middle, agent("last")])


def resumable(root):
    return App(name="shop", root_agent=root, resumability_config=ResumabilityConfig(is_resumable=True))


def compacted(root):
    config = EventsCompactionConfig(compaction_interval=2, overlap_size=1)
    return App(name="shop", root_agent=root, events_compaction_config=config)


def closed(**_):
    return types.Content(role="model", parts=[types.Part(text="closed")])


# By session id: the agent, and what the user sends.
CONVERSATIONS = {
    "tools": (payer(), TALK),
    "parallel_calls": (agent("clerk", PAY, PACK, tools=[pay, pack]), TALK),
    "no_result": (agent("clerk", ("log", {}), tools=[log]), TALK),
    "no_summary": (agent("clerk", ("quote", {}), tools=[quote], output_key="answer"), TALK),
    "transfer": (agent("desk", TRANSFER, sub_agents=[payer("billing")]), TALK),
    "transfer_one_way": (
        agent("desk", TRANSFER, sub_agents=[agent("billing", disallow_transfer_to_parent=True)]),
        TALK,
    ),
    "transfer_by_tool": (agent("desk", ("hand_over", {}), tools=[hand_over], sub_agents=[agent("billing")]), TALK),
    "transfer_with_callbacks": (
        agent("desk", TRANSFER, sub_agents=[agent("billing")], after_agent_callback=counts("n"), output_key="answer"),
        TALK,
    ),
    "transfer_to_sequence": (
        agent("desk", TRANSFER, sub_agents=[SequentialAgent(name="billing", sub_agents=[agent("a"), agent("b")])]),
        TALK,
    ),
    "sequence": (around(payer(output_key="answer")), TALK),
    "parallel": (around(ParallelAgent(name="both", sub_agents=[payer(), agent("b", output_key="b")])), TALK),
    "loop": (
        around(
            LoopAgent(
                name="loop", max_iterations=3, sub_agents=[agent("a"), agent("b", ("exit_loop", {}), tools=[exit_loop])]
            )
        ),
        TALK,
    ),
    "custom_agent": (LoopAgent(name="loop", max_iterations=3, sub_agents=[agent("a"), Gate(name="gate")]), TALK),
    "agent_tool": (
        agent("clerk", ("inner", {"request": "hi"}), tools=[AgentTool(payer("inner", output_key="inner"))]),
        TALK,
    ),
    "agent_tool_no_summary": (
        agent("clerk", ("inner", {"request": "hi"}), tools=[AgentTool(agent("inner"), skip_summarization=True)]),
        TALK,
    ),
    "callbacks": (payer(**{name: counts(name) for name in CALLBACKS}), TALK),
    "callback_answers": (agent("clerk", before_agent_callback=closed, output_key="answer"), TALK),
    "output_key": (payer(output_key="answer"), TALK),
    "output_schema": (agent("clerk", says='{"item": "tea"}', output_schema=Order, output_key="order"), TALK),
    "output_schema_with_tools": (
        agent("clerk", ("set_model_response", {"item": "tea"}), tools=[pay], output_schema=Order, output_key="order"),
        TALK,
    ),
    "confirmation": (careful(), ("one", APPROVE, "two", REFUSE)),
    "confirmation_resumable": (resumable(careful()), ("one", APPROVE, "two", REFUSE)),
    "confirmation_by_tool": (agent("clerk", ("refund", {}), tools=[refund]), ("one", APPROVE)),
    "confirmation_in_sequence": (around(careful()), ("one", APPROVE)),
    "confirmation_in_resumable_sequence": (resumable(around(careful())), ("one", APPROVE)),
    "long_running": (exporter(), ("one", FINISHED, "two")),
    "long_running_resumable": (resumable(exporter()), ("one", FINISHED, "two")),
    "compaction": (compacted(payer()), (*TALK, "four", "five")),
    "rewind": (payer(before_agent_callback=counts("turns")), ("one", "two", REWIND, "three")),
    "waiting": (careful(), ("one",)),
    "waiting_resumable": (resumable(careful()), ("one",)),
    "waiting_in_resumable_sequence": (resumable(around(careful())), ("one",)),
}


def runner_of(name, service):
    root = CONVERSATIONS[name][0]
    return Runner(app=root if isinstance(root, App) else App(name="shop", root_agent=root), session_service=service)


async def send(runner, name, message):
    """Text is sent as it is, and a dict answers the last interrupt. Returns what each agent did, and the state."""
    key = {"user_id": name, "session_id": name}
    events = (await runner.session_service.get_session(app_name="shop", **key)).events
    if message is REWIND:
        return await runner.rewind_async(**key, rewind_before_invocation_id=events[-1].invocation_id)
    if isinstance(message, str):
        part = types.Part(text=message)
    else:
        asked = [
            call
            for each in events
            for call in each.get_function_calls()
            if call.id in (each.long_running_tool_ids or ())
        ]
        part = types.Part(function_response={"id": asked[-1].id, "name": asked[-1].name, "response": message})
    done = {}
    async for event in runner.run_async(**key, new_message=types.Content(role="user", parts=[part])):
        for each in (event.content and event.content.parts) or ():
            if step := each.text or (each.function_call and f"{each.function_call.name}()"):
                done.setdefault(event.author, []).append(step)
    # Some releases compact in a task of their own.
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    return {"done": done, "state": (await runner.session_service.get_session(app_name="shop", **key)).state}


async def main(url, outcomes_file):
    service, outcomes = DatabaseSessionService(url), {}
    for name, (_, messages) in CONVERSATIONS.items():
        if REWIND not in messages or hasattr(Runner, "rewind_async"):
            await service.create_session(app_name="shop", user_id=name, session_id=name)
            outcomes[name] = [await send(runner_of(name, service), name, message) for message in messages]
    Path(outcomes_file).write_text(json.dumps(outcomes))
    if closing := service.db_engine.dispose():
        await closing


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
