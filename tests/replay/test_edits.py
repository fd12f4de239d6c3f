"""Edits that a replay must catch, edits that it must pass, and what the record cannot show."""

import asyncio
import datetime
import threading
import time
import uuid

import pytest
from google.adk import Event, Workflow
from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.models import LlmResponse
from google.adk.models.registry import LLMRegistry
from google.adk.tools import AgentTool, BaseTool, FunctionTool, exit_loop
from google.adk.tools.base_toolset import BaseToolset
from google.genai import types
from pydantic import BaseModel

from session_store import ColumnSessionService
from session_store.replay import Verdict, assert_replays, replay
from tests.replay.support import Model, found, record, work

SAME, DIFFERS, NOT_JUDGED, FAILS = Verdict.SAME, Verdict.DIFFERS, Verdict.NOT_JUDGED, Verdict.FAILS


def pay(amount: int, tool_context):
    work.append("pay")
    tool_context.state["paid"] = amount
    return "paid"


def pay_in_a_currency(amount: int, currency: str):
    work.append("pay")


pay_in_a_currency.__name__ = "pay"


class Shelf(BaseToolset):
    async def get_tools(self, readonly_context=None):
        work.append("list the toolset")
        return [FunctionTool(pay)]

    async def close(self):
        pass


class OwnTool(BaseTool):
    async def process_llm_request(self, *, tool_context, llm_request):
        llm_request.tools_dict[self.name] = self

    async def run_async(self, *, args, tool_context):
        work.append("pay")


class CallsBoth(Model):
    def _answer(self, prompt):
        if any(part.function_response for content in prompt for part in content.parts):
            return types.ModelContent("done")
        return types.ModelContent([types.Part.from_function_call(name="pay", args={"amount": n}) for n in (1, 2)])


def clerk(**changes):
    model = Model(calls={"pay": {"amount": 5}}, says="thanks")
    return LlmAgent(**{"name": "clerk", "model": model, "tools": [pay], "output_key": "answer", **changes})


def speaker(name, **options):
    return LlmAgent(**{"name": name, "model": Model(says=f"{name} speaks"), "output_key": name, **options})


def team(kind, *names, **options):
    return kind(name="team", sub_agents=[speaker(name) for name in names], **options)


def desk(specialist="billing"):
    model = Model(calls={"transfer_to_agent": {"agent_name": "billing"}})
    return LlmAgent(name="desk", model=model, sub_agents=[speaker(specialist)])


def flow(route="big", *more):
    def triage():
        work.append("triage")
        return Event(output=1, route="big", state={"size": "big"})

    def charge():
        work.append("charge")
        return "charged"

    return Workflow(name="flow", edges=[("START", *more, triage), (triage, {route: charge})])


def audit():
    work.append("audit")
    return "audited"


def sets(key, value):
    def callback(callback_context, **_):
        callback_context.state[key] = value(callback_context.state) if callable(value) else value

    return callback


def counts_calls(tool_context, **_):
    tool_context.state["calls"] = tool_context.state.get("calls", 0) + 1


def signs(llm_response, **_):
    if text := llm_response.content.parts[0].text:
        return LlmResponse(content=types.ModelContent(f"{text} -- the shop"))


def refuses(**_):
    return LlmResponse(content=types.ModelContent("no"))


def stamps(_):
    return [time.time(), datetime.datetime.now().isoformat(), str(uuid.uuid4()), uuid.uuid4().hex]


def same(build):
    return build, build


HARMLESS = {
    "a reworded prompt": (clerk, lambda: clerk(instruction="Be brief.", description="A clerk.")),
    "a model by its name": (clerk, lambda: clerk(model="gemini-2.5-pro")),
    "an added tool": (clerk, lambda: clerk(tools=[audit, pay])),
    "a tool moved to a toolset": (clerk, lambda: clerk(tools=[Shelf()])),
    "a tool of another class": (clerk, lambda: clerk(tools=[OwnTool(name="pay", description="")])),
    "a toolset": same(lambda: clerk(tools=[Shelf()])),
    "parallel calls": same(lambda: clerk(model=CallsBoth())),
    "a transfer": same(desk),
    "a sequence": same(lambda: team(SequentialAgent, "a", "b")),
    "parallel agents in another order": (lambda: team(ParallelAgent, "a", "b"), lambda: team(ParallelAgent, "b", "a")),
    "a loop": same(lambda: team(LoopAgent, "a", "b", max_iterations=2)),
    "a loop that a tool ends": same(
        lambda: LoopAgent(
            name="l",
            max_iterations=2,
            sub_agents=[speaker("a"), clerk(model=Model(calls={"exit_loop": {}}), tools=[exit_loop])],
        )
    ),
    "an AgentTool": same(lambda: clerk(model=Model(calls={"a": {"request": "hi"}}), tools=[AgentTool(speaker("a"))])),
    "ids and times": same(lambda: clerk(before_agent_callback=sets("stamps", stamps))),
    "a counter": same(lambda: clerk(before_agent_callback=sets("n", lambda state: state.get("n", 0) + 1))),
    "a counter after each tool": same(lambda: clerk(after_tool_callback=counts_calls)),
    "counters around a tool": same(
        lambda: clerk(
            before_agent_callback=sets("n", lambda state: state.get("n", 0) + 1), after_tool_callback=counts_calls
        )
    ),
    "a callback in the model's place": same(lambda: clerk(before_model_callback=refuses)),
    "a workflow": same(flow),
}
HARMFUL = {
    "a removed tool": (clerk, lambda: clerk(tools=[]), "no longer has the tool pay"),
    "a new required argument": (clerk, lambda: clerk(tools=[pay_in_a_currency]), "the result of the tool pay"),
    "a new confirmation": (
        clerk,
        lambda: clerk(tools=[FunctionTool(pay, require_confirmation=True)]),
        "adk_request_confirmation",
    ),
    "a renamed agent": (clerk, lambda: clerk(name="teller"), "agent teller asks its model"),
    "a renamed output_key": (clerk, lambda: clerk(output_key="reply"), "the state key 'answer'"),
    "a callback that blocks the model": (
        clerk,
        lambda: clerk(before_model_callback=refuses),
        "tool pay no longer runs",
    ),
    "a callback that blocks a tool": (clerk, lambda: clerk(before_tool_callback=lambda **_: {"no": 1}), "the tool pay"),
    "another value in state": (
        lambda: clerk(before_agent_callback=sets("tier", "gold")),
        lambda: clerk(before_agent_callback=sets("tier", "silver")),
        "the state key 'tier'",
    ),
    "another date in state": (
        lambda: clerk(before_agent_callback=sets("due", "2001-01-01")),
        lambda: clerk(before_agent_callback=sets("due", "2001-01-02")),
        "the state key 'due'",
    ),
    "another answer from a callback": (
        lambda: speaker("a", output_key=None, before_agent_callback=lambda **_: types.ModelContent("closed")),
        lambda: speaker("a", output_key=None, before_agent_callback=lambda **_: types.ModelContent("open")),
        "the final answer",
    ),
    "another order": (lambda: team(SequentialAgent, "a", "b"), lambda: team(SequentialAgent, "b", "a"), "in place of"),
    "a removed agent": (lambda: team(ParallelAgent, "a", "b"), lambda: team(ParallelAgent, "a"), "no longer runs"),
    "a shorter loop": (
        lambda: team(LoopAgent, "a", "b", max_iterations=2),
        lambda: team(LoopAgent, "a", "b", max_iterations=1),
        "no longer runs",
    ),
    "a renamed route": (flow, lambda: flow("large"), "flow@1/charge@1 no longer runs"),
    "an added node": (flow, lambda: flow("big", audit), "flow@1/audit@1 runs"),
}


@pytest.fixture
def replayed(sqlite_url, monkeypatch):
    async def run(old, new, state=None, **options):
        await record(sqlite_url, old, "one", "two", state=state)
        monkeypatch.setattr(LLMRegistry, "new_llm", lambda name: work.append("build a model client"))
        return await replay(new, sqlite_url, **options)

    return run


@pytest.mark.parametrize("edit", HARMLESS)
async def test_it_passes(replayed, edit):
    report = await replayed(*(build() for build in HARMLESS[edit]))
    assert (found(report)[0], report.ok) == (SAME, True), report.lines()


@pytest.mark.parametrize("edit", HARMFUL)
async def test_it_catches(replayed, edit):
    old, new, expected = HARMFUL[edit]
    report = await replayed(old(), new())
    verdict, cause = found(report)
    assert (verdict, expected in cause, report.ok) == (DIFFERS, True, False), report.lines()


async def test_it_catches_a_transfer_to_an_agent_that_is_gone(replayed):
    report = await replayed(desk(), desk("invoices"))
    assert found(report)[0] in (FAILS, DIFFERS), report.lines()


async def test_it_catches_a_removed_confirmation(sqlite_url):
    await record(sqlite_url, clerk(tools=[FunctionTool(pay, require_confirmation=True)]), "one", True)
    assert found(await replay(clerk(), sqlite_url)) == (DIFFERS, "the tool pay runs without asking for confirmation")


async def test_it_catches_a_prompt_that_needs_state_which_old_sessions_lack(replayed):
    assert found(await replayed(clerk(), clerk(instruction="Greet {customer}."))) == (FAILS, "it raises KeyError")


async def test_a_key_that_was_overwritten_is_tried_with_its_first_recorded_value(replayed):
    agent = clerk(instruction="You said {answer}.")
    assert found(await replayed(agent, agent, state={"answer": "nothing"}))[0] is SAME


def note():
    work.append("note")


@pytest.mark.parametrize(
    ("old", "new", "state", "reason"),
    [
        (*same(lambda: clerk(after_model_callback=signs)), {}, "a callback changes the answers"),
        (
            *same(lambda: clerk(after_tool_callback=lambda tool_response, **_: {"was": tool_response})),
            {},
            "results of pay",
        ),
        (flow, lambda: flow("big", note), {}, "flow@1/note@1 left no event"),
    ],
)
async def test_what_the_record_cannot_show_is_not_judged(sqlite_url, old, new, state, reason):
    await record(sqlite_url, old(), "one", state=state)
    report = await replay(new(), sqlite_url)
    verdict, cause = found(report)
    assert (verdict, reason in cause, report.ok) == (NOT_JUDGED, True, False), report.lines()


async def test_a_turn_that_crashed_is_not_judged_and_fails_only_a_strict_run(sqlite_url):
    def pay(amount: int):
        raise ConnectionError

    await record(sqlite_url, clerk(), "one")
    with pytest.raises(ConnectionError):
        await record(sqlite_url, clerk(tools=[pay]), "one")
    assert assert_replays(clerk(), sqlite_url).counts == {NOT_JUDGED: 1, SAME: 1}
    with pytest.raises(AssertionError, match="failed or was cut off"):
        assert_replays(clerk(), sqlite_url, strict=True)


class Grade(BaseModel):
    points: int


def graded(**options):
    return Workflow(name="flow", edges=[("START", speaker("a", model=Model(says='{"points": 1}'), **options))])


async def test_an_answer_that_was_stored_without_its_parsed_value_is_the_same(sqlite_url, tmp_path):
    await record(sqlite_url, graded(output_schema=Grade), "one", session_id="s")
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.get_session(app_name="shop", user_id="u", session_id="s")
    session.events[-1].output, session.events[-1].node_info.message_as_output = None, True
    (file := tmp_path / "session.json").write_text(session.model_dump_json())
    assert found(await replay(graded(output_schema=Grade), file))[0] is SAME
    assert found(await replay(graded(), file))[0] is DIFFERS


async def test_named_keys_are_ignored(replayed):
    old, new = (clerk(before_agent_callback=sets("build", {"host": name, "n": 1})) for name in "ab")
    assert found(await replayed(old, new, ignore=["host"]))[0] is SAME


async def test_real_tools_and_models_run_only_when_asked_for(replayed, sqlite_url):
    def pay(amount: int):
        work.append("pay")
        return "declined"

    assert (await replayed(clerk(), clerk(tools=[pay]), run_tools=True)).counts == {DIFFERS: 1}
    assert work == ["pay"]
    work.clear()
    assert (await replay(clerk(), sqlite_url, run_models=True)).counts == {SAME: 1}
    assert work == ["model"] * 3


@pytest.mark.parametrize("how", ["awaits", "blocks", "raises"])
async def test_a_session_that_hangs_or_raises_does_not_stop_the_rest(sqlite_url, how):
    wake = threading.Event()

    async def trouble(callback_context):
        if callback_context.session.id == "bad" and how == "raises":
            raise SystemError("\x1b[2J")
        if callback_context.session.id == "bad":
            await asyncio.Future() if how == "awaits" else wake.wait()

    for name in ("before", "bad", "after"):
        await record(sqlite_url, clerk(), "one", session_id=name)
    report = await replay(clerk(before_agent_callback=trouble), sqlite_url, timeout=3)
    wake.set()
    await asyncio.sleep(0.1)
    assert (report.counts, report.groups[0].sessions, work) == ({FAILS: 1, SAME: 2}, [("shop", "u", "bad")], [])
    assert "\x1b" not in "".join(report.lines())


async def test_the_agent_does_real_work_again_outside_a_replay(replayed, sqlite_url):
    agent = clerk()
    await replayed(agent, agent)
    seen = []
    agent.after_agent_callback = lambda **_: seen.extend(work)
    await record(sqlite_url, agent, "one")
    assert seen == ["model", "pay", "model"]
