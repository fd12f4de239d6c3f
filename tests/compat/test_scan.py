import json
import re

import pytest

from session_store.compat.scan.rules import Rule

IMPORTS = """
import asyncio, contextlib
import google.adk.agents as agents
from google.adk import Agent, Context, Workflow
from google.adk.agents import BaseAgent, InvocationContext, LoopAgent as Repeat
from google.adk.sessions import BaseSessionService, Session
from google.adk.tools.mcp_tool import McpToolset
from google.adk.workflow import DEFAULT_ROUTE, BaseNode, Edge, FunctionNode, node
"""
# A line that ends with `# ! rule` must give that finding, and no other line may give one.
CASES = {
    "events": """
async def agent(ctx, c: InvocationContext, stored: Session, service, calendar, e):
    ctx.session.events.append(e)  # ! events-append
    c.session.events.extend([e])  # ! events-append
    stored.events += [e]  # ! events-append
    history = ctx.session.events
    history.append(e)  # ! events-append
    s = await service.get_session(app_name="a", user_id="u", session_id="s")
    s.events.append(e)  # ! events-append
    copied = list(ctx.session.events)
    copied.append(e)
    calendar.events.append(e)
    calendar.session.events.append(e)
def tool(tool_context, e):
    tool_context._invocation_context.session.events.append(e)  # ! events-append
def untyped(session, e):
    session.events.append(e)  # ! events-append
def talks(session: ConferenceSession, e):
    session.events.append(e)
def game(e):
    session = GameSession()
    session.events.append(e)
class Recorder:
    def __init__(self):
        self.session = Recording()
    def add(self, e):
        self.session.events.append(e)
class Chat:
    async def add(self, e):
        self.session = await self.service.create_session(app_name="a", user_id="u")
        self.session.events.append(e)  # ! events-append
class Store(BaseSessionService):  # ! custom-session-service
    async def append_event(self, session, event):
        session.events.append(event)
""",
    "queue": """
async def agent(ctx, event_queue, e):
    await ctx.enqueue_event(e)  # ! enqueue-event
    inner = ctx.get_invocation_context()
    await inner._enqueue_event(e)  # ! enqueue-event
    await ctx.get_invocation_context()._enqueue_event(e)  # ! enqueue-event
    await event_queue.enqueue_event(e)
""",
    "handlers": """
try: work()
except: pass  # ! swallowed-interrupt
try: work()
except (OSError, BaseException) as e: raise ValueError from e  # ! swallowed-interrupt
try: work()
except BaseException:  # ! swallowed-interrupt
    def later(): raise
with contextlib.suppress(BaseException): work()  # ! swallowed-interrupt
try: work()
except Exception: pass
try: work()
except: log(); raise
try: work()
except BaseException as e:
    if not isinstance(e, Exception): raise e
""",
    "routes": """
named = {"a": a}  # ! no-default-route
edges = [("START", p, named)]
Workflow(name="w", edges=edges)
Workflow(name="w", edges=[(p, {"a": a, "b": b})])  # ! no-default-route
Workflow(name="w", edges=[(p, {"a": a, DEFAULT_ROUTE: b}), (q, {"a": a, "__DEFAULT__": b})])
Workflow(name="w", edges=[(p, {"a": a}), Edge(from_node=p, to_node=b, route=DEFAULT_ROUTE)])
Workflow(name="w", edges=[(p, {"a": a, **more}), (p, Agent(name="a", config={"a": 1}))])
Graph(edges=[(p, {"weight": 1})])
""",
    "dynamic nodes": """
@node
async def decorated(ctx):
    await ctx.run_node(a)  # ! run-node-without-rerun
async def plain(c: Context):
    await c.run_node(a)  # ! run-node-without-rerun
async def refused(ctx):
    await ctx.run_node(a)  # ! run-node-without-rerun
FunctionNode(func=refused, rerun_on_resume=False)
async def wrapped(ctx):
    await ctx.run_node(a)
FunctionNode(func=wrapped, rerun_on_resume=True)
async def helper(ctx):
    await ctx.run_node(a)
@node(rerun_on_resume=True)
async def right(ctx, cluster):
    await helper(ctx)
    await asyncio.gather(ctx.run_node(a), ctx.run_node(b))
    asyncio.create_task(cluster.run_node(a))
    asyncio.create_task(ctx.run_node(a))  # ! run-node-in-task
    later = ctx.run_node(a)  # ! run-node-in-task
    asyncio.ensure_future(later)
    async def inner():
        await ctx.run_node(a)
async def tool(tool_context):
    await tool_context.run_node(a)
class Forgetful(BaseNode):
    async def _run_impl(self, *, ctx, node_input):
        yield await ctx.run_node(a)  # ! run-node-without-rerun
class Reruns(BaseNode):
    rerun_on_resume: bool = True
class Inherits(Reruns):
    async def _run_impl(self, *, ctx, node_input):
        yield await ctx.run_node(a)
""",
    "classes": """
class Base(BaseAgent): pass
class Mine(Base):
    async def _run_async_impl(self, ctx): yield  # ! run-async-impl
class Unrelated:
    async def _run_async_impl(self, ctx): yield
agents.SequentialAgent(name="a")  # ! deprecated-agent
Repeat(name="a")  # ! deprecated-agent
class Fan(agents.ParallelAgent): pass  # ! deprecated-agent
McpToolset()  # ! mcp-extra
from elsewhere import SequentialAgent
SequentialAgent()
def shadowed(McpToolset): McpToolset()
""",
    "text": """
# ctx.session.events.append(e)
"agents.SequentialAgent(); await ctx.enqueue_event(e)"
""",
}


def marked(source):
    marks = (re.search(r"# ! (\S+)$", line) for line in source.splitlines())
    return [(line, mark[1]) for line, mark in enumerate(marks, 1) if mark]


def found_in(scanned):
    return [(finding["line"], finding["rule"]) for finding in scanned["findings"]]


@pytest.mark.parametrize("case", CASES)
def test_findings(report, case):
    source = IMPORTS + CASES[case]
    assert found_in(report("scan", source, name="agent.py")) == marked(source)
    as_on_windows = "\ufeff" + source.replace("\n", "\r\n")
    assert found_in(report("scan", as_on_windows, name="agent.py")) == marked(source)


def test_every_rule_has_a_case():
    assert {rule for source in CASES.values() for _, rule in marked(source)} == {rule.label for rule in Rule}


def test_the_same_names_without_adk_give_no_finding(report):
    source = (IMPORTS + "".join(CASES.values())).replace("google.adk", "other").replace("tool_context", "ctx")
    assert report("scan", source, name="other.py")["findings"] == []


def test_a_tool_needs_no_import_to_be_adk_code(report):
    source = "def tool(tool_context):\n    try: work()\n    except: pass\n"
    assert found_in(report("scan", source, name="tools.py")) == [(3, "swallowed-interrupt")]


def test_a_folder_is_read_and_never_run(run, tmp_path):
    warning = "from google.adk.agents import *\nLoopAgent()\n"
    for name in ("app/agent.py", ".tox/a.py", "env/a.py", "env/pyvenv.cfg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(warning + f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = run("scan", tmp_path)
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        f"{tmp_path / 'app/agent.py'}:2: warning [deprecated-agent] {Rule.DEPRECATED_AGENT.message}",
        f"    {Rule.DEPRECATED_AGENT.remedy}",
        "Scanned 1 file, 1 with ADK code: 0 errors, 1 warning.",
    ]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"def (:", b"x = '\xff'", b"x\0", b"x = " + b"-" * 100_000 + b"1"], ids=len)
def test_a_file_that_cannot_be_parsed_fails_and_the_rest_is_scanned(run, tmp_path, content):
    (tmp_path / "a.py").write_bytes(content)
    (tmp_path / "b.py").write_text(IMPORTS + "Repeat()")
    result = run("scan", tmp_path, "--json")
    assert result.exit_code == 1
    assert [rule for _, rule in found_in(json.loads(result.stdout))] == ["unreadable", "deprecated-agent"]


def test_nothing_to_scan_is_a_wrong_call(run, tmp_path):
    assert [run("scan", path).exit_code for path in (tmp_path, tmp_path / "none")] == [2, 2]
