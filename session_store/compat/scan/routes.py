"""Finds the nodes of a workflow whose routes have no default."""

import ast
from collections.abc import Iterator

from session_store.compat.scan.source import ParsedFile, keyword, last_name


def routes_without_default(source: ParsedFile, call: ast.Call) -> Iterator[int]:
    """If the call builds a workflow, yields the line of the first route of each node that has no default."""
    edges = keyword(call, "edges")
    if edges is None or source.adk_name(call.func) not in ("Workflow", "Graph"):
        return
    first_lines: dict[str, int] = {}
    covered = set()
    for origin, routes, line in _edges(source, edges):
        name = ast.dump(origin)
        first_lines[name] = min(line, first_lines.get(name, line))
        if any(_takes_any_route(source, route) for route in routes):
            covered.add(name)
    yield from (line for name, line in first_lines.items() if name not in covered)


def _edges(source: ParsedFile, edges: ast.AST) -> Iterator[tuple[ast.AST, list[ast.expr | None], int]]:
    """The origin, routes and line of each routing map and `Edge`."""
    for item in _parts(source, edges):
        if isinstance(item, ast.Tuple):
            for origin, element in zip(item.elts, item.elts[1:], strict=False):
                yield from ((origin, m.keys, m.lineno) for m in source.values(element) if isinstance(m, ast.Dict))
        elif isinstance(item, ast.Call) and source.adk_name(item.func) == "Edge":
            yield keyword(item, "from_node") or item, [keyword(item, "route")], item.lineno


def _parts(source: ParsedFile, edges: ast.AST) -> Iterator[ast.AST]:
    """Every expression in the list of edges, following variables and what is appended to them."""
    unvisited, seen = [edges], set()
    while unvisited:
        if (part := unvisited.pop()) in seen:
            continue
        seen.add(part)
        yield part
        # The arguments of a call, such as a nested workflow's edges, are no edges of this workflow.
        if not isinstance(part, ast.Call) or last_name(part.func) in ("list", "tuple"):
            unvisited += [*ast.iter_child_nodes(part), *source.values(part), *source.additions(part)]


def _takes_any_route(source: ParsedFile, route: ast.AST | None) -> bool:
    # None stands for an edge without a route, which is always followed, or for `**more`, which may hold a default.
    return route is None or any(
        (source.adk_name(value) or last_name(value)) == "DEFAULT_ROUTE"
        or (isinstance(value, ast.Constant) and value.value in ("__DEFAULT__", None))
        for value in source.values(route)
    )
