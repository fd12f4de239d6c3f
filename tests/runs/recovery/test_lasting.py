"""Generators side by side change one key, and store an event each time. A recovery makes each change once."""

import asyncio
import random
from decimal import Decimal

import pytest
from google.adk import Event, Workflow
from google.adk.plugins import BasePlugin
from google.adk.workflow import node

from tests.runs.recovery.copies import Shape, World, flow


def by_assigning(ctx, item):
    ctx.state["total"] += 1
    return Event(message=item)


def by_an_event(ctx, item):
    return Event(message=item, state={"total": ctx.state["total"] + 1})


def from_a_copy_of_the_state(ctx, item):
    return Event(message=item, state={"total": ctx.state.to_dict()["total"] + 1})


def by_copying(ctx, item):
    ctx.state["total"] = [*ctx.state["total"], item]
    return Event(message=item)


def in_place(ctx, item):
    ctx.state["total"].append(item)
    ctx.state["total"] = ctx.state["total"]
    return Event(message=item)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("change", "start"),
    [(by_assigning, 0), (by_an_event, 0), (from_a_copy_of_the_state, 0), (by_copying, []), (in_place, [])],
)
async def test_each_change_is_made_and_stored_once(tmp_path, change, start, seed):
    items = [f"{name}{number}" for name in "abc" for number in range(2)]
    random.Random(seed).shuffle(items)

    def make(world):
        # After the crash they take their turns in the opposite order of names.
        order, done = sorted(items, key=lambda item: -ord(item[0])) if world.is_later else items, []

        def branch(name):
            async def run(ctx):
                for item in (each for each in items if each[0] == name):
                    for _ in range(100):  # A branch that has finished takes no turn again.
                        await asyncio.sleep(0.002 * (len(done) < order.index(item)))
                    async with turn:
                        yield change(ctx, item)
                    done.append(item)

            return node(run, name=name)

        turn = asyncio.Lock()
        return Shape(flow(tuple(map(branch, "abc"))), state={"total": start})

    def summary(outcome):
        total = outcome.state["total"]
        said = sorted(words[1] for words in map(str.split, outcome.events.elements()) if words[1] in items)
        return outcome.runs, said, total if start == 0 else sorted(total)

    expected = [("finished", None)], sorted(items), 6 if start == 0 else sorted(items)
    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert summary(whole) == expected
    for crashed in world.copies:
        assert summary(await crashed.play(make)) == expected, crashed.point


async def test_an_event_that_comes_again_does_not_undo_new_work(tmp_path):
    def make(world):
        reported, counted, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def report(ctx):
            if world.is_later:
                await counted.wait()
            yield Event(state={"count": 1})
            reported.set()
            await ended.wait()

        async def count(ctx):
            if not world.is_later:
                await reported.wait()
            world.effect("count")
            ctx.state["count"] += 1
            counted.set()
            await reported.wait()
            world.effect("look", ctx.session.state["count"])
            ended.set()

        return Shape(flow((report, count)), state={"count": 0})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.effects == [("count",), ("look", 2)]
    assert await world.at("before count").play(make) == whole


async def test_a_node_goes_on_after_its_last_call_only_when_the_state_has_caught_up(tmp_path):
    def make(world):
        called, added = asyncio.Event(), asyncio.Event()

        async def caller(ctx):
            await ctx.run_node(node(lambda: "done", name="child"))
            called.set()
            if not world.is_later:
                await added.wait()
            world.effect("read", ctx.state["count"])

        async def wait():
            await called.wait()
            await asyncio.sleep(0.05)

        def add(ctx):
            ctx.state["count"] += 1

        async def tell():
            added.set()
            await asyncio.sleep(0.05)

        edges = [("START", node(caller, rerun_on_resume=True)), ("START", wait, add, tell)]
        return Shape(Workflow(name="flow", edges=edges), state={"count": 0})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert (await world.at("before read").play(make)).effects == whole.effects == [("read", 1)]


@pytest.mark.parametrize("is_in_place", [True, False], ids=["in place", "by copying"])
async def test_a_step_that_runs_again_finds_values_of_their_own_types(tmp_path, is_in_place):
    def make(world):
        def begin(ctx):
            ctx.state["prices"] = [Decimal("1.5")]

        async def add(ctx):
            await asyncio.sleep(0)
            prices = ctx.state["prices"] if is_in_place else list(ctx.state["prices"])
            prices.append(prices[0] * 2)
            ctx.state["prices"] = prices
            yield Event(message=f"It costs {sum(prices)}")
            world.effect("pay", sum(ctx.state["prices"]))

        async def beside():
            await asyncio.sleep(0.05)

        return flow(begin, (add, beside))

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    assert whole.effects == [("pay", Decimal("4.5"))]
    assert await world.at("before pay").play(make) == whole


async def test_a_change_stays_that_adk_has_stored_for_a_node_after_its_end(tmp_path):
    def make(world):
        ended, quoted, added = asyncio.Event(), asyncio.Event(), asyncio.Event()

        def add(ctx, item):
            ctx.state["cart"].append(item)
            ctx.state["cart"] = ctx.state["cart"]

        class BeforeItIsStored(BasePlugin):
            async def on_event_callback(self, *, invocation_context, event):
                if event.actions.state_delta and not world.is_later:
                    ended.set()
                    await quoted.wait()

        async def first(ctx):
            yield Event(message="begun")
            add(ctx, "first")

        async def second(ctx):
            await (added if world.is_later else ended).wait()
            add(ctx, "second")
            quoted.set()
            await added.wait()

        async def third(ctx):
            while not (world.is_later or len(world.copies) > 2):
                await asyncio.sleep(0.002)
            add(ctx, "third")
            added.set()

        return Shape(flow((first, second, third)), state={"cart": []}, app={"plugins": [BeforeItIsStored("late")]})

    whole = await (world := World(tmp_path / "whole.db")).play(make)
    recovered = await world.at("after flow@1/first@1 {'cart': ['first', 'second']}").play(make)
    assert recovered.state == whole.state == {"cart": ["first", "second", "third"]}
