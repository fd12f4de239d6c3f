"""Steps side by side change one value of the state in place. No recovery loses a change, or makes one twice."""

import asyncio
import random

import pytest
from google.adk import Workflow
from google.adk.plugins import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import node

from session_store.intercept.places import here
from tests.runs.recovery.copies import Shape, World, agent, call, flow


def add(state, name):
    state["cart"].append(name)
    state["cart"] = state["cart"]
    state["order"]["lines"].append(name)
    state["order"] = state["order"]


def generated(seed):
    """Three tools, whose acts come in a drawn order. Each adds to the cart a few times, and then ends."""
    rng = random.Random(seed)
    acts = [(name, f"{name}{number}") for name in "abc" for number in range(rng.randint(1, 3))]
    rng.shuffle(acts)
    for name in "abc":
        last = max(place for place, (by, _) in enumerate(acts) if by == name)
        acts.insert(rng.randint(last + 1, len(acts)), (name, None))

    def make(world):
        done = []

        def tool(name):
            async def run(tool_context):
                for place, (by, item) in enumerate(acts):
                    if by == name:
                        await asyncio.sleep(0.001)
                        while len(done) < place and not world.is_later:
                            await asyncio.sleep(0.001)
                        await asyncio.sleep(0.003)
                        if item:
                            world.effect(item)
                            add(tool_context.state, item)
                        done.append(item)
                return name

            run.__name__ = name
            return run

        def pay(tool_context):
            world.effect("pay", sorted(tool_context.state["cart"]))

        # A further step stores the journal while the others are running.
        async def watch():
            while len(done) < len(acts) and not world.is_later:
                await asyncio.sleep(0.001)
                await store_the_journal()

        clerk = agent(*map(tool, "abc"), watch, pay, plan=[[*map(call, "abc"), call("watch")], [call("pay")]])
        root = agent(AgentTool(clerk), name="desk", plan=[[call("clerk", request="buy")]]) if seed % 2 else clerk
        return Shape(root, state={"cart": [], "order": {"lines": []}})

    return make, sorted(item for _, item in acts if item)


async def store_the_journal():
    await here.get().journal.store()


@pytest.mark.parametrize("seed", range(10))
async def test_each_change_is_made_once(tmp_path, seed):
    make, items = generated(seed)
    await (world := World(tmp_path / "whole.db")).play(make)
    for crashed in world.copies:
        outcome = await crashed.play(make)
        assert outcome.runs == [("finished", None)], crashed.point
        assert sorted(outcome.state["cart"]) == sorted(outcome.state["order"]["lines"]) == items, crashed.point
        assert outcome.effects[-1] == ("pay", items), crashed.point


def two_tools(world, first, state):
    """`first` acts, and is cut off after the other has added to the cart and ended."""
    has_acted = asyncio.Event()

    async def slow(tool_context):
        await first(tool_context.state)
        has_acted.set()
        await asyncio.sleep(0.05)
        await store_the_journal()
        world.effect("slow")

    async def quick(tool_context):
        await has_acted.wait()
        tool_context.state["cart"] = cart = tool_context.state["cart"]
        cart.append("quick")

    return Shape(agent(slow, quick, plan=[[call("slow"), call("quick")]]), state=state)


async def on_a_thread(state):
    await asyncio.to_thread(lambda: state["cart"].append("slow"))


async def making_the_list(state):
    state["cart"] = ["slow"]


@pytest.mark.parametrize("first", [on_a_thread, making_the_list])
async def test_a_change_that_cannot_be_told_stops_the_run_before_new_work(tmp_path, first):
    def make(world):
        return two_tools(world, first, {"cart": []})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.state["cart"] == ["slow", "quick"]
    outcome = await world.at("before slow").play(make)
    [(status, reason)] = outcome.runs
    assert (status, "'cart' in place" in reason, outcome.effects) == ("failed", True, [])
    assert await world.copies[-1].play(make) == whole


async def test_a_step_that_only_reads_the_list_runs_again(tmp_path):
    async def reading(state):
        assert state["cart"] is not None

    def make(world):
        return two_tools(world, reading, {"cart": []})

    await (world := World(tmp_path / "whole.db")).play(make)
    outcome = await world.at("before slow").play(make)
    assert (outcome.runs, outcome.state["cart"]) == ([("finished", None)], ["quick"])


async def test_a_node_that_holds_the_list_sees_what_its_finished_child_has_added(tmp_path):
    def make(world):
        def child(ctx):
            ctx.state["cart"].append("book")

        def replacing(ctx):
            ctx.state["cart"] = []

        async def parent(ctx):
            cart = ctx.state["cart"]
            await ctx.run_node(node(child))
            await ctx.run_node(node(replacing))
            world.effect("pay", list(cart), ctx.state["cart"])

        return Shape(flow(node(parent, rerun_on_resume=True)), state={"cart": []})

    await (world := World(tmp_path / "whole.db")).play(make)
    assert (await world.at("before pay").play(make)).effects == world.effects == [("pay", ["book"], [])]


async def test_what_a_plugin_has_changed_in_place_stays(tmp_path):
    class Redacting(BasePlugin):
        async def on_event_callback(self, *, invocation_context, event):
            if card := event.actions.state_delta.get("card"):
                card["number"] = "hidden"

    def make(world):
        def note(tool_context):
            tool_context.state["card"] = {"number": "4111"}

        def pay(tool_context):
            world.effect("pay", dict(tool_context.state["card"]))

        return Shape(agent(note, pay), app={"plugins": [Redacting("redacting")]})

    await (world := World(tmp_path / "whole.db")).play(make)
    assert (await world.at("before pay").play(make)).effects == world.effects == [("pay", {"number": "hidden"})]


async def test_a_node_that_has_ended_does_not_store_the_change_of_another(tmp_path):
    def make(world):
        has_read = asyncio.Event()

        class Slow(BasePlugin):
            async def on_event_callback(self, *, invocation_context, event):
                if event.output == "read":
                    has_read.set()
                    await asyncio.sleep(0.02)

        def reader(ctx):
            return "read" if ctx.state["cart"] is not None else None

        async def writer(ctx):
            await (asyncio.sleep(0) if world.is_later else has_read.wait())
            ctx.state["cart"] = cart = ctx.state["cart"]
            cart.append("book")

        root = Workflow(name="flow", edges=[("START", (reader, writer))])
        return Shape(root, state={"cart": []}, app={"plugins": [Slow("slow")]})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert [event for event in whole.events if "book" in event] == ["flow@1/writer@1 {'cart': ['book']}"]
    assert await world.at("after flow@1/reader@1 read").play(make) == whole


async def test_a_caller_whose_child_has_changed_the_list_runs_again(tmp_path):
    def make(world):
        called, added = asyncio.Event(), asyncio.Event()

        def child(ctx):
            ctx.state["cart"].append("child")

        async def caller(ctx):
            await ctx.run_node(node(child))
            called.set()
            if not world.is_later:
                await added.wait()
            world.effect("pay", list(ctx.state["cart"]))

        async def sibling(ctx):
            await called.wait()
            ctx.state["cart"].append("sibling")

        async def tell():
            added.set()
            await asyncio.sleep(0.05)

        root = Workflow(name="flow", edges=[("START", node(caller, rerun_on_resume=True)), ("START", sibling, tell)])
        return Shape(root, state={"cart": []})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.effects == [("pay", ["child", "sibling"])]
    assert await world.at("before pay").play(make) == whole
