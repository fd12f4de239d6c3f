"""Finds handlers that swallow ADK's interrupt or a cancellation. Both are only raised where a node awaits."""

import ast
import enum
from collections.abc import Iterable, Iterator

from session_store.compat.scan.source import Function, ParsedFile, last_name


class Swallowed(enum.Enum):
    """The value is the name of the exception."""

    INTERRUPT = "NodeInterruptedError"
    CANCELLATION = "CancelledError"


def swallowed_by(source: ParsedFile, node: ast.ExceptHandler | ast.With) -> Swallowed | None:
    """What an `except` or a `contextlib.suppress` can catch without passing it on. If both, the interrupt."""
    caught_earlier: set[str] = set()
    if isinstance(node, ast.With):
        if not any(_suppresses_everything(source, item.context_expr) for item in node.items):
            return None
        body = node.body
    else:
        if "BaseException" not in _caught(node) or _passes_on(node):
            return None
        statement = source.parents[node]
        assert isinstance(statement, ast.Try | ast.TryStar)
        body = statement.body
        caught_earlier = {name for h in statement.handlers[: statement.handlers.index(node)] for name in _caught(h)}
    waits = list(_waits(body))
    if Swallowed.INTERRUPT.value not in caught_earlier and _may_run_a_node(source, waits):
        return Swallowed.INTERRUPT
    return Swallowed.CANCELLATION if waits and Swallowed.CANCELLATION.value not in caught_earlier else None


def _suppresses_everything(source: ParsedFile, manager: ast.expr) -> bool:
    return (
        isinstance(manager, ast.Call)
        and source.dotted(manager.func) == "contextlib.suppress"
        and "BaseException" in map(last_name, manager.args)
    )


def _caught(handler: ast.ExceptHandler) -> list[str]:
    if handler.type is None:
        return ["BaseException"]
    return [last_name(cls) for cls in getattr(handler.type, "elts", [handler.type])]


def _walk(nodes: Iterable[ast.AST], *not_into: type[ast.AST]) -> Iterator[ast.AST]:
    """As `ast.walk`, but not into functions: they do not run where they are defined."""
    unvisited = list(nodes)
    while unvisited:
        if not isinstance(node := unvisited.pop(), (ast.FunctionDef, ast.AsyncFunctionDef, *not_into)):
            yield node
            unvisited += ast.iter_child_nodes(node)


def _passes_on(handler: ast.ExceptHandler) -> bool:
    """Whether it raises the exception again, or hands it to a queue or a future for other code to raise."""
    for node in _walk(handler.body, ast.ExceptHandler):
        match node:
            case ast.Raise(None):
                return True
            case ast.Raise(ast.Name(name) | ast.Call(ast.Attribute(ast.Name(name), "with_traceback"))) | ast.Call(
                ast.Attribute(_, "put" | "put_nowait" | "set_exception"), [ast.Name(name)]
            ) if name == handler.name:
                return True
    return False


def _waits(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The expressions that these statements await."""
    for node in _walk(body):
        match node:
            case ast.Await(awaited) | ast.AsyncFor(iter=awaited) | ast.comprehension(iter=awaited, is_async=1):
                yield awaited
            case ast.AsyncWith(items):
                yield from (item.context_expr for item in items)


def _may_run_a_node(source: ParsedFile, waits: list[ast.AST]) -> bool:
    """Whether the awaited code may run a child node, the only source of an interrupt. Follows calls in this file."""
    unvisited, seen = list(waits), set()
    while unvisited:
        if (node := unvisited.pop()) in seen:
            continue
        seen.add(node)
        if isinstance(node, Function):
            unvisited += _waits(node.body)
            unvisited += (n.value for n in _walk(node.body) if isinstance(n, ast.Return) and n.value)
            continue
        if isinstance(node, ast.Call) and _uses_a_context(source, node):
            return True
        functions = (meaning for meaning in source.meanings(node) if isinstance(meaning, Function))
        unvisited += [*ast.iter_child_nodes(node), *source.values(node), *source.additions(node), *functions]
    return False


def _uses_a_context(source: ParsedFile, call: ast.Call) -> bool:
    """Whether it is `run_node`, or gives a context to code that is not in this file, and so may call `run_node`."""
    if last_name(call.func) == "run_node":
        return True
    arguments = [*call.args, *(given.value for given in call.keywords)]
    # A function of this file is followed instead.
    is_followed = any(isinstance(meaning, Function) for meaning in source.meanings(call.func))
    return not is_followed and any(map(source.is_context, arguments))
