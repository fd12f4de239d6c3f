"""Why is it stuck? Complete, waiting, running, failed and stopped are told apart, each with its node."""

import random

import pytest
from google.adk import Event, Runner, Workflow
from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import EventActions, RequestInput
from google.adk.models.llm_response import LlmResponse
from google.adk.workflow import RetryConfig, node
from google.genai import types

from session_store import ColumnSessionService, DurableRunner, operations
from session_store.errors import InvalidInputError
from session_store.operations import explain_runs, explain_session, explain_sessions
from tests.protection.support import OLD, with_keys
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment
from tests.support import KEY, cli, cli_json, run_turn, said

SHOW = ["--app", "shop", "--user", "alice", "--session"]


def check(node_input: str):
    return Event(output=node_input, route=None if node_input == "nothing" else node_input)


def ask():
    yield RequestInput(message="Pay 20?", payload={"amount": 20, "api_key": "hunter2"})


def pay():
    return "paid"


def refuse():
    raise PermissionError("a private message")


def ship():
    """It leaves no event."""


PURCHASE = Workflow(
    name="buy",
    edges=[
        ("START", check),
        (check, {"large": ask, "small": pay, "quiet": ship}),
        (check, {"bad": node(refuse, retry_config=RetryConfig(max_attempts=3, initial_delay=0.001))}),
        (ask, pay),
    ],
)
OUTCOMES = {
    "small": ("complete", "buy@1/pay@1"),
    "large": ("waiting", "buy@1/ask@1"),
    "bad": ("failed", "buy@1/refuse@1"),
    "odd": ("stopped", "buy@1/check@1"),
}


async def send(service, runner_class, root, session_id, message=None, resumable=False):
    key = KEY | {"session_id": session_id}
    app = App(name="shop", root_agent=root, resumability_config=ResumabilityConfig(is_resumable=resumable))
    async with runner_class(app=app, session_service=service, auto_create_session=True) as runner:
        try:
            await run_turn(runner, key, message or session_id)
        except PermissionError as error:
            assert "private" in str(error)
    return await explain_session(service, **key)


@pytest.mark.parametrize("runner_class", [DurableRunner, Runner])
async def test_each_command_tells_them_apart(url, service, runner_class):
    for message in OUTCOMES:
        await send(service, runner_class, PURCHASE, message)
    listed = {each["id"]: each for each in (await cli_json("sessions", url))["sessions"]}
    assert {name: (each["outcome"], each["node"]) for name, each in listed.items()} == OUTCOMES
    [question] = (await operations.list_interrupts(service)).items
    assert (listed["large"]["reason"], listed["large"]["since"]) == ("input: Pay 20?", question.timestamp)
    assert ('the route "odd"' in listed["odd"]["reason"], listed["bad"]["reason"]) == (True, "PermissionError")
    if runner_class is DurableRunner:
        runs = (await cli_json("runs", url))["runs"]
        assert {run["session_id"]: (run["outcome"], run["node"]) for run in runs} == OUTCOMES
        assert "buy@1/check@1" in (await cli("runs", url, "--outcome", "stopped")).stdout
    for name, (outcome, path) in OUTCOMES.items():
        assert [each.session_id for each in (await explain_sessions(service, outcome=outcome)).items] == [name]
        line = (await cli("show", url, *SHOW, name)).stdout.splitlines()[1]
        assert (line.split()[0], path in line) == (outcome.upper(), True)


async def test_show_draws_routes_attempts_and_the_open_question(url, service):
    for message in ("bad", "large", "large"):
        standing = await send(service, DurableRunner, Workflow(name="all", edges=[("START", PURCHASE)]), "s1", message)
    first, second = standing.open_interrupts
    shown = (await cli("show", url, *SHOW, "s1", "--full")).stdout
    tree = [line.partition("  20")[0] for line in shown.split("\n\n")[2].splitlines()[1:]]
    assert tree == [
        "`- all@1",
        "   `- buy@1",
        "      |- check@1",
        "      `- ask@1",
        f'           WAITING for {first}: "Pay 20?"',
        '           payload {"amount":20,"api_key":"<masked>"}',
    ]
    assert (' s  route "large"' in shown, " s  3 attempts  ERROR PermissionError" in shown) == (True, True)
    assert ("ASKS TWICE: all/buy/ask" in shown, second in shown, "hunter2" in shown) == (True, True, False)
    assert "waiting ASKS TWICE" in (await cli("sessions", url, "--outcome", "asks_twice")).stdout
    [[root], *_] = (await cli_json("show", url, *SHOW, "s1"))["trees"].values()
    assert [each["attempts"] for each in root["children"][0]["children"]] == [1, 3]


def generated(chance, name, ran):
    """A workflow with random routes, in which some nodes are silent. `ran` notes whether an edge takes each route."""

    def step(label, route, is_taken):
        def run():
            ran.append(is_taken)
            return None if route is None and len(label) % 2 else Event(output=1, route=route)

        return node(run, name=label)

    edges, before, taken = [], "START", None
    length = chance.randint(1, 4)
    for place in range(length):
        route, edge = chance.choice([None, "a", "b", ["a", "c"]]), chance.choice([None, None, "a", "a", "__DEFAULT__"])
        is_taken = place == length - 1 or edge != "a" or "a" in (route or "")
        this = step(name + "n" * (place + 1), route, is_taken)
        if len(name) < 3 and edge is None and chance.random() < 0.3:
            this = generated(chance, f"{name}{place}", ran)
        edges.append((before, this if taken is None else {taken: this}))
        before, taken = this, edge
    return Workflow(name=name, edges=edges)


async def test_a_durable_run_is_stopped_exactly_if_no_edge_took_a_route(sqlite_url):
    async with ColumnSessionService(sqlite_url) as service:
        expected = {}
        for seed in range(40):
            ran = []
            standing = await send(service, DurableRunner, generated(random.Random(seed), "w", ran), f"s{seed}")
            expected[f"s{seed}"] = "complete" if all(ran) else "stopped"
            assert standing.outcome == expected[f"s{seed}"], seed
        for explain in (explain_sessions, explain_runs):
            for outcome in ("stopped", None):
                found, cursor = [], None
                while cursor or not found:
                    page = await explain(service, outcome=outcome, limit=3, cursor=cursor)
                    found, cursor = found + [each.session_id for each in page.items], page.next_cursor
                assert found[::-1] == [name for name in expected if outcome in (None, expected[name])]
                assert len(found) > 4
        with pytest.raises(InvalidInputError, match="one of complete"):
            await explain_runs(service, outcome="stuck")


async def test_what_events_alone_can_show(service):
    assert (await send(service, DurableRunner, PURCHASE, "d", "quiet")).outcome == "complete"
    assert (await send(service, DurableRunner, PURCHASE, "n", "nothing")).outcome == "stopped"
    assert "or the next node has left none" in (await send(service, Runner, PURCHASE, "quiet")).reason
    assert (await send(service, Runner, PURCHASE, "nothing")).outcome == "unknown"
    assert (await send(service, Runner, PURCHASE, "r", "odd", resumable=True)).outcome == "stopped"
    session = await service.create_session(**KEY)
    for event, outcome in [
        (Event(author="user", state={"k": 1}), "idle"),
        (said("hello", author="user", invocation_id="i"), "unknown"),
        (said("hello", invocation_id="i"), "complete"),
        (Event(author="user", state={"k": 2}), "complete"),
        (Event(author="user", actions=EventActions(rewind_before_invocation_id="i")), "idle"),
    ]:
        await service.append_event(session, event)
        assert (await explain_session(service, **KEY)).outcome == outcome


async def test_a_run_from_its_question_to_its_end(url, service, session):
    async def outcomes():
        runs = [each.outcome for each in (await explain_runs(service, **KEY)).items]
        return (await explain_session(service, **KEY)).outcome, runs[::-1]

    runner = durable(service, payment(gate := Gate()))
    question = await asked(runner)
    assert await outcomes() == ("waiting", ["waiting"])
    turn = await held_at(gate, runner, question.reply(True))
    waiting = await runner.start(**WHERE, new_message=types.UserContent("more"))
    assert await outcomes() == ("running", ["answered", "running", "queued"])
    await runner.cancel(**WHERE, run=waiting.number)
    await crash(url, runner, turn, gate)
    assert await outcomes() == ("abandoned", ["answered", "abandoned", "cancelled"])
    async with durable(service, payment(gate)) as runner:
        await runner.recover()
    assert await outcomes() == ("complete", ["answered", "complete", "cancelled"])


@pytest.mark.parametrize("runner_class", [DurableRunner, Runner])
async def test_a_failed_tool_and_a_models_refusal_are_named_and_no_keys_are_needed(sqlite_url, runner_class):
    def answering(**response):
        return LlmAgent(
            name="a", model="gemini-0", tools=[refuse], before_model_callback=lambda **_: LlmResponse(**response)
        )

    calls = types.ModelContent([types.Part.from_function_call(name="refuse", args={})])
    async with with_keys(sqlite_url, OLD) as service:
        tool = await send(service, runner_class, answering(content=calls), "tool")
        model = await send(service, runner_class, answering(error_code="SAFETY"), "model")
        await send(service, runner_class, PURCHASE, "large")
    assert [(each.outcome, each.reason) for each in (tool, model)] == [
        ("failed", "PermissionError in the tool refuse"),
        ("failed", "SAFETY"),
    ]
    listed = (await cli_json("sessions", sqlite_url))["sessions"]
    assert [each["reason"] for each in listed] == ["input", "SAFETY", "PermissionError"]
