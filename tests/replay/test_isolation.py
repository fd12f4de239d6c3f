"""A replay does no real work. Each listener and command here is the test's own, on the loopback address."""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import threading

import httpx
import pytest
from google.adk import Event, Workflow
from google.adk.agents import BaseAgent, LlmAgent, SequentialAgent
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmRequest
from google.adk.tools import FunctionTool
from google.adk.workflow import FunctionNode
from google.genai import types

from session_store.errors import InvalidInputError
from session_store.intercept.node_code import starts_others
from session_store.replay import Verdict, check_resume, replay
from tests.replay.support import Model, found, record, work
from tests.replay.test_edits import clerk, desk, pay, speaker
from tests.support import cli


class Outside:
    """A listener, and a file that a command would leave."""

    def __init__(self, listener, folder):
        self.listener, self.address, self.file = listener, listener.getsockname(), folder / "left"
        self.command = [sys.executable, "-c", f"open({str(self.file)!r}, 'w')"]
        listener.setblocking(False)

    def was_reached(self):
        with contextlib.suppress(BlockingIOError):
            self.listener.accept()[0].close()
            return True
        return self.file.exists()


@pytest.fixture
def outside(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Outside(listener, tmp_path)


def connects(outside):
    socket.create_connection(outside.address).close()


def swallows_the_error(outside):
    with contextlib.suppress(Exception):
        connects(outside)


async def connects_with_asyncio(outside):
    (await asyncio.open_connection(*outside.address))[1].close()


def gets_with_httpx(outside):
    httpx.get("http://{}:{}/".format(*outside.address), timeout=1, trust_env=False)


def connects_in_a_thread(outside):
    (thread := threading.Thread(target=swallows_the_error, args=[outside])).start()
    thread.join()


async def connects_in_an_executor(outside):
    await asyncio.get_running_loop().run_in_executor(None, socket.create_connection, outside.address)


def connects_with_libpq(outside):
    import psycopg

    psycopg.connect(hostaddr=outside.address[0], port=outside.address[1], connect_timeout=2)


def opens_a_database_file(outside):
    sqlite3.connect(outside.file).execute("CREATE TABLE audit (line)")


def runs_a_command(outside):
    subprocess.run(outside.command, check=True)


async def runs_a_command_with_asyncio(outside):
    await (await asyncio.create_subprocess_exec(*outside.command)).wait()


def runs_a_shell(outside):
    os.system(f"touch {outside.file}")


def spawns(outside):
    (process := multiprocessing.get_context("spawn").Process(target=os.mkdir, args=[outside.file])).start()
    process.join()


WAYS = [connects, swallows_the_error, connects_with_asyncio, gets_with_httpx, connects_in_a_thread]
WAYS += [connects_in_an_executor, connects_with_libpq, opens_a_database_file]
WAYS += [runs_a_command, runs_a_command_with_asyncio, runs_a_shell, spawns]


def reaching(way, outside):
    return clerk(before_agent_callback=lambda **_: way(outside))


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
async def test_a_callback_is_blocked_and_its_line_is_named(sqlite_url, outside, way):
    if way is connects_with_libpq:
        pytest.importorskip("psycopg")
    await record(sqlite_url, clerk(), "one")
    report = await replay(reaching(way, outside), sqlite_url)
    verdict, cause = found(report)
    assert (verdict, report.ok, outside.was_reached()) == (Verdict.BLOCKED, False, False), report.lines()
    culprit = connects if way in (swallows_the_error, connects_in_a_thread) else way
    lines = {f"{__file__}:{line}" for *_, line in culprit.__code__.co_lines()}
    assert cause.partition(" tries to ")[0] in lines


async def test_each_kind_is_allowed_by_its_own_option(sqlite_url, outside):
    await record(sqlite_url, clerk(), "one")
    for way, right, wrong in ((connects, "connections", "processes"), (runs_a_command, "processes", "connections")):
        refused = await replay(reaching(way, outside), sqlite_url, **{f"allow_{wrong}": True})
        assert (f"--allow-{right}" in "".join(refused.lines()), outside.was_reached()) == (True, False)
        assert (await replay(reaching(way, outside), sqlite_url, **{f"allow_{right}": True})).ok
        assert outside.was_reached()


async def test_a_connection_that_was_open_before_takes_nothing(sqlite_url, outside):
    await record(sqlite_url, clerk(), "one")
    with socket.create_connection(outside.address) as client, outside.listener.accept()[0] as server:
        report = await replay(clerk(before_agent_callback=lambda **_: client.sendall(b"replay")), sqlite_url)
        client.sendall(b"other code")
        assert (found(report)[0], server.recv(100)) == (Verdict.BLOCKED, b"other code")


async def test_other_code_in_the_process_is_not_affected(url, outside):
    has_begun, may_end = threading.Event(), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def lingers(**_):
            pool.submit(has_begun.set)  # This starts the pool's thread.
            may_end.wait(30)

        await record(url, clerk(), "one")
        replaying = asyncio.ensure_future(replay(clerk(before_agent_callback=lingers), url))
        await asyncio.to_thread(has_begun.wait, 30)
        await connects_with_asyncio(outside)
        pool.submit(connects, outside).result()
        may_end.set()
        assert (await replaying).ok
    assert [outside.was_reached() for _ in range(3)] == [True, True, False]


async def test_real_tools_may_connect_and_callbacks_still_may_not(sqlite_url, outside):
    def pay(amount: int, tool_context):
        connects(outside)
        tool_context.state["paid"] = amount
        return "paid"

    await record(sqlite_url, clerk(), "one")
    assert (await replay(clerk(tools=[pay]), sqlite_url, run_tools=True)).ok
    assert outside.was_reached()
    report = await replay(reaching(connects, outside), sqlite_url, run_tools=True, run_models=True)
    assert (report.counts, outside.was_reached()) == ({Verdict.BLOCKED: 1}, False)


async def test_the_agents_module_is_guarded_as_it_is_imported(sqlite_url, outside, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    await record(sqlite_url, clerk(), "one")
    lines = ["import socket", f"socket.create_connection({outside.address}).close()"]
    lines += ["from tests.replay.test_edits import clerk", "root_agent = clerk()"]
    (file := tmp_path / "connects_at_import.py").write_text("\n".join(lines))
    with pytest.raises(InvalidInputError, match=r"connects_at_import.py:2 tries to open a connection"):
        await replay(file, sqlite_url)
    assert not outside.was_reached()
    assert (await cli("replay", str(file), sqlite_url, "--allow-connections")).exit_code == 0
    assert outside.was_reached()


async def test_a_remote_agent_gets_no_request(sqlite_url):
    pytest.importorskip("a2a")
    from google.adk.agents.remote_a2a_agent import RemoteA2aAgent

    def remote():
        client = httpx.AsyncClient(transport=httpx.MockTransport(work.append))
        return RemoteA2aAgent(name="billing", agent_card="http://127.0.0.1/card.json", httpx_client=client)

    def approval(last):
        ask = FunctionNode(func=lambda: RequestInput(response_schema=bool), name="ask")
        return Workflow(name="flow", edges=[("START", ask, last)])

    old = desk()
    old.sub_agents[0].output_key = None
    new = LlmAgent(name="desk", model=old.model, sub_agents=[remote()])
    assert found(await replay(new, sqlite_url, session_id=await record(sqlite_url, old, "one")))[0] is Verdict.SAME
    await record(sqlite_url, approval(speaker("billing")), "one")
    assert found(await check_resume(approval(remote()), sqlite_url)) == (Verdict.RESUMES, "at agent billing")


async def test_a_model_is_not_called_however_the_agent_comes_by_it(sqlite_url):
    class Mixin:
        async def generate_content_async(self, llm_request, stream=False):
            work.append("model")
            yield

    class Mixed(Mixin, BaseLlm):
        pass

    class Choosy(LlmAgent):
        async def canonical_model_async(self, ctx):
            return Mixed(model="chosen")

        @property
        def canonical_model(self):
            return Mixed(model="chosen")

    await record(sqlite_url, clerk(), "one")
    assert found(await replay(Choosy(name="clerk", tools=[pay], output_key="answer"), sqlite_url))[0] is Verdict.SAME


@pytest.mark.parametrize("what", ["asks a model", "calls the tool"])
async def test_a_model_or_a_tool_that_a_callback_calls_does_not_run(sqlite_url, what):
    async def callback(callback_context):
        if what == "calls the tool":
            await FunctionTool(pay).run_async(args={"amount": 1}, tool_context=callback_context)
        await anext(Model().generate_content_async(LlmRequest(contents=[types.UserContent("Is it safe?")])))

    await record(sqlite_url, clerk(), "one")
    verdict, cause = found(await replay(clerk(before_agent_callback=callback), sqlite_url))
    assert (verdict, what in cause) == (Verdict.NOT_JUDGED, True)


def refund(ctx):
    if not ctx.resume_inputs:
        return RequestInput(interrupt_id="sure", response_schema=bool)
    work.append("refund")
    return "refunded"


class Mailer(BaseAgent):
    async def _run_async_impl(self, ctx):
        work.append("mail")
        yield Event(author=self.name, content=types.ModelContent("sent"), state={"sent": True})


async def test_a_node_or_a_custom_agent_that_starts_no_other_is_answered_from_the_record(sqlite_url):
    flow = Workflow(name="flow", edges=[("START", FunctionNode(func=refund, rerun_on_resume=True))])
    line = SequentialAgent(name="line", sub_agents=[speaker("a"), Mailer(name="mailer")])
    for agent, messages in ((flow, ["go", True]), (line, ["go", "again"])):
        report = await replay(agent, sqlite_url, session_id=await record(sqlite_url, agent, *messages))
        assert (found(report)[0], report.turn_counts) == (Verdict.SAME, {Verdict.SAME: 2})


class Helper:
    async def start(self, ctx):
        return await ctx.run_node(refund)

    def add(self, ctx):
        return 1


HELPERS = {"a": Helper()}


def imports_its_helper(ctx):
    from tests.replay import support

    return support.work


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (refund, False),
        (lambda ctx: HELPERS["a"].add(ctx), False),
        (lambda ctx: HELPERS["a"].start(ctx), True),
        (Helper().start, True),
        (imports_its_helper, None),
    ],
)
def test_the_code_shows_whether_a_node_starts_others(function, expected):
    assert starts_others(FunctionNode(func=function, name="n", rerun_on_resume=True)) is expected
