"""ADK's A2A servers with the real a2a-sdk. Replicas share this process, but for those that are killed."""

import asyncio
import contextlib
import contextvars
import gc
import json
import subprocess
import sys
import uuid
from types import SimpleNamespace

import httpx
import pytest
from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import DatabaseTaskStore
from google.adk.a2a.executor.a2a_agent_executor import A2aAgentExecutor
from google.adk.a2a.executor.config import A2aAgentExecutorConfig, ExecuteInterceptor
from google.adk.a2a.utils.agent_card_builder import AgentCardBuilder
from google.adk.a2a.utils.agent_to_a2a import to_a2a
from google.adk.agents import BaseAgent
from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.runners import InMemoryRunner, Runner
from sqlalchemy.ext.asyncio import create_async_engine
from starlette.authentication import AuthCredentials, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware

from session_store import ColumnSessionService, DurableRunner
from session_store.adk import a2a as adks_executor
from session_store.serving.a2a import sdk
from session_store.serving.a2a.sdk import IS_0_3
from session_store.serving.a2a.ties import Tie
from tests import servers
from tests.front_ends.a2a_client import Client, Refused, message, outcome, reply_to, state
from tests.front_ends.shop import LEASE_SECONDS, clerk
from tests.front_ends.support import Order, adk_server, printed, serving
from tests.runs.http_support import until

YES = {"confirmed": True}
INVALID_PARAMS, NOT_FOUND, NOT_CANCELABLE = -32602, -32001, -32002


class ByHeader:
    async def authenticate(self, request):
        return (AuthCredentials(), SimpleUser(request.headers["user"])) if "user" in request.headers else None


def executor(**options):
    return {"agent_executor_factory": lambda runner: A2aAgentExecutor(runner=runner, **options)}


either_executor = pytest.mark.parametrize("options", [{}, executor(force_new_version=True)], ids=["default", "new"])


def shop(agent=None):
    return App(name="shop", root_agent=agent or clerk(), resumability_config=ResumabilityConfig(is_resumable=True))


@pytest.fixture
def database(shared_url):
    return shared_url


@pytest.fixture
async def replica(database, folder):
    """Makes one, and gives its client."""
    async with contextlib.AsyncExitStack() as stack:

        async def make(agent=None, runner_class=DurableRunner, **options):
            service = await stack.enter_async_context(ColumnSessionService(database))
            engine = create_async_engine(servers.with_driver(database))
            stack.push_async_callback(engine.dispose)
            short = {"lease_seconds": LEASE_SECONDS, "shutdown_seconds": 0} if runner_class is DurableRunner else {}
            runner = await stack.enter_async_context(runner_class(app=shop(agent), session_service=service, **short))
            store = DatabaseTaskStore(engine)
            await store.initialize()
            card = await AgentCardBuilder(agent=runner.agent, rpc_url="http://shop/").build()
            card.capabilities.streaming = True
            api = to_a2a(runner.agent, runner=runner, task_store=store, agent_card=card, **options)
            api.add_middleware(AuthenticationMiddleware, backend=ByHeader())
            await stack.enter_async_context(api.router.lifespan_context(api))
            http = await stack.enter_async_context(httpx.AsyncClient(transport=httpx.ASGITransport(api)))
            client = Client(http, "http://shop/")
            client.runner, client.http, client.card, client.store = runner, http, card, store
            return client

        yield make


async def stored(url, task):
    """The task's row, which no request has brought up to date."""
    [row] = await servers.sql(url, "SELECT status, artifacts FROM tasks WHERE id = :id", id=task["id"])
    status, artifacts = (json.loads(each) if isinstance(each, str) else each for each in row)
    return outcome({"status": status, "artifacts": artifacts})


async def until_stored(url, task, *expected):
    async def is_there():
        return await stored(url, task) == expected

    await until(is_there)


def session_of(task):
    return {"user_id": f"A2A_USER_{task['contextId']}", "session_id": task["contextId"]}


async def runs_of(url, task):
    query = "SELECT status FROM store_runs WHERE session_id = :id ORDER BY number"
    return [status for (status,) in await servers.sql(url, query, id=task["contextId"])]


async def working(client, order, sent=None):
    return await (await order.held(client.send(sent or message(order.word), waits=False)))


def shape(value):
    """Without what differs between any two tasks, and without our entry."""
    if isinstance(value, dict):
        return {shape(key): shape(v) for key, v in value.items() if key not in ("session_store_run", "timestamp")}
    is_an_id = isinstance(value, str) and value.count("-") >= 4
    return [shape(each) for each in value] if isinstance(value, list) else "id" if is_an_id else value


@either_executor
async def test_clients_see_what_they_see_with_a_plain_runner(replica, order, options):
    seen = []
    for client in (await replica(runner_class=Runner, **options), await replica(**options)):
        streamed = await client.call("stream", message=message(order.word))
        asked = await client.send(message(f"{order.word} ask"))
        done = await client.send(reply_to(asked, YES))
        seen.append(shape([streamed, asked, done, outcome(await client.get(done))]))
    assert seen[1] == seen[0]
    assert (state(asked), outcome(done)) == ("input_required", ("completed", [f"Paid for {order.word} ask."]))


@either_executor
@pytest.mark.parametrize("has_a_context", [False, True])
async def test_a_message_sent_at_once_during_its_run_and_after_it_pays_once(replica, order, options, has_a_context):
    a, b = await replica(**options), await replica(**options)
    sent = message(order.word, **{"contextId": str(uuid.uuid4())} if has_a_context else {})
    at_once = await order.held(asyncio.gather(a.send(sent), a.send(sent), b.send(sent)))
    early = await b.send(sent, waits=False)
    with_its_ids = sent | {"contextId": early["contextId"], "taskId": early["id"]}
    during = asyncio.gather(b.send(with_its_ids), b.send(sent | {"contextId": early["contextId"]}))
    order.release()
    tasks = [*await at_once, *await during, await b.send(sent), await a.send(with_its_ids), await b.get(early)]
    assert [(task["id"], outcome(task)) for task in tasks] == [(early["id"], ("completed", [order.answer]))] * 8
    assert len(order.payments) == 1
    assert [each["messageId"] for each in tasks[-1]["history"]].count(sent["messageId"]) == 1


async def test_a_task_works_on_each_database(url, order):
    async with ColumnSessionService(url) as service, DurableRunner(app=shop(), session_service=service) as runner:
        engine = create_async_engine(servers.with_driver(url))
        api = to_a2a(runner.agent, runner=runner, task_store=DatabaseTaskStore(engine))
        async with api.router.lifespan_context(api), httpx.AsyncClient(transport=httpx.ASGITransport(api)) as http:
            client, sent = Client(http, "http://shop/"), message(order.word)
            tasks = [await client.send(sent), await client.send(sent)]
        await engine.dispose()
    assert (list(map(outcome, tasks)), len(order.payments)) == ([("completed", [order.answer])] * 2, 1)


async def test_other_parts_another_context_or_another_user_make_another_task(replica, order):
    a, sent = await replica(), message(order.word)
    others = [sent, sent | {"parts": [{"text": f"{order.word} more"}]}, sent | {"contextId": str(uuid.uuid4())}]
    tasks = [await a.send(each) for each in others]
    a.headers["user"] = "bob"
    tasks.append(await a.send(sent))
    assert len({task["id"] for task in tasks}) == len(set(order.payments)) == 4


@either_executor
async def test_an_approval_sent_twice_pays_once(replica, order, options):
    a, b = await replica(**options), await replica(**options)
    first = message(f"{order.word} ask")
    asked = await a.send(first)
    assert (state(await b.send(first)), order.payments) == ("input_required", [])
    reply = reply_to(asked, YES)
    tasks = [*await asyncio.gather(a.send(reply), b.send(reply)), await b.send(reply), await b.send(first)]
    assert list(map(outcome, tasks)) == [("completed", [f"Paid for {order.word} ask."])] * 4
    with pytest.raises(Refused, match="terminal state"):
        await a.send(reply_to(asked, YES))
    assert len(order.payments) == 1


@either_executor
async def test_an_end_that_was_joined_to_older_progress_gets_its_result(replica, order, options, database, monkeypatch):
    a = await replica(**options)
    save, torn = a.store.save, []

    async def overtaken(task, context=None):
        """Another replica had read the result, and so writes the status alone, over a row that lacks the result."""
        if task.artifacts and not torn:
            torn.append(task := await a.store.get(task.id, context))
            task = Tie.of(task).beginning_of(task)
            ended = {"history": task.history, "metadata": task.metadata, "status": sdk.status(sdk.COMPLETED)}
            task = types.Task(id=task.id, context_id=task.context_id, **ended)
        await save(task, context)

    monkeypatch.setattr(a.store, "save", overtaken)
    task = await a.send(message(order.word))
    assert torn and await stored(database, task) == ("completed", [f"Paid for {order.word}."])


async def test_a_wrong_reply_is_refused_and_the_task_still_waits(replica, order):
    a = await replica()
    asked = await a.send(message(f"{order.word} ask"))
    with pytest.raises(Refused) as refused:
        await a.send(reply_to(asked, {"confirmed": [1]}))
    assert (refused.value.args[0], state(await a.get(asked))) == (INVALID_PARAMS, "input_required")
    assert (state(await a.send(reply_to(asked, YES))), len(order.payments)) == ("completed", 1)


@either_executor
async def test_a_failed_run_fails_its_task_and_a_repeat_does_not_run(replica, order, options):
    a, sent = await replica(**options), message(order.word)
    order.fails_with("down")
    assert ([state(await a.send(sent)) for _ in range(2)], len(order.payments)) == (["failed"] * 2, 1)


async def test_a_run_that_says_nothing_completes_its_task(replica):
    class Mute(BaseAgent):
        async def _run_async_impl(self, ctx):
            return
            yield

    assert state(await (await replica(Mute(name="mute"))).send(message("hello"))) == "completed"


@either_executor
@pytest.mark.parametrize("where", ["here", "elsewhere"])
async def test_cancelling_the_task_cancels_its_run(replica, database, order, options, where):
    a, sent = await replica(**options), message(order.word)
    task = await working(a, order, sent)
    waiting = asyncio.ensure_future(a.send(sent))
    canceled = await (a if where == "here" else await replica(**options)).cancel(task)
    assert await runs_of(database, task) == ["cancelled"]
    assert list(map(outcome, [canceled, await waiting, await a.get(task)])) == [("canceled", [])] * 3
    with pytest.raises(Refused) as refused:
        await a.cancel(task)
    assert refused.value.args[0] == NOT_CANCELABLE


async def test_cancelling_a_waiting_task_leaves_the_running_one_of_its_context(replica, database, order):
    a, second = await replica(), Order()
    running = await working(a, order)
    waiting = await a.send(message(second.word, contextId=running["contextId"]), waits=False)
    assert state(await a.cancel(waiting)) == "canceled"
    order.release()
    await until_stored(database, running, "completed", [order.answer])
    assert second.payments == []


async def test_a_canceled_question_takes_no_reply(replica, order):
    a = await replica()
    asked = await a.send(message(f"{order.word} ask"))
    assert [state(await a.cancel(asked)), state(await a.get(asked))] == ["canceled"] * 2
    with pytest.raises(Refused):
        await a.send(reply_to(asked, YES))
    assert order.payments == []


async def test_a_subscriber_on_another_replica_gets_the_result(replica, order):
    a, b = await replica(), await replica()
    task = await working(a, order)
    subscribing = asyncio.ensure_future(b.call("subscribe", id=task["id"]))
    await asyncio.sleep(0.3)
    order.release()
    first, *_, artifact, last = await subscribing
    assert (state(first), artifact["artifact"]["parts"][0]["text"], state(last)) == (
        "working",
        order.answer,
        "completed",
    )


@pytest.mark.parametrize("method", ["get", "cancel", "subscribe"])
async def test_an_unknown_task_is_not_found(replica, method):
    with pytest.raises(Refused) as refused:
        await (await replica()).call(method, id="nothing")
    assert refused.value.args[0] == NOT_FOUND


@pytest.mark.skipif(IS_0_3, reason="its tasks have no owner")
async def test_another_user_cannot_cancel_a_task(replica, database, order):
    a, b = await replica(), await replica()
    a.headers["user"], b.headers["user"] = "ann", "bob"
    task = await working(a, order)
    with pytest.raises(Refused):
        await b.cancel(task)
    assert await runs_of(database, task) == ["running"]


async def test_deleting_the_session_fails_the_task_and_does_not_bring_the_session_back(replica, order):
    a = await replica()
    task = await working(a, order)
    await a.runner.session_service.delete_session(app_name="shop", **session_of(task))
    assert state(await a.get(task)) == "failed"
    assert await a.runner.session_service.get_session(app_name="shop", **session_of(task)) is None


async def test_a_shutdown_does_not_cancel_the_run(replica, database, order):
    a, before = await replica(), asyncio.all_tasks()
    task = await working(a, order)
    await a.runner.close()
    for each in asyncio.all_tasks() - before:  # As the end of its event loop does.
        each.cancel()
    order.release()
    await (await replica()).runner.recover()
    await until_stored(database, task, "completed", [order.answer])


async def test_interceptors_see_a_repeat_and_tools_see_their_context(replica, order):
    tenant, seen = contextvars.ContextVar("tenant"), []

    async def before_agent(context):
        tenant.set(context.call_context.state["headers"]["tenant"])
        return context

    agent = clerk()
    agent.before_tool_callback = lambda **_: seen.append(tenant.get())
    config = A2aAgentExecutorConfig(execute_interceptors=[ExecuteInterceptor(before_agent=before_agent)])
    a, sent = await replica(agent, **executor(config=config)), message(order.word)
    a.headers["tenant"] = "acme"
    assert (state(await a.send(sent)), seen) == ("completed", ["acme"])
    del a.headers["tenant"]
    with pytest.raises(Refused):
        await a.send(sent)


async def test_requests_leave_nothing_running(replica, order):
    a = await replica()
    await a.call("stream", message=message(order.word))  # The first stream starts a task of sse-starlette's.
    await asyncio.sleep(0.7)
    before = len(asyncio.all_tasks())
    for _ in range(3):
        asked = await a.send(message(f"{order.word} ask"))
        await a.call("subscribe", id=asked["id"])
        await a.cancel(asked)

    async def is_as_before():
        return len(asyncio.all_tasks()) <= before

    gc.disable()  # It would hide a task that waits for ever.
    try:
        await until(is_as_before)
    finally:
        gc.enable()


async def test_adks_own_client_gets_the_answer(replica, order):
    a = await replica()
    remote = RemoteA2aAgent(name="remote", agent_card=a.card, httpx_client=a.http)
    *_, last = (event for event in await InMemoryRunner(remote).run_debug(order.word, quiet=True) if event.content)
    assert last.content.parts[0].text == order.answer


async def test_a_changed_executor_is_refused_before_anything_runs(replica, order, monkeypatch):
    adks_executor._require_as_expected.cache_clear()
    monkeypatch.setattr(A2aAgentExecutor, "execute", lambda *_: asyncio.sleep(0))
    with pytest.raises(Refused, match="how its A2A executor calls a runner"):
        await (await replica()).send(message(order.word))
    assert order.payments == []


def test_the_runner_does_not_import_the_sdk_and_may_be_imported_before_it():
    program = """
import sys
from session_store import DurableRunner
assert "a2a" not in sys.modules
from google.adk.a2a.utils.agent_to_a2a import to_a2a
assert "session_store.serving.a2a.hook" in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@contextlib.asynccontextmanager
async def in_a_process(folder, url, program, path="/"):
    with serving(folder, servers.with_driver(url), program) as [server]:
        async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
            client = Client(http, server.url + path)
            client.process = server.process
            yield client


async def test_after_a_kill_each_task_ends_as_its_run_does(folder, database, replica):
    """Nobody asks for the tasks: the replica that recovers their runs stores their ends."""
    program = printed("to_a2a")
    program += "from starlette.middleware.authentication import AuthenticationMiddleware as Middleware\n"
    program += f"from {__name__} import ByHeader\napi.add_middleware(Middleware, backend=ByHeader())\n"
    plain, owned, failing, canceled, approved, killer = orders = [Order() for _ in range(6)]
    failing.fails_with("down")
    killer.kills_its_server()
    async with in_a_process(folder, database, program) as doomed:
        tasks = {order: await working(doomed, order) for order in (plain, failing, canceled)}
        asked = await doomed.send(message(f"{approved.word} ask"))
        tasks[approved] = await working(doomed, approved, reply_to(asked, YES))
        doomed.headers["user"] = "ann"
        tasks[owned] = await working(doomed, owned)
        del doomed.headers["user"]
        with pytest.raises(httpx.TransportError):
            await doomed.send(unanswered := message(killer.word))
    for order in (plain, owned, failing, approved):
        order.release()
    survivor = await replica()
    assert state(await survivor.cancel(tasks[canceled])) == "canceled"
    assert outcome(await survivor.send(unanswered)) == ("completed", [killer.answer])
    await until_stored(database, tasks[plain], "completed", [plain.answer])
    await until_stored(database, tasks[owned], "completed", [owned.answer])
    await until_stored(database, tasks[approved], "completed", [f"Paid for {approved.word} ask."])
    await until_stored(database, tasks[failing], "failed", [])
    assert [len(set(order.payments)) for order in orders] == [1] * 6


async def test_adks_server_is_killed_and_a_worker_without_a2a_recovers(folder, postgresql_url, order):
    tasks_url = servers.with_driver(postgresql_url)
    program, other, sent = adk_server(a2a=True, task_store_uri=tasks_url), Order(), message(order.word)

    async def have_finished():
        await worker.recover()
        return await servers.sql(postgresql_url, "SELECT status FROM store_runs") == [("finished",)] * 2

    async with in_a_process(folder, postgresql_url, program, "/a2a/shop") as doomed:
        task, _ = await working(doomed, order, sent), await working(doomed, other)
    order.release()
    other.release()
    async with (
        ColumnSessionService(postgresql_url) as service,
        DurableRunner(app=shop(), session_service=service) as worker,
    ):
        await until(have_finished)
    assert await stored(postgresql_url, task) == ("working", [])
    async with in_a_process(folder, postgresql_url, program, "/a2a/shop") as restarted:
        assert (
            outcome(await restarted.get(task)) == outcome(await restarted.send(sent)) == ("completed", [order.answer])
        )
        if not IS_0_3:
            [page] = await restarted.call("list")
            assert list(map(state, page["tasks"])) == ["completed"] * 2
    assert len(set(order.payments)) == 1


async def test_a_handler_with_a_push_sender_pushes_the_end_once(replica, order):
    a, pushed = await replica(), []

    async def send_notification(*arguments):
        pushed.append(arguments[-1].status.state if hasattr(arguments[-1], "status") else None)

    handler = DefaultRequestHandler(
        A2aAgentExecutor(runner=lambda: a.runner),
        a.store,
        push_sender=SimpleNamespace(send_notification=send_notification),
        **{} if IS_0_3 else {"agent_card": a.card},
    )
    role = "user" if IS_0_3 else "ROLE_USER"
    for _ in range(2):
        sent = sdk.request_with(types.Message(message_id=order.word, role=role, parts=[{"text": order.word}]))
        await handler.on_message_send(sent, ServerCallContext())
    assert (pushed.count(sdk.COMPLETED), len(order.payments)) == (1, 1)
