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
    "histories that are made up": """
def build(e):
    session = Session(id="s", app_name="a", user_id="u")
    session.events.append(e)
def shorten(session: Session, summaries):
    session.events = []
    session.events.extend(summaries)
def shorten_in_a_run(ctx, summaries):
    ctx.session.events = []
    ctx.session.events.extend(summaries)  # ! events-append
async def test_history(ctx, e):
    ctx.session.events.append(e)
    def tool(tool_context):
        tool_context.session.events.append(e)  # ! events-append
@pytest.fixture()
def history(session, e):
    session.events.append(e)
class Cached(OurSessionService):
    async def append_event(self, session, event):
        session.events.append(event)
""",
    "handlers": """
async def pays(ctx, queue):
    try: await ctx.run_node(a)
    except: pass  # ! swallowed-interrupt
    try: await ctx.run_node(a)
    except (OSError, BaseException) as e: raise ValueError from e  # ! swallowed-interrupt
    try: await ctx.run_node(a)
    except BaseException:  # ! swallowed-interrupt
        def later(): raise
    with contextlib.suppress(BaseException): await ctx.run_node(a)  # ! swallowed-interrupt
    try: await ctx.run_node(a)
    except asyncio.CancelledError: raise
    except: pass  # ! swallowed-interrupt
    try: await ctx.run_node(a)
    except (NodeInterruptedError, asyncio.CancelledError): raise
    except: pass
    try: await ctx.run_node(a)
    except Exception: pass
    try: await ctx.run_node(a)
    except: log(); raise
    try: await ctx.run_node(a)
    except BaseException as e:
        if not isinstance(e, Exception): raise e
    try: await ctx.run_node(a)
    except BaseException as e: await queue.put(e)
Workflow(name="w", edges=[("START", node(pays, rerun_on_resume=True))])
""",
    "what a handler is around": """
async def asks(c): await c.run_node(a)
async def sleeps(ctx): await asyncio.sleep(1); await sleeps(ctx)
@node(rerun_on_resume=True)
async def pays(ctx, child, client):
    try: score = float(ctx.state["score"]); log(ctx)
    except: pass
    with contextlib.suppress(BaseException): log(ctx)
    try:
        async def later(): await ctx.run_node(a)
    except: pass
    try: log(ctx); await client.get(ctx.state["url"])
    except: pass  # ! swallowed-cancellation
    try: await ctx.save_artifact("a", part)
    except: pass  # ! swallowed-cancellation
    try: await sleeps(ctx)
    except: pass  # ! swallowed-cancellation
    try: await asks(ctx)
    except: pass  # ! swallowed-interrupt
    try: await later()
    except: pass  # ! swallowed-interrupt
    try: await imported(context=ctx)
    except: pass  # ! swallowed-interrupt
    try:
        async for event in child.run_async(ctx): yield event
    except: pass  # ! swallowed-interrupt
    calls = []
    calls.append(ctx.run_node(a))
    try: await asyncio.gather(*calls)
    except: pass  # ! swallowed-interrupt
""",
    "edges": """
Workflow(name="w", edges=[
    ("START", p),
    Edge(from_node=p, to_node=a, route="a"),  # ! no-default-route
    Edge(from_node=p, to_node=b, route=["b", "c"]),
    Edge(from_node=q, to_node=a, route="a"), (q, {DEFAULT_ROUTE: b}),
    Edge(from_node=r, to_node=a, route="a"), Edge(from_node=r, to_node=b),
    Edge(from_node=s, to_node=a, route=None),
])
def grown():
    edges = [Edge(from_node=p, to_node=a, route="a")]
    edges.append(Edge(from_node=p, to_node=b, route=DEFAULT_ROUTE))
    edges += [Edge(from_node=q, to_node=n, route=n.name) for n in nodes]  # ! no-default-route
    return Workflow(name="w", edges=edges)
def nested():
    inner = Workflow(name="i", edges=[Edge(from_node=p, to_node=a, route=DEFAULT_ROUTE)])
    edge = Edge(from_node=p, to_node=inner, route=0)  # ! no-default-route
    edges = [edge]
    return Workflow(name="w", edges=[("START", inner), *edges])
""",
    "other names": """
from functools import partial
from google.adk.agents import loop_agent
Again = loop_agent.LoopAgent
Once: type = Again
Both, Flow = agents.ParallelAgent, Workflow
Thrice = partial(Again, max_iterations=3)
Again(name="a")  # ! deprecated-agent
Once(name="a")  # ! deprecated-agent
Both(name="a")  # ! deprecated-agent
Thrice(name="a")  # ! deprecated-agent
class Mine(Once): pass  # ! deprecated-agent
Flow(name="w", edges=[(p, {"a": a})])  # ! no-default-route
one = other; other = one.next
one()
def calls(agent: Again): agent()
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
    source = "async def tool(tool_context):\n    try: await work(tool_context)\n    except: pass\n"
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


UNPARSABLE = [b"def (:", b"x = '\xff'", b"x\0", b"x = " + b"-" * 100_000 + b"1", b"from {{ name }} import a"]


@pytest.mark.parametrize("content", [*UNPARSABLE, b"type Row = dict[str, int]"], ids=len)
def test_a_file_without_adk_code_need_not_parse(run, tmp_path, content):
    (tmp_path / "a.py").write_bytes(content)
    result = run("scan", tmp_path)
    assert (result.exit_code, result.stdout) == (0, "Scanned 1 file, 0 with ADK code: 0 errors, 0 warnings.\n")


@pytest.mark.parametrize(
    "content",
    [
        *(b"import google.adk\n" + content for content in UNPARSABLE),
        b"from google import (\n  genai,\n  adk)\ndef (:",
        b"def tool(tool_context:",
        "import google.adk".encode("utf-16"),
    ],
    ids=len,
)
def test_a_file_that_cannot_be_parsed_fails_and_the_rest_is_scanned(run, tmp_path, content):
    (tmp_path / "a.py").write_bytes(content)
    (tmp_path / "b.py").write_text(IMPORTS + "Repeat()")
    result = run("scan", tmp_path, "--json")
    assert result.exit_code == 1
    assert [rule for _, rule in found_in(json.loads(result.stdout))] == ["unreadable", "deprecated-agent"]


def test_nothing_to_scan_is_a_wrong_call(run, tmp_path):
    assert [run("scan", path).exit_code for path in (tmp_path, tmp_path / "none")] == [2, 2]
