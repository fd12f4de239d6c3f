"""Patterns in Python source that break, or mislead, on ADK 2.x."""

import ast
import enum
from collections.abc import Iterator
from typing import Literal

from session_store.compat.scan.handlers import Swallowed, swallowed_by
from session_store.compat.scan.routes import routes_without_default
from session_store.compat.scan.source import Function, ParsedFile, last_name


class Rule(enum.Enum):
    """What the scan looks for. `label` is the name that reports show."""

    EVENTS_APPEND = (
        "events-append",
        "error",
        "An event added to session.events is not stored or streamed, and its state change is not applied.",
        "Yield the event from the agent or node. Outside a run, await session_service.append_event().",
    )
    ENQUEUE_EVENT = (
        "enqueue-event",
        "error",
        "The context's event queue is private, and bypasses the node that owns the event.",
        "Yield the event from the agent or node.",
    )
    SWALLOWED_INTERRUPT = (
        "swallowed-interrupt",
        "error",
        "This also catches the BaseException with which ADK interrupts a node for input, and cancellation.",
        "Catch Exception instead, or end the handler with a bare raise.",
    )
    SWALLOWED_CANCELLATION = (
        "swallowed-cancellation",
        "warning",
        "This also catches cancellation, with which ADK stops a node that has timed out.",
        "Catch Exception instead, or end the handler with a bare raise.",
    )
    NO_DEFAULT_ROUTE = (
        "no-default-route",
        "warning",
        "A route that is not listed here ends the branch without an error.",
        "Add an entry or an edge for DEFAULT_ROUTE.",
    )
    RUN_NODE_WITHOUT_RERUN = (
        "run-node-without-rerun",
        "warning",
        "ctx.run_node() raises in a node that does not rerun on resume.",
        "Set rerun_on_resume=True on the calling node.",
    )
    RUN_NODE_IN_TASK = (
        "run-node-in-task",
        "warning",
        "ADK does not supervise this task: it is not cancelled with its node, and its errors can be lost.",
        "Await ctx.run_node() directly.",
    )
    RUN_ASYNC_IMPL = (
        "run-async-impl",
        "warning",
        "This override still runs, but ADK 2.x orchestrates with workflows.",
        "Test it on 2.x. Move control flow to a Workflow, and code around the run to agent callbacks.",
    )
    DEPRECATED_AGENT = (
        "deprecated-agent",
        "warning",
        "SequentialAgent, ParallelAgent and LoopAgent still run, but are deprecated.",
        "Use a Workflow, unless this is a sub-agent of an LlmAgent, which a Workflow cannot be yet.",
    )
    CUSTOM_SESSION_SERVICE = (
        "custom-session-service",
        "warning",
        "A session service that drops the new event fields cannot resume a workflow.",
        "Test it with `session-store check`.",
    )
    MCP_EXTRA = (
        "mcp-extra",
        "warning",
        "ADK 2.x does not install the mcp package, which McpToolset needs.",
        "Depend on google-adk[mcp].",
    )

    def __init__(self, label: str, severity: Literal["error", "warning"], message: str, remedy: str) -> None:
        self.label = label
        self.severity = severity
        self.message = message
        self.remedy = remedy


_RULE_BY_CLASS = {
    **dict.fromkeys(["SequentialAgent", "ParallelAgent", "LoopAgent"], Rule.DEPRECATED_AGENT),
    **dict.fromkeys(["McpToolset", "MCPToolset"], Rule.MCP_EXTRA),
}
_RULE_BY_SWALLOWED = {
    Swallowed.INTERRUPT: Rule.SWALLOWED_INTERRUPT,
    Swallowed.CANCELLATION: Rule.SWALLOWED_CANCELLATION,
}


def matches(source: ParsedFile) -> Iterator[tuple[int, Rule]]:
    """The line and rule of each match."""
    for node in source.nodes:
        if isinstance(node, ast.Call):
            yield from ((node.lineno, rule) for rule in _call_rules(source, node))
            yield from ((line, Rule.NO_DEFAULT_ROUTE) for line in routes_without_default(source, node))
        elif isinstance(node, ast.ClassDef):
            yield from _class_matches(source, node)
        elif isinstance(node, ast.AugAssign) and _is_session_events(source, node.target):
            yield node.lineno, Rule.EVENTS_APPEND
        elif isinstance(node, ast.ExceptHandler | ast.With) and (swallowed := swallowed_by(source, node)):
            yield node.lineno, _RULE_BY_SWALLOWED[swallowed]


def _call_rules(source: ParsedFile, call: ast.Call) -> Iterator[Rule]:
    if rule := _RULE_BY_CLASS.get(source.adk_name(call.func)):
        yield rule
    if not isinstance(call.func, ast.Attribute):
        return
    method, receiver = call.func.attr, call.func.value
    if method in ("append", "extend", "insert") and _is_session_events(source, receiver):
        yield Rule.EVENTS_APPEND
    if method in ("enqueue_event", "_enqueue_event") and source.is_context(receiver):
        yield Rule.ENQUEUE_EVENT
    if method == "run_node" and source.is_context(receiver):
        if _is_in_task(source, call):
            yield Rule.RUN_NODE_IN_TASK
        if _caller_lacks_rerun(source, call, receiver):
            yield Rule.RUN_NODE_WITHOUT_RERUN


def _class_matches(source: ParsedFile, cls: ast.ClassDef) -> Iterator[tuple[int, Rule]]:
    for base in map(source.adk_name, cls.bases):
        if base.endswith("SessionService"):
            yield cls.lineno, Rule.CUSTOM_SESSION_SERVICE
        elif base in _RULE_BY_CLASS:
            yield cls.lineno, _RULE_BY_CLASS[base]
    for method in cls.body:
        if isinstance(method, Function) and method.name == "_run_async_impl":
            # The base class may be the application's own, from another file.
            takes_context = any(source.adk_name(argument.annotation) for argument in method.args.args)
            if takes_context or source.adk_bases(cls):
                yield method.lineno, Rule.RUN_ASYNC_IMPL


def _is_session(source: ParsedFile, node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute) and last_name(node.value) != "self":
        return node.attr == "session" and source.is_context(node.value)
    # Covers `await service.get_session()` and `ctx.session`, whatever the variable is called.
    values = (value.value if isinstance(value, ast.Await) else value for value in source.values(node))
    named = (last_name(value.func if isinstance(value, ast.Call) else value) for value in (node, *values))
    return source.is_adk(node, "Session", by_name=any(name.endswith("session") for name in named))


def _is_session_events(source: ParsedFile, node: ast.AST) -> bool:
    """Whether this is a session's list of events, at a place where an event that is added to it is lost."""
    lists = [value for value in source.values(node) if isinstance(value, ast.Attribute) and value.attr == "events"]
    sessions = [events.value for events in lists if _is_session(source, events.value)]
    if all(_is_built_here(source, session) for session in sessions):
        return False
    # A session service is meant to append to that list, and a test does so to make up a history.
    classes = (ancestor for ancestor in source.ancestors(node) if isinstance(ancestor, ast.ClassDef))
    names = (name for cls in classes for name in (*source.adk_bases(cls), *map(last_name, cls.bases)))
    return not any(name.endswith("SessionService") for name in names) and not _is_in_test(source, node)


def _is_built_here(source: ParsedFile, session: ast.AST) -> bool:
    """Whether the code makes the session or its list itself, and so does not expect a service to store it."""
    values = source.values(session)
    if all(isinstance(value, ast.Call) and source.adk_name(value.func) == "Session" for value in values):
        return True
    if any(isinstance(value, ast.Attribute) for value in values):
        return False
    function = source.function_of(session)
    holders = (source.parents[use] for use in source.uses[last_name(session)] if source.function_of(use) is function)
    return any(isinstance(h, ast.Attribute) and h.attr == "events" and _is_replaced(source, h) for h in holders)


def _is_replaced(source: ParsedFile, attribute: ast.Attribute) -> bool:
    return isinstance(attribute.ctx, ast.Store) and not isinstance(source.parents[attribute], ast.AugAssign)


def _is_in_test(source: ParsedFile, node: ast.AST) -> bool:
    function = source.function_of(node)
    return function is not None and (
        function.name.startswith(("test_", "setUp", "asyncSetUp"))
        or any(last_name(getattr(decorator, "func", decorator)) == "fixture" for decorator in function.decorator_list)
    )


def _is_in_task(source: ParsedFile, call: ast.Call) -> bool:
    holder = source.parents[call]
    names = [last_name(target) for target in holder.targets] if isinstance(holder, ast.Assign) else []
    uses = [use for name in names for use in source.uses[name] if call in source.values(use)]
    for use in (call, *uses):
        outer = source.parents[use]
        if isinstance(outer, ast.Call) and (
            source.dotted(outer.func) in ("asyncio.create_task", "asyncio.ensure_future")
            or (last_name(outer.func) == "create_task" and "loop" in ast.unparse(outer.func))
        ):
            return True
    return False


def _may_be_true(value: ast.AST | None) -> bool:
    return value is not None and not (isinstance(value, ast.Constant) and not value.value)


def _sets_rerun(call: ast.AST) -> bool:
    # `require_confirmation` implies `rerun_on_resume`. A keyword without a name is `**options`, which may set it.
    return isinstance(call, ast.Call) and any(
        given.arg in ("rerun_on_resume", "require_confirmation", None) and _may_be_true(given.value)
        for given in call.keywords
    )


def _caller_lacks_rerun(source: ParsedFile, call: ast.Call, context: ast.AST) -> bool:
    # The node is the function that was given the context, which may enclose the one that makes the call.
    for function in source.ancestors(call):
        if isinstance(function, Function) and any(
            argument.arg == last_name(context) for argument in function.args.args + function.args.kwonlyargs
        ):
            owner = source.parents[function]
            if isinstance(owner, ast.ClassDef) and source.adk_bases(owner):
                return _class_lacks_rerun(source, owner)
            return _function_lacks_rerun(source, function) and not isinstance(owner, ast.ClassDef)
    return False


def _class_lacks_rerun(source: ParsedFile, cls: ast.ClassDef) -> bool:
    for node in (node for ancestor in source.lineage(cls) for node in ast.walk(ancestor)):
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if "rerun_on_resume" in map(last_name, targets):
                return not _may_be_true(node.value)
        elif last_name(getattr(node, "func", None)) == "__init__" and _sets_rerun(node):
            return False
    constructions = (source.parents[use] for use in source.uses[cls.name])
    return "Workflow" not in source.adk_bases(cls) and not any(map(_sets_rerun, constructions))


def _function_lacks_rerun(source: ParsedFile, function: Function) -> bool:
    holders = [(use, source.parents[use]) for use in source.uses[function.name]]
    wrappers = [source.parents[h] if isinstance(h, ast.keyword) else h for _, h in holders]
    if any(map(_sets_rerun, [*function.decorator_list, *wrappers])):
        return False
    if any(source.adk_name(getattr(d, "func", d)) == "node" for d in function.decorator_list):
        return True
    is_helper = any(isinstance(holder, ast.Call) and holder.func is use for use, holder in holders)
    is_tool = any(argument.arg == "tool_context" for argument in function.args.args) or any(
        getattr(source.parents.get(holder), "arg", None) == "tools" for _, holder in holders
    )
    return not is_helper and not is_tool
