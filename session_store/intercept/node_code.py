"""What the code of a node or a custom agent shows without being run."""

import ast
import dis
import functools
import inspect
import sys
import textwrap
import types
from collections.abc import Iterator
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.workflow import BaseNode

from session_store.adk import execution

ADKS_AGENTS = (BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent)
_NOT_FOLLOWED = frozenset({*sys.stdlib_module_names, "google", "pydantic"})
_MOST_OBJECTS = 5000


def starts_others(node: Any) -> bool | None:
    """None if the code leads to code that cannot be seen from here."""
    if not isinstance(node, BaseAgent):
        # ADK lets only a node with this flag start others.
        return bool(node.rerun_on_resume) and _mentions({"run_node"}, execution.function_of(node), node)
    owner = next(each for each in type(node).__mro__ if execution.AGENT_BODY in vars(each))
    if owner in ADKS_AGENTS or any(each in ADKS_AGENTS[1:] for each in owner.__mro__):
        return True
    if owner.__module__.startswith("google.adk."):  # Remote agents, and those of other frameworks.
        return False
    return _mentions({"run_node", "run_async"}, vars(owner)[execution.AGENT_BODY], node)


def _mentions(wanted: set[str], function: Any, owner: Any) -> bool | None:
    """Whether the function uses one of the names, or anything that it refers to does."""
    names: set[str] = set()
    holders, seen, is_whole = [owner], {id(owner)}, True
    queue = [function]
    while queue and len(seen) < _MOST_OBJECTS:
        for each in queue:
            if id(each) in seen or len(seen) >= _MOST_OBJECTS:
                continue
            seen.add(id(each))
            if isinstance(each, types.FunctionType):
                if _is_followed(each.__globals__.get("__name__")):
                    used, imports = _names_in(each.__code__)
                    if not wanted.isdisjoint(used):
                        return True
                    names |= used
                    is_whole &= not imports
                    queue += [each.__globals__[name] for name in used if name in each.__globals__]
                    queue += _held_by(each)
                queue += [vars(each)["__wrapped__"]] if "__wrapped__" in vars(each) else []
            elif (parts := _parts_of(each)) is not None:
                queue += parts
            elif not isinstance(each, BaseNode):
                holders.append(each)
        queue = [found for each in holders for found in _attributes(each, names) if id(found) not in seen]
    return False if is_whole and not queue else None


def _is_followed(module: Any) -> bool:
    return str(module).partition(".")[0] not in _NOT_FOLLOWED


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], bool]:
    """Also whether it imports something as it runs."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    imports = any(each.opname == "IMPORT_NAME" and _is_followed(each.argval) for each in dis.get_instructions(code))
    return frozenset(code.co_names).union(*(names for names, _ in inner)), imports or any(each for _, each in inner)


def _held_by(function: types.FunctionType) -> Iterator[Any]:
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # It has no value yet.
            continue


def _parts_of(value: Any) -> list[Any] | None:
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [each for each in parts if not isinstance(each, str | int | float | None)]
    return None


def _attributes(holder: Any, names: set[str]) -> Iterator[Any]:
    """Read from the dicts, so that no property runs."""
    kind = holder if isinstance(holder, type) else type(holder)
    spaces: list[Any]
    if isinstance(holder, types.ModuleType):
        spaces = [holder] if _is_followed(holder.__name__) else []
    else:
        spaces = [each for each in kind.__mro__ if _is_followed(each.__module__)]
        spaces += [holder] if spaces or kind is types.SimpleNamespace else []
    for space in spaces:
        members = getattr(space, "__dict__", {})
        yield from (members[name] for name in (*names, "__call__") if name in members)


def always_returns_something(function: Any) -> bool:
    """Whether its source ends in a value that cannot be None. Such a node would have left an event."""
    return hasattr(function, "__code__") and _ends_in_a_value(function.__code__)


@functools.lru_cache(maxsize=1024)
def _ends_in_a_value(code: Any) -> bool:
    try:
        [function] = ast.parse(textwrap.dedent(inspect.getsource(code))).body
        [*_, last] = function.body  # type: ignore[attr-defined]
    except (OSError, TypeError, SyntaxError, ValueError, AttributeError):
        return False
    value = last.value.value if isinstance(last, ast.Expr) and isinstance(last.value, ast.Yield) else None
    values = [each.value for each in ast.walk(function) if isinstance(each, ast.Return)] + ([value] if value else [])
    return bool(value or isinstance(last, ast.Return)) and all(map(_is_something, values))


def _is_something(value: ast.expr | None) -> bool:
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2][:1].isupper()  # A class, such as Event.
    if isinstance(value, ast.Constant):
        return value.value is not None
    return isinstance(value, ast.Dict | ast.List | ast.Tuple | ast.JoinedStr | ast.BinOp | ast.Compare)
