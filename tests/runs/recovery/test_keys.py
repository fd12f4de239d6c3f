"""A step has one idempotency key, however often ADK or a recovery comes back to it."""

from google.adk.tools import FunctionTool
from google.adk.workflow import RetryConfig, node

from session_store import idempotency_key
from tests.runs.recovery.copies import World, agent, flow


async def keys_wherever_it_is_cut_off(tmp_path, make, **options):
    """The effects of the whole run, and those of each recovery that follows its first effect."""
    world = World(tmp_path / "whole.db")
    outcomes = [await world.play(make, **options)]
    outcomes += [await crashed.play(make, **options) for crashed in world.copies if crashed.effects]
    assert len(outcomes) > 2 and {status for each in outcomes for status, _ in each.runs} == {"finished"}
    return [each.effects for each in outcomes]


async def test_a_node_that_adk_tries_again_keeps_its_key(tmp_path):
    def make(world):
        def pay(ctx):
            world.effect("pay", idempotency_key(ctx))
            if len(world.effects) < 3:
                raise ConnectionError

        def ship(ctx):
            world.effect("ship", idempotency_key(ctx))

        return flow(node(pay, retry_config=RetryConfig(max_attempts=3, initial_delay=0.001)), ship)

    for effects in await keys_wherever_it_is_cut_off(tmp_path, make):
        assert [name for name, _ in effects] == ["pay", "pay", "pay", "ship"]
        assert len({key for _, key in effects[:3]}) == 1 and effects[3][1] != effects[0][1]


async def test_a_call_keeps_its_key_through_its_confirmation(tmp_path):
    def make(world):
        def check(tool, args, tool_context):
            world.effect("check", idempotency_key(tool_context))

        def pay(tool_context):
            world.effect("pay", idempotency_key(tool_context))

        return agent(FunctionTool(pay, require_confirmation=True), before_tool_callback=check)

    for effects in await keys_wherever_it_is_cut_off(tmp_path, make, resumable=True):
        names = [name for name, _ in effects]
        assert names[:2] == ["check", "check"] and names[-1] == "pay" and names.count("pay") == 1
        assert len({key for _, key in effects}) == 1
