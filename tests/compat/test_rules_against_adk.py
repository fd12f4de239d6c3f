"""What each rule of `scan` claims, shown on the installed ADK."""

import asyncio
import contextlib
from importlib.metadata import requires

import pytest
from google.adk import Context, Event, Runner, Workflow, agents
from google.adk.events import RequestInput
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import DEFAULT_ROUTE, node
from google.genai import types


async def run_chain(*chain):
    """The events that a workflow streamed, and the session that it left."""
    service = InMemorySessionService()
    session = await service.create_session(app_name="a", user_id="u", session_id="s")
    runner = Runner(app_name="a", node=Workflow(name="w", edges=[("START", *chain)]), session_service=service)
    stream = runner.run_async(user_id="u", session_id=session.id, new_message=types.UserContent("go"))
    streamed = [event async for event in stream]
    return streamed, await service.get_session(app_name="a", user_id="u", session_id=session.id)


def outputs(events):
    return [event.output for event in events if event.output is not None]


def child():
    return "child"


async def test_an_appended_event_is_lost():
    def appends(ctx: Context):
        ctx.session.events.append(Event(author="w", output="appended", state={"k": 1}))
        return "returned"

    streamed, stored = await run_chain(appends)
    assert (outputs(streamed), outputs(stored.events), stored.state) == (["returned"], ["returned"], {})


async def test_an_enqueued_event_is_not_its_nodes_output():
    received = []

    async def enqueues(ctx: Context):
        assert not hasattr(ctx._invocation_context, "enqueue_event")
        await ctx._invocation_context._enqueue_event(Event(author="w", output="enqueued"))

    def follows(node_input):
        received.append(node_input)

    streamed, _ = await run_chain(enqueues, follows)
    assert [event.node_info.path for event in streamed if event.output == "enqueued"] == [""]
    assert received == [None]


@pytest.mark.parametrize(("caught", "goes_on"), [(BaseException, True), (Exception, False)])
async def test_catching_base_exception_runs_past_a_pause(caught, goes_on):
    steps = []

    def asks():
        yield RequestInput(message="Pay?")

    @node(rerun_on_resume=True)
    async def pays(ctx: Context):
        with contextlib.suppress(caught):
            await ctx.run_node(asks)
        steps.append("paid")

    await run_chain(pays)
    assert bool(steps) == goes_on


@pytest.mark.parametrize(("caught", "goes_on"), [(BaseException, True), (Exception, False)])
async def test_catching_base_exception_runs_past_a_timeout(caught, goes_on):
    steps = []

    @node(timeout=0.05)
    async def pays():
        with contextlib.suppress(caught):
            await asyncio.Event().wait()
        steps.append("paid")

    with contextlib.suppress(Exception):
        await run_chain(pays)
    assert bool(steps) == goes_on


@pytest.mark.parametrize(("route", "expected"), [("known", []), (DEFAULT_ROUTE, ["child"])])
async def test_an_unmatched_route_ends_without_an_error(route, expected):
    def routes():
        return Event(route="surprise")

    streamed, _ = await run_chain(routes, {route: child})
    assert outputs(streamed) == expected
    assert not any(event.error_code for event in streamed)


async def test_run_node_needs_rerun_on_resume():
    async def parent(ctx: Context):
        return await ctx.run_node(child)

    with pytest.raises(Exception, match="rerun_on_resume"):
        await run_chain(parent)
    streamed, _ = await run_chain(node(parent, rerun_on_resume=True))
    assert "child" in outputs(streamed)


async def test_a_task_outlives_its_node():
    tasks, still_running = [], []
    started, release = asyncio.Event(), asyncio.Event()

    async def slow():
        started.set()
        await release.wait()

    @node(rerun_on_resume=True)
    async def parent(ctx: Context):
        tasks.append(asyncio.create_task(ctx.run_node(slow)))
        await started.wait()

    async def follows():
        still_running.append(not tasks[0].done())
        release.set()
        await tasks[0]

    await run_chain(parent, follows)
    assert still_running == [True]


async def test_an_override_of_run_async_impl_still_runs():
    class Custom(agents.BaseAgent):
        async def _run_async_impl(self, ctx):
            yield Event(author=self.name, state={"ran": True})

    _, stored = await run_chain(Custom(name="custom"))
    assert stored.state == {"ran": True}


@pytest.mark.parametrize("name", ["SequentialAgent", "ParallelAgent", "LoopAgent"])
def test_the_old_orchestrators_are_deprecated(name):
    with pytest.warns(DeprecationWarning, match=name):
        getattr(agents, name)(name="old")


def test_mcp_is_an_extra():
    needs = [line for line in requires("google-adk") if line.startswith(("mcp>", "mcp<", "mcp="))]
    assert all("extra ==" in line for line in needs)
    assert any('"mcp"' in line for line in needs)
