"""What has changed between a crash and its recovery: the code, the state, the process and its context."""

import asyncio
import contextlib
import contextvars
import sqlite3

import pytest
from google.adk.agents.run_config import RunConfig
from google.adk.events import Event, RequestInput
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import RetryConfig, node
from google.genai import types
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from session_store import ColumnSessionService, idempotency_key
from session_store.adk import StaleSessionError
from session_store.errors import EncryptionError
from session_store.events.encryption import new_key
from tests.runs.recovery.copies import Declined, Planned, Shape, World, agent, answer, call, flow
from tests.runs.recovery.test_shapes import doing, tool
from tests.runs.support import Gate, crash, durable, held_at, statuses, until_statuses
from tests.servers import sql
from tests.support import KEY, run_turn, said


async def crashed(tmp_path, make, point):
    world = World(tmp_path / "whole.db")
    await world.play(make)
    return world.at(point)


def checkout(world, names=("pay", "mail"), name="checkout"):
    return flow(*(doing(world, each) for each in names), name=name)


@pytest.mark.parametrize(
    ("point", "changed", "named"),
    [
        ("before mail", {"names": ("charge", "mail")}, "pay"),
        ("before mail", {"names": ("pay", "notify")}, "mail"),
        ("before pay", {"names": ("charge", "mail")}, "pay"),
        ("before mail", {"names": ("check", "pay", "mail")}, "node pay"),
        ("before mail", {"name": "checkout_v2"}, "checkout"),
    ],
    ids=["a finished node", "the cut-off node", "the first node", "a node before it", "the workflow"],
)
async def test_renamed_code_does_no_work_and_leaves_the_run_to_code_that_fits(tmp_path, point, changed, named):
    world = await crashed(tmp_path, checkout, point)
    before = list(world.effects)
    unfit = await world.play(lambda world: checkout(world, **changed))
    [(status, reason)] = unfit.runs
    assert (status, unfit.effects) == ("abandoned", before)
    assert "does not fit" in reason and named in reason
    fit = await world.play(checkout)
    assert (fit.runs, [name for name, _ in fit.effects]) == ([("finished", None)], ["pay", "mail"])


@pytest.mark.parametrize("resumable", [False, True], ids=["plain", "resumable"])
async def test_a_node_that_was_cut_off_after_a_reply_is_not_run_under_another_name(tmp_path, resumable):
    def approved(world, name="pay"):
        def ask():
            yield RequestInput(response_schema=bool)

        return flow(doing(world, "reserve"), ask, doing(world, name))

    await (whole := World(tmp_path / "whole.db")).play(approved, resumable)
    unfit = await whole.at("before pay").play(lambda world: approved(world, "charge"), resumable)
    assert [name for name, _ in unfit.effects] == ["reserve"]
    assert unfit.runs[0] == ("abandoned", "The code does not fit the journal: it no longer has pay")


async def test_old_code_does_not_repeat_a_renamed_node_at_which_new_code_was_cut_off(url, service, session):
    gate = Gate()

    async def reserve(ctx):
        await (gate.pass_through(ctx) if len(gate.keys) == 0 else asyncio.sleep(0))

    def paying(name):
        async def pay(ctx):
            await gate.pass_through(ctx)

        return durable(service, flow(reserve, node(lambda: "ok", name="check"), node(pay, name=name)))

    old, new = paying("pay"), paying("charge")
    await crash(url, old, await held_at(gate, old, "go"), gate)
    gate.shut()
    recovering = asyncio.ensure_future(new.recover())
    await gate.reached.wait()
    await crash(url, new, recovering, gate)
    [run] = await paying("pay").recover()
    assert (run.status, "no longer has charge" in run.error, len(gate.keys)) == ("abandoned", True, 2)


async def test_a_run_that_no_code_fits_fails_after_ten_leases_and_names_the_step(tmp_path):
    def renamed(world):
        return Shape(checkout(world, ("charge", "mail")), runner={"lease_seconds": 0.05})

    world = await crashed(tmp_path, checkout, "before mail")
    assert (await world.play(renamed)).runs[0][0] == "abandoned"
    await asyncio.sleep(0.5)
    outcome = await world.play(renamed)
    assert outcome.runs == [("failed", "The code does not fit the journal: it no longer has pay")]
    assert len(outcome.effects) == 1


@pytest.mark.parametrize("fault", ["is gone", "raises"])
async def test_a_missing_tool_or_a_toolset_that_is_down_is_waited_for(tmp_path, fault):
    is_down = False

    def make(world):
        class Remote(BaseToolset):
            async def get_tools(self, readonly_context=None):
                if is_down and fault == "raises":
                    raise ConnectionError
                return [] if is_down else [FunctionTool(tool(world, "pay"))]

        return agent(Remote(), tool(world, "mail"), plan=[[call("pay")], [call("mail")]])

    world, is_down = await crashed(tmp_path, make, "before pay"), True
    outcome = await world.play(make)
    assert (outcome.runs[0][0], outcome.effects) == ("abandoned", [])
    is_down = False
    assert (await world.play(make)).effects == [("pay",), ("mail",)]


async def test_code_that_gives_a_node_another_input_does_no_work(tmp_path):
    def make(world):
        async def boss(ctx):
            order = "B" if world.is_later else "A"
            await ctx.run_node(node(doing(world, "reserve")), order)
            await ctx.run_node(node(doing(world, "pay")), order)

        return flow(node(boss, rerun_on_resume=True))

    outcome = await (await crashed(tmp_path, make, "before pay")).play(make)
    assert (outcome.runs[0][0], outcome.effects) == ("abandoned", [("reserve", "A")])


async def test_calls_that_come_in_another_order_keep_their_keys(tmp_path):
    def make(world):
        def pay(ctx, node_input):
            keys.setdefault(node_input, set()).add(idempotency_key(ctx))
            world.effect(f"pay {node_input}")
            return "paid"

        async def boss(ctx):
            async def one(who):
                await asyncio.sleep(0.05 * ((who == "Ann") != world.is_later))
                return await ctx.run_node(node(pay), who)

            return await asyncio.gather(one("Ann"), one("Bob"))

        return flow(node(boss, rerun_on_resume=True))

    keys, world = {}, World(tmp_path / "whole.db")
    await world.play(make)
    for point in ("before pay Bob", "before pay Ann"):
        assert (await world.at(point).play(make)).runs == [("finished", None)]
    assert [len(each) for each in keys.values()] == [1, 1] and keys["Ann"] != keys["Bob"]


async def test_a_cut_off_node_may_report_other_progress(tmp_path):
    def make(world):
        def job():
            for count in range(1 if world.is_later else 3):
                yield Event(message=f"waiting {count}")
            world.effect("pay")
            yield Event(output="result", state={"paid": True})

        return flow(job, doing(world, "ship"))

    outcome = await (await crashed(tmp_path, make, "before pay")).play(make)
    assert (outcome.effects, outcome.state) == ([("pay",), ("ship", "result")], {"paid": True})
    assert set(outcome.events.values()) == {1}


async def test_a_backoff_is_not_slept_again(tmp_path):
    def make(world):
        def flaky():
            if not world.effects:
                world.effects.append(("declined",))
                raise Declined
            world.effect("pay")

        return flow(node(flaky, retry_config=RetryConfig(initial_delay=3600 if world.is_later else 0.001)))

    world = await crashed(tmp_path, make, "before pay")
    async with asyncio.timeout(60):
        assert (await world.play(make)).effects == [("declined",), ("pay",)]


@pytest.mark.parametrize("is_read", [True, False])
async def test_a_temporary_value_is_not_kept_and_stops_the_run_that_needs_it(tmp_path, is_read):
    def make(world):
        def quote(tool_context):
            tool_context.state["temp:discount"] = "twenty-secret"
            return "quoted"

        def pay(tool_context):
            world.effect("pay", is_read and tool_context.state.get("temp:discount"))
            return "paid"

        return agent(quote, pay)

    world = await crashed(tmp_path, make, "before pay")
    assert b"twenty-secret" not in world.path.read_bytes()
    outcome = await world.play(make)
    [(status, reason)] = outcome.runs
    assert (status, outcome.effects) == (("failed", []) if is_read else ("finished", [("pay", False)]))
    assert not is_read or ("temp:discount" in reason and "keep_secrets" in reason)


async def test_new_work_sees_what_others_have_changed_meanwhile(tmp_path):
    def make(world):
        def spend(ctx):
            world.effect("spend", ctx.state.get("hold"))
            ctx.state["user:credit"] -= 10
            return "spent"

        return Shape(flow(spend, node(spend, name="again")), state={"user:credit": 100})

    world = await crashed(tmp_path, make, "after flow@1/spend@1 spent {'user:credit': 90}")
    async with ColumnSessionService(f"sqlite:///{world.path}") as service:
        await service.create_session(**KEY | {"session_id": "other"}, state={"user:credit": 40})
        await service.append_event(await service.get_session(**KEY), Event(author="user", state={"hold": True}))
    outcome = await world.play(make)
    assert (outcome.effects, outcome.state["user:credit"]) == ([("spend", None), ("spend", True)], 30)


async def test_a_message_from_outside_stops_the_run_before_any_work(tmp_path):
    world = await crashed(tmp_path, checkout, "before mail")
    async with ColumnSessionService(f"sqlite:///{world.path}") as service:
        await service.append_event(await service.get_session(**KEY), said("Never mind"))
    outcome = await world.play(checkout)
    assert (outcome.runs[0][0], len(outcome.effects)) == ("failed", 1) and "Another writer" in outcome.runs[0][1]


async def test_a_recovered_run_has_its_own_run_config(tmp_path):
    def make(world):
        class Endless(Planned):
            async def generate_content_async(self, llm_request, stream=False):
                yield answer(call("look"))

        def look(tool_context):
            world.effect("look", tool_context.run_config.custom_metadata)
            return "more"

        config = RunConfig(max_llm_calls=3, custom_metadata={"tenant": "b"})
        return Shape(agent(look, model=Endless()), run={"run_config": config})

    world = World(tmp_path / "whole.db")
    with contextlib.suppress(Exception):
        await world.play(make)
    for copy in world.copies:
        outcome = await copy.play(make)
        assert outcome.effects == [("look", {"tenant": "b"})] * 3
        assert outcome.runs == [("failed", "LlmCallsLimitExceededError")]


@pytest.mark.skipif("http_options" not in RunConfig.model_fields, reason="this ADK has no headers for a run")
@pytest.mark.parametrize("remedy", [None, "keep_secrets", "recovery_run_config"])
async def test_headers_are_not_kept_unless_asked_and_no_model_is_called_without_them(tmp_path, remedy):
    config = RunConfig(http_options=types.HttpOptions(headers={"Authorization": "top-secret"}))

    def make(world):
        class Noting(Planned):
            async def generate_content_async(self, llm_request, stream=False):
                world.effect("model", llm_request.config.http_options.headers["Authorization"])
                yield answer(call("pay") if len(llm_request.contents) == 1 else "done")

        options = {"keep_secrets": True, "recovery_run_config": config}
        runner = {remedy: options[remedy]} if remedy else {}
        return Shape(agent(tool(world, "pay"), model=Noting()), run={"run_config": config}, runner=runner)

    world = await crashed(tmp_path, make, "before pay")
    assert (b"top-secret" in world.path.read_bytes()) == (remedy == "keep_secrets")
    outcome = await world.play(make)
    [(status, reason)] = outcome.runs
    assert outcome.effects.count(("model", "top-secret")) == (2 if remedy else 1)
    assert status == "finished" if remedy else (status, "HTTP headers" in reason) == ("failed", True)


@pytest.mark.skipif("http_options" not in RunConfig.model_fields, reason="this ADK has no headers for a run")
@pytest.mark.parametrize("own_options", [None, types.HttpOptions(timeout=5000)], ids=["plain", "with options"])
@pytest.mark.parametrize(
    ("point", "status", "effects"),
    [("before look", "failed", []), ("before pay", "failed", ["look", "pay"]), ("before mail", "finished", None)],
)
async def test_lost_headers_stop_only_the_work_that_needs_them(tmp_path, own_options, point, status, effects):
    def make(world):
        def pay(ctx):
            world.effect("pay")
            return list(dict(ctx.run_config.http_options.headers))

        clerk = agent(tool(world, "look"), generate_content_config={"http_options": own_options})
        config = RunConfig(http_options=types.HttpOptions(headers={"Authorization": "top-secret"}))
        return Shape(flow(clerk, pay, doing(world, "mail")), run={"run_config": config})

    outcome = await (await crashed(tmp_path, make, point)).play(make)
    [(ending, reason)] = outcome.runs
    assert (ending, "HTTP headers" in str(reason)) == (status, status == "failed")
    assert [name for name, *_ in outcome.effects] == (["look", "pay", "mail"] if effects is None else effects)


async def test_a_run_that_died_before_it_stored_its_message_is_carried_out(tmp_path):
    world = World(tmp_path / "whole.db")

    class Copies(BasePlugin):
        async def on_user_message_callback(self, *, invocation_context, user_message):
            world.copy("at once")

    whole = await world.play(lambda world: Shape(checkout(world), app={"plugins": [Copies("copies")]}))
    with contextlib.closing(sqlite3.connect(world.at("at once").path)) as copy:
        assert copy.execute("SELECT count(*) FROM store_events").fetchall() == [(0,)]
    assert await world.at("at once").play(checkout) == whole


@pytest.mark.parametrize("by", ["the sweeper", "a message"])
@pytest.mark.parametrize("restores", [False, True])
async def test_a_recovered_run_does_not_act_as_whoever_has_found_it(url, service, session, by, restores):
    user, gate, seen = contextvars.ContextVar("user", default=None), Gate(), []

    async def pay(ctx):
        await gate.pass_through(ctx)
        seen.append(user.get())

    async def restore(run, run_config):
        user.set(f"{run_config.custom_metadata['user']} in {run.session_id}")

    dying, config = durable(service, flow(pay)), RunConfig(custom_metadata={"user": "bob"})
    await crash(url, dying, await held_at(gate, dying, "go", run_config=config), gate)
    user.set("alice")
    async with durable(service, flow(pay), restore_context=restore if restores else None) as runner:
        if by == "a message":
            await run_turn(runner, KEY, "next")
        else:
            runner.keep_recovering()
            await until_statuses(url, "finished")
    assert seen == ["bob in s1" if restores else None, *["alice"] * (by == "a message")]


async def test_a_hook_that_fails_lets_nothing_run(url, service, session):
    gate = Gate()

    async def pay(ctx):
        await gate.pass_through(ctx)

    dying = durable(service, flow(pay))
    await crash(url, dying, await held_at(gate, dying, "go"), gate)
    [run] = await durable(service, flow(pay), restore_context=lambda run, config: 1 / 0).recover()
    assert (run.status, run.error, len(gate.keys)) == ("abandoned", "restore_context raises ZeroDivisionError", 1)


async def test_a_recovery_has_a_span_that_links_to_the_first_attempt(url, service, session, monkeypatch):
    gate, spans, provider = Gate(), InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    async def pay(ctx):
        await gate.pass_through(ctx)

    dying = durable(service, flow(pay))
    with provider.get_tracer("test").start_as_current_span("request") as request:
        await crash(url, dying, await held_at(gate, dying, "go"), gate)
    with provider.get_tracer("test").start_as_current_span("another request"):
        await durable(service, flow(pay)).recover()
    [span] = [each for each in spans.get_finished_spans() if each.name == "session_store.run"]
    assert (span.parent, [link.context.trace_id for link in span.links]) == (None, [request.context.trace_id])


async def test_a_holder_that_wakes_after_a_takeover_starts_no_step(url, service, session):
    gate, ran = Gate(), []

    async def silent(ctx):
        await gate.pass_through(ctx)

    runner = durable(service, flow(silent, node(lambda: ran.append("next"), name="next")), lease_seconds=300)
    turn = await held_at(gate, runner, "go")
    await sql(url, "UPDATE store_runs SET holder = 1")
    gate.open()
    with pytest.raises(StaleSessionError):
        await turn
    assert (ran, await statuses(url)) == ([], ["running"])


async def test_a_replica_that_could_not_write_claims_nothing(url, service, session):
    gate = Gate()

    async def pay(ctx):
        await gate.pass_through(ctx)

    dying = durable(service, flow(pay))
    await crash(url, dying, await held_at(gate, dying, "go"), gate)
    async with ColumnSessionService(url, encryption_keys=[new_key()]) as with_key:
        await with_key.create_session(app_name="other", user_id="u", state={"a": 1})
        with pytest.raises(EncryptionError):
            await durable(service, flow(pay)).recover()
        assert (len(gate.keys), await sql(url, "SELECT attempts, holder FROM store_runs")) == (1, [(1, 0)])
        assert [run.status for run in await durable(with_key, flow(pay)).recover()] == ["finished"]


async def test_a_slow_caller_gets_what_is_stored(service, session):
    def double(node_input):
        node_input["total"] = 99
        return "changed"

    events = await run_turn(durable(service, flow(node(lambda: {"total": 10}, name="quote"), double)), KEY, "go")
    assert [event.output for event in events] == [{"total": 10}, "changed"]
