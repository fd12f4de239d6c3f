"""Retries and timeouts end as they first did, although the world and the clock are others after the crash."""

import asyncio

import pytest
from google.adk import Workflow
from google.adk.workflow import START, JoinNode, NodeTimeoutError, RetryConfig, node

from tests.runs.recovery.copies import Declined, World, flow


async def assert_ends_the_same(tmp_path, make, point):
    world = World(tmp_path / "whole.db")
    whole = await world.play(make)
    async with asyncio.timeout(60):
        assert await world.at(point).play(make) == whole
    assert whole.runs == [("finished", None)]


def step(world, name):
    def run(node_input=None):
        world.effect(name, str(node_input))
        return name

    return node(run, name=name)


async def test_a_node_that_starts_others_fails_where_it_first_did(tmp_path):
    def make(world):
        async def arrange(ctx):
            await ctx.run_node(step(world, "reserve"))
            if ctx.attempt_count == 1 and not world.is_later:
                raise Declined("the network is down")
            return await ctx.run_node(step(world, "pay"), ctx.attempt_count)

        return flow(node(arrange, rerun_on_resume=True, retry_config=RetryConfig(initial_delay=0.001)))

    await assert_ends_the_same(tmp_path, make, "before pay")


async def test_a_node_that_leaves_another_running_keeps_its_result(tmp_path):
    def make(world):
        shipped, tasks = asyncio.Event(), []

        async def audit():
            await shipped.wait()

        async def arrange(ctx):
            tasks.append(asyncio.ensure_future(ctx.run_node(node(audit))))
            await asyncio.sleep(0.1)
            return "another receipt" if world.is_later else "receipt"

        def ship(node_input):
            world.effect("ship", node_input)
            shipped.set()

        return flow(node(arrange, rerun_on_resume=True), ship)

    await assert_ends_the_same(tmp_path, make, "before ship")


async def test_workers_that_are_tried_again_in_another_order_are_told_apart(tmp_path):
    def make(world):
        async def pay(ctx, node_input):
            if ctx.attempt_count == 1:
                raise Declined
            return node_input

        def worker(backoff):
            return node(pay, name="pay", retry_config=RetryConfig(initial_delay=backoff, jitter=0))

        async def arrange(ctx):
            await asyncio.gather(ctx.run_node(worker(0.3), "ann"), ctx.run_node(worker(0.001), "bob"))
            return await ctx.run_node(step(world, "ship"))

        return flow(node(arrange, rerun_on_resume=True))

    await assert_ends_the_same(tmp_path, make, "before ship")


@pytest.mark.parametrize("of", ["node", "workflow"])
async def test_a_timeout_is_not_waited_for_again(tmp_path, of):
    def make(world):
        async def hang():
            await asyncio.Event().wait()

        timeout = 3600 if world.is_later else 0.5
        slow = node(hang, timeout=timeout)
        if of == "workflow":
            slow = Workflow(name="slow", edges=[(START, step(world, "quote"), hang)], timeout=timeout)

        async def arrange(ctx):
            try:
                await ctx.run_node(slow)
            except Exception as error:
                return await ctx.run_node(step(world, "fallback"), isinstance(error.error, NodeTimeoutError))

        return flow(node(arrange, rerun_on_resume=True))

    await assert_ends_the_same(tmp_path, make, "before fallback")


async def test_the_time_that_a_recovery_needs_to_catch_up_counts_towards_no_timeout(tmp_path):
    def make(world):
        looked_up = asyncio.Event()

        async def arrange(ctx):
            await asyncio.sleep(1.5 if world.is_later else 0)
            await ctx.run_node(step(world, "look_up"))
            looked_up.set()
            await asyncio.sleep(0.1)

        async def pay():
            await looked_up.wait()
            world.effect("pay")

        both = node(arrange, rerun_on_resume=True), node(pay, timeout=1 if world.is_later else 60)
        return Workflow(name="flow", edges=[(START, both, JoinNode(name="join"))])

    await assert_ends_the_same(tmp_path, make, "before pay")
