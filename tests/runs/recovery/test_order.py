"""What ADK decides by the clock, or by which nodes it finds ended together, a recovery decides in the same way."""

import asyncio

import pytest
from google.adk import Event, Workflow
from google.adk.agents import BaseAgent, SequentialAgent
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.plugins import BasePlugin
from google.adk.sessions import Session
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import JoinNode, node
from google.genai import types

from session_store.intercept.places import Place, PlaceKind
from session_store.runs.recovery.changes.in_place import InPlaceChanges
from session_store.runs.recovery.repeats import Repeats
from tests.runs.recovery.copies import Planned, Shape, World, agent, answer, call, flow

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def a_merge_behind_a_slow_store(world):
    """While the workflow waits for its checkpoint, `later` ends and then `first`. Stored events are not slow again."""

    class Slow(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            await asyncio.sleep(0.06)

    def first():
        return "first"

    async def sooner():
        await asyncio.sleep(0.01)

    async def later():
        await asyncio.sleep(0.03)

    def merge(node_input):
        world.effect("merge", node_input)

    edges = [("START", branch, merge) for branch in (first, sooner, later)]
    return Shape(Workflow(name="flow", edges=edges), app={"plugins": [Slow("slow")]})


async def test_a_merge_gets_its_inputs_in_their_first_order(tmp_path):
    world = World(tmp_path / "whole.db")
    whole = await world.play(a_merge_behind_a_slow_store, resumable=True)
    *_, last = (each for each in world.copies if each.point == "before merge")
    outcome = await last.play(a_merge_behind_a_slow_store, resumable=True)
    assert (outcome.effects, outcome.runs) == (whole.effects, [("finished", None)])


class InTurn(BaseAgent):
    async def _run_async_impl(self, context):
        for each in self.sub_agents:
            async for event in each.run_async(context):
                yield event


def compacted_agents(world, names):
    """Agents whose every answer calls for a summary, and their app's options."""

    class Long(Planned):
        async def generate_content_async(self, llm_request, stream=False):
            world.effect(self.model, [part.text for each in llm_request.contents for part in each.parts])
            usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1000)
            yield answer(f"said by {self.model}", usage_metadata=usage)

    summarizer = LlmEventSummarizer(llm=Long(model="summarizer"))
    compaction = EventsCompactionConfig(
        compaction_interval=9, overlap_size=0, token_threshold=100, event_retention_size=1, summarizer=summarizer
    )
    return [agent(name=name, model=Long(model=name)) for name in names], {"events_compaction_config": compaction}


async def test_a_summary_that_a_workflows_agent_asks_for_is_the_runs_own(tmp_path):
    """Early releases of ADK 2 append it to a copy of the run's handle."""

    def make(world):
        agents, app = compacted_agents(world, "abc")
        return Shape(flow(*agents), app=app)

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.runs == [("finished", None)] and "summarizer" in dict(whole.effects)
    for crashed in world.copies:
        assert await crashed.play(make) == whole, crashed.point


@pytest.mark.parametrize("outer", [SequentialAgent, InTurn])
async def test_a_summary_inside_an_agent_tool_covers_the_same_events(tmp_path, outer):
    def make(world):
        (a, b, c, d, e), app = compacted_agents(world, "abcde")
        inner = SequentialAgent(name="inner", sub_agents=[outer(name="first", sub_agents=[a, b, c]), d, e])
        root = agent(AgentTool(inner), plan=[[call("inner", request="talk")]])
        return Shape(root, app=app)

    world = World(tmp_path / "whole.db")
    whole = await world.play(make)
    if "before summarizer" not in [each.point for each in world.copies[: world.copies.index(world.at("before e"))]]:
        pytest.skip("this release of ADK does not compact inside an AgentTool")
    for crashed in world.copies:
        assert await crashed.play(make) == whole, crashed.point


async def test_a_recovered_run_reads_its_events_in_their_stored_order(tmp_path):
    """A recovery does not run `parent` again, so the events of its children come back together."""

    def make(world):
        has_begun, is_between = asyncio.Event(), asyncio.Event()

        async def parent(ctx):
            await ctx.run_node(node(lambda: "first", name="first"))
            has_begun.set()
            await is_between.wait()
            await asyncio.sleep(0.02)
            return await ctx.run_node(node(lambda: "third", name="third"))

        async def sibling():
            await has_begun.wait()
            is_between.set()
            return "second"

        def read(ctx):
            world.effect("read", [event.output for event in ctx.session.events if isinstance(event.output, str)])

        return Workflow(name="flow", edges=[("START", node(parent, rerun_on_resume=True), read), ("START", sibling)])

    await (world := World(tmp_path / "whole.db")).play(make)
    outcome = await world.at("before read").play(make)
    assert outcome.effects == world.effects == [("read", ["first", "second", "third", "third"])]


async def test_the_inputs_of_a_finished_steps_agents_are_in_the_session_as_in_a_whole_run(tmp_path):
    """ADK never stores an agent's input. Early releases leave it in the session, and in later prompts."""

    def make(world):
        async def inner(ctx):
            await ctx.run_node(agent(name="a"), "for a")
            await ctx.run_node(agent(name="b"), "for b")

        async def outer(ctx):
            await ctx.run_node(node(inner, rerun_on_resume=True))
            return await ctx.run_node(agent(name="c"), "for c")

        def read(ctx):
            world.effect(
                "read", [(event.author, event.content and event.content.parts[0].text) for event in ctx.session.events]
            )

        return Workflow(name="flow", edges=[("START", node(outer, rerun_on_resume=True), read)])

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert {"a", "b", "c"} <= {author for author, _ in whole.effects[0][1]}
    for crashed in world.copies:
        assert await crashed.play(make) == whole, crashed.point


async def test_a_node_behind_a_join_takes_its_input_in_any_order_of_keys(tmp_path):
    """ADK goes through a set of the branches' names, whose order differs from process to process."""

    def make(world):
        class Join(JoinNode):
            def run(self, *, ctx, node_input):
                return super().run(ctx=ctx, node_input=dict(sorted(node_input.items(), reverse=world.is_later)))

        def pay(node_input):
            world.effect("pay", node_input)

        def ship():
            world.effect("ship")

        join, branches = Join(name="join"), [node(lambda: "ready", name=name) for name in "ab"]
        return Workflow(name="flow", edges=[*(("START", branch, join) for branch in branches), (join, pay, ship)])

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    outcome = await world.at("before ship").play(make)
    assert (outcome.effects, outcome.runs) == (whole.effects, [("finished", None)])


@pytest.mark.parametrize("is_first_again", [True, False], ids=["in the same order", "in the other order"])
async def test_a_cut_off_step_keeps_the_count_that_it_has_stored_beside_another(tmp_path, is_first_again):
    def make(world):
        counted, reported = asyncio.Event(), asyncio.Event()
        is_first = is_first_again or not world.is_later

        async def report(ctx):
            if not is_first:
                await counted.wait()
            ctx.state["count"] += 1
            yield Event(message=f"Counted {ctx.session.state['count']}")
            reported.set()
            await counted.wait()
            yield Event(message=f"Both have counted {ctx.session.state['count']}")

        async def count(ctx):
            if is_first:
                await reported.wait()
            world.effect("count")
            ctx.state["count"] += 1
            yield Event(message="Counted too")
            counted.set()

        return Shape(flow((report, count)), state={"count": 0})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.state == {"count": 2}
    assert await world.at("before count").play(make) == whole


async def test_a_steps_end_does_not_undo_a_count_that_was_stored_after_it(tmp_path):
    """While both events are on their way, the first one's append sets the count back for a moment."""

    def make(world):
        counted = asyncio.Event()

        async def first(ctx):
            ctx.state["count"] += 1
            counted.set()
            yield Event(message="Counted")

        async def second(ctx):
            await counted.wait()
            ctx.state["count"] += 1
            return "counted"

        async def last(ctx):
            world.effect("count")
            ctx.state["count"] += 1

        join = JoinNode(name="join")
        return Shape(flow((first, second), join, last), state={"count": 0})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.state == {"count": 3}
    assert await world.at("before count").play(make) == whole


async def test_a_call_whose_input_has_its_keys_in_another_order_fits_the_journal(tmp_path):
    def make(world):
        async def arrange(ctx):
            order = dict.fromkeys(sorted("ab", reverse=world.is_later), 1)
            await ctx.run_node(node(lambda: world.effect("pay") or "paid", name="pay"), order)
            await ctx.run_node(node(lambda: world.effect("ship") or "shipped", name="ship"))

        return flow(node(arrange, rerun_on_resume=True))

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert await world.at("before ship").play(make) == whole


def test_a_stored_event_stays_behind_the_input_of_its_agent():
    """A checkpoint that is new in this attempt is stored last, but may come before the input in the handle."""
    place = Place(None, None, PlaceKind.AGENT, "clerk", "/node:clerk#1/agent:clerk#1", None)
    stored, checkpoint, given = Event(author="clerk"), Event(author="flow"), Event(author="user")
    repeats = Repeats([[stored.id, "", f"{place.address}/model:#1"]], [(2, stored)], None, InPlaceChanges({}))
    repeats.see(checkpoint, place)
    repeats.inputs[given.id] = place.address
    session = Session(id="s", app_name="shop", user_id="alice", events=[checkpoint, given])
    repeats.adopt(session, place.address)
    assert [event.author for event in session.events] == ["flow", "user", "clerk"]
