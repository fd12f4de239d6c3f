"""What the record lacks excuses only the differences that it can cause, and only in its own turn."""

import asyncio
import contextlib
import json
import zlib

import pytest
from google.adk import Workflow
from google.adk.agents import LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.code_executors import UnsafeLocalCodeExecutor
from google.genai import types

from session_store import ColumnSessionService, DurableRunner
from session_store.replay import Verdict, replay
from tests.replay.support import Model, found, record, runner_for, send, work
from tests.replay.test_edits import audit, clerk, pay, sets, signs, speaker

SAME, DIFFERS, NOT_JUDGED, FAILS = Verdict.SAME, Verdict.DIFFERS, Verdict.NOT_JUDGED, Verdict.FAILS
SEEDED = {"visits": 7, "paid": 0, "log": ["x"], "user:tier": "gold", "plan": {"seats": 11}}


def by_tier(callback_context):
    callback_context.state["discount"] = 10 if callback_context.state["plan"] == "basic" else 0
    callback_context.state["plan"] = "used"


def hashes(callback_context):
    """No guess finds the value that it has read."""
    callback_context.state["plan"] = zlib.crc32(json.dumps(callback_context.state.get("plan")).encode())


def blocks_regulars(callback_context):
    callback_context.state["visits"] = visits = callback_context.state.get("visits", 0) + 1
    return types.ModelContent("Come back tomorrow") if visits > 100 else None


# Each reads what the record lacks.
READERS = {
    "a prompt": {"instruction": "{paid} {user:tier} {visits}"},
    "a prompt function": {"instruction": lambda context: f"{context.state['paid']} {context.state['user:tier']}"},
    "a counter": {"before_agent_callback": sets("visits", lambda state: state["visits"] + 1)},
    "a counter with a limit": {"before_agent_callback": blocks_regulars},
    "a list": {"before_model_callback": sets("log", lambda state: [*state.get("log", []), "asked"])},
    "a shared key": {"before_agent_callback": sets("greeting", lambda state: f"Dear {state.get('user:tier')} one")},
    "a value that cannot be guessed": {"before_agent_callback": hashes},
    "a callback that changes answers": {"after_model_callback": signs},
}


def looping(reader, passes=2, **changes):
    return LoopAgent(name="loop", max_iterations=passes, sub_agents=[clerk(**READERS[reader] | changes)])


EDITS = {
    "a removed tool": {"tools": []},
    "a renamed agent": {"name": "teller"},
    "a renamed output_key": {"output_key": "reply"},
    "a loop cut short": {"passes": 1},
    "a prompt that needs a new key": {"instruction": "{paid} {customer}"},
}


@pytest.mark.parametrize("reader", READERS)
async def test_a_gap_hides_no_harm(sqlite_url, reader):
    await record(sqlite_url, looping(reader), "one", state=SEEDED)
    is_closed = reader not in ("a value that cannot be guessed", "a callback that changes answers")
    assert found(await replay(looping(reader), sqlite_url))[0] is (SAME if is_closed else NOT_JUDGED)
    for name, edit in EDITS.items():
        report = await replay(looping(reader, **edit), sqlite_url)
        assert found(report)[0] is (FAILS if "instruction" in edit else DIFFERS), (name, report.lines())


async def test_a_value_is_found_among_the_constants_of_the_code_that_reads_it(sqlite_url):
    await record(sqlite_url, clerk(before_agent_callback=by_tier), "one", state={"plan": "basic"})
    assert found(await replay(clerk(before_agent_callback=by_tier), sqlite_url))[0] is SAME


async def test_a_key_that_is_worked_out_excuses_nothing(sqlite_url):
    def greets(greeting):
        def callback(callback_context):
            callback_context.state["visits"] += 1
            callback_context.state["greeting"] = greeting

        return clerk(before_agent_callback=callback)

    await record(sqlite_url, greets("hello"), "one", state=SEEDED)
    [group] = (await replay(greets("go away"), sqlite_url)).groups
    assert (group.example.verdict, group.example.details) == (
        DIFFERS,
        ("state.greeting: recorded 'hello', now 'go away'",),
    )


async def test_a_shared_key_that_has_changed_since_gives_no_alarm(sqlite_url):
    agent = clerk(**READERS["a shared key"])
    session_id = await record(sqlite_url, agent, "one", "two", state=SEEDED)
    await record(sqlite_url, agent, state={"user:tier": "silver"})
    assert (await replay(agent, sqlite_url, session_id=session_id)).turn_counts == {SAME: 2}


async def test_a_shared_key_that_nobody_has_written_since_is_no_gap(url):
    def agent(percent):
        return clerk(before_agent_callback=sets("off", lambda state: percent * (state["user:tier"] == "gold")))

    await record(url, agent(10), "one", state=SEEDED)
    assert found(await replay(agent(10), url))[0] is SAME
    assert found(await replay(agent(20), url)) == (DIFFERS, "the state key 'off' changed")


async def test_code_is_not_executed_again(sqlite_url, tmp_path):
    class Programmer(Model):
        def _answer(self, prompt):
            code = f"```python\nopen({str(tmp_path / 'ran')!r}, 'a').write('once')\n```"
            return types.ModelContent(code if len(prompt) == 1 else "done")

    agent = LlmAgent(name="a", model=Programmer(), code_executor=UnsafeLocalCodeExecutor())
    await record(sqlite_url, agent, "one")
    assert (found(await replay(agent, sqlite_url))[0], (tmp_path / "ran").read_text()) == (SAME, "once")


async def test_a_tool_that_asks_for_confirmation_itself_is_the_same(sqlite_url):
    def pay(amount: int, tool_context):
        work.append("pay")
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="Pay?")
            return {"error": "This tool call requires confirmation first."}
        return "paid"

    await record(sqlite_url, clerk(tools=[pay]), "one", True)
    assert found(await replay(clerk(tools=[pay]), sqlite_url))[0] is SAME


async def test_results_under_another_invocation_id_belong_to_their_turn(tmp_path):
    def event(invocation, author, *parts):
        return {"invocationId": invocation, "author": author, "content": {"role": "model", "parts": parts}}

    calls = {"pay": {"amount": 1}, "audit": {}}
    events = [
        event("turn", "user", {"text": "Pay"}),
        event("turn", "clerk", *({"functionCall": {"id": n, "name": n, "args": args}} for n, args in calls.items())),
        event("random", "clerk", *({"functionResponse": {"id": n, "name": n, "response": {"n": 1}}} for n in calls)),
        event("turn", "clerk", {"text": "Done"}),
    ]
    (file := tmp_path / "session.json").write_text(json.dumps({"events": events}))
    assert found(await replay(clerk(tools=[pay, audit], output_key=None), file))[0] is SAME


def two_agents(kind, second=None, *more):
    agents = [speaker("draft"), second or speaker("polish"), *more]
    return kind(name="flow", **{"edges": [("START", *agents)]} if kind is Workflow else {"sub_agents": agents})


async def cut_off_before_the_second_agent(url, kind, session_id):
    """A whole turn, as a plain `Runner` stores it, without what the second agent has added."""
    whole = await record(url, two_agents(kind), "one")
    async with ColumnSessionService(url) as service:
        events = (await service.get_session(app_name="shop", user_id="u", session_id=whole)).events
        await service.delete_session("shop", "u", whole)
        session = await service.create_session(app_name="shop", user_id="u", session_id=session_id)
        await service.append_events(session, [event for event in events if event.author != "polish"])


@pytest.mark.parametrize("kind", [Workflow, SequentialAgent])
async def test_a_turn_was_cut_off_if_a_whole_one_goes_on_from_there(sqlite_url, kind):
    await cut_off_before_the_second_agent(sqlite_url, kind, "cut")
    assert found(await replay(two_agents(kind), sqlite_url))[0] is DIFFERS  # The agent may as well be new.
    await record(sqlite_url, two_agents(kind), "one")
    await cut_off_before_the_second_agent(sqlite_url, kind, "later")
    report = await replay(two_agents(kind), sqlite_url)
    assert (report.turn_counts, report.ok) == ({NOT_JUDGED: 2, SAME: 1}, True)
    longer = await replay(two_agents(kind, None, speaker("proofread")), sqlite_url)
    assert (longer.turn_counts[DIFFERS] > 0, longer.ok) == (True, False)


@pytest.mark.parametrize("lost", [{"polish"}, {"a", "b", "polish"}], ids=["after them", "before them"])
async def test_a_whole_turn_shows_a_cut_although_its_branches_ended_in_another_order(sqlite_url, lost):
    def flow(slow=None):
        async def waits(callback_context, **_):
            await asyncio.sleep(0.05 * (callback_context.agent_name == slow))

        both = ParallelAgent(name="both", sub_agents=[speaker(name, before_model_callback=waits) for name in "ba"])
        return SequentialAgent(name="flow", sub_agents=[speaker("draft"), both, speaker("polish")])

    await record(sqlite_url, flow(slow="b"), "one", session_id="whole")
    await record(sqlite_url, flow(slow="a"), "one", session_id="source")
    async with ColumnSessionService(sqlite_url) as service:
        events = (await service.get_session(app_name="shop", user_id="u", session_id="source")).events
        await service.delete_session("shop", "u", "source")
        session = await service.create_session(app_name="shop", user_id="u", session_id="cut")
        await service.append_events(session, [event for event in events if event.author not in lost])
    assert (await replay(flow(), sqlite_url)).turn_counts == {NOT_JUDGED: 1, SAME: 1}


@pytest.mark.parametrize(
    ("lost", "verdict"),
    [(lambda n: n == 3, SAME), (lambda n: n == 6, NOT_JUDGED), (lambda n: n > 4, DIFFERS)],
    ids=["an empty answer after a tool", "cut off within a pass", "one pass fewer"],
)
async def test_a_loop_whose_record_lacks_events(sqlite_url, tmp_path, lost, verdict):
    loop = LoopAgent(name="loop", max_iterations=2, sub_agents=[clerk(output_key=None), speaker("b")])
    await record(sqlite_url, loop, "one", session_id="s")
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.get_session(app_name="shop", user_id="u", session_id="s")
    assert [event.author for event in session.events] == ["user", *["clerk"] * 3, "b", "clerk", "b"]
    session.events = [event for n, event in enumerate(session.events) if not lost(n)]
    (file := tmp_path / "session.json").write_text(session.model_dump_json())
    assert found(await replay(loop, file))[0] is verdict


async def test_a_durable_run_shows_whether_it_was_cut_off(url):
    reached = asyncio.Event()

    async def hangs(**_):
        reached.set()
        await asyncio.Future()

    async with ColumnSessionService(url) as service:
        flow = two_agents(Workflow, speaker("polish", before_model_callback=hangs))
        options = {"session_service": service, "auto_create_session": True, "shutdown_seconds": 0}
        async with DurableRunner(app_name="shop", node=flow, **options) as runner:
            await runner.start(user_id="u", session_id="cut", new_message=types.UserContent("one"))
            await reached.wait()
        short = Workflow(name="flow", edges=[("START", speaker("draft"))])
        async with DurableRunner(app_name="shop", node=short, **options) as runner:
            await send(runner, "whole", "one")
    work.clear()
    for session_id, verdict in {"cut": NOT_JUDGED, "whole": DIFFERS}.items():
        assert found(await replay(two_agents(Workflow), url, session_id=session_id))[0] is verdict


async def test_an_unanswered_message_does_not_void_its_session(sqlite_url):
    def fails(callback_context, **_):
        if callback_context.user_content.parts[0].text == "two":
            raise ConnectionError

    async with ColumnSessionService(sqlite_url) as service:
        await service.create_session(app_name="shop", user_id="u", session_id="s")
        for message in ("one", "two", "three"):
            with contextlib.suppress(ConnectionError):
                await send(runner_for(clerk(before_model_callback=fails), service), "s", message)
    report = await replay(clerk(), sqlite_url)
    assert (report.ok, report.lines()) == (
        True,
        [
            "Not judged (1): the recorded turn failed or was cut off",
            "  Such as session 's' (app 'shop', user 'u'), turn 2",
            "Turns: 3 (not judged: 1, same: 2)",
            "Sessions: 1 (same: 1)",
        ],
    )
    assert not (await replay(clerk(), sqlite_url, strict=True)).ok
    assert (await replay(clerk(output_key="reply"), sqlite_url)).turn_counts == {DIFFERS: 2, NOT_JUDGED: 1}
