"""Reads the public API from the source text, so that it reads the same under any Python and any ADK."""

import ast
import functools
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

PACKAGE = "session_store"
MODULES = [PACKAGE] + [
    f"{PACKAGE}.{name}"
    for name in ("errors", "runs", "operations", "legacy", "own_tables", "own_alembic", "replay", "compat", "testing")
]
Function = ast.FunctionDef | ast.AsyncFunctionDef
_HEADING = re.compile(r"^(Args|Returns|Yields|Raises|Attributes):\n((?:[ ].*\n|\n)*)", re.M)


@dataclass(frozen=True)
class Definition:
    """A function, class or assignment, and the module in which it stands."""

    name: str
    module: str
    node: ast.stmt

    @property
    def docstring(self):
        if isinstance(self.node, Function | ast.ClassDef):
            return ast.get_docstring(self.node) or ""
        return docstring_after(self.node, tree_of(self.module).body)


@functools.cache
def tree_of(module):
    return ast.parse(Path(importlib.util.find_spec(module).origin).read_text("utf-8"))


def name_of(statement):
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def docstring_after(assignment, body):
    match body[body.index(assignment) + 1 :]:
        case [ast.Expr(value=ast.Constant(value=str(text))), *_]:
            return " ".join(text.split())
    return ""


def find(module, name):
    """What `name` means in the module, following imports. None for what is not defined in our package."""
    for statement in reversed(tree_of(module).body):
        if name_of(statement) == name:
            return Definition(name, module, statement)
    for node in ast.walk(tree_of(module)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == PACKAGE:
            for alias in node.names:
                if (alias.asname or alias.name) == name and node.module != module:
                    return find(node.module, alias.name)
    return None


def exports(module):
    """The module's `__all__`, or without one every class in it."""
    if listed := find(module, "__all__"):
        names = ast.literal_eval(listed.node.value)
    else:
        names = [node.name for node in tree_of(module).body if isinstance(node, ast.ClassDef)]
    found = {name: find(module, name) for name in names if not name.startswith("_")}
    if missing := [name for name, definition in found.items() if definition is None]:
        raise LookupError(f"{module} exports {missing}, but no module of {PACKAGE} defines them.")
    return list(found.values())


def members(cls):
    """A class's constructor, public methods and fields, with those of its private bases."""
    found = {}
    for base in cls.node.bases:
        if isinstance(base, ast.Name) and base.id.startswith("_"):
            found |= {member.name: member for member in members(find(cls.module, base.id))}
    for statement in cls.node.body:
        name = name_of(statement)
        # Only pytest calls the hooks and tests of the kit's suites.
        if name and (name == "__init__" or not name.startswith(("_", "pytest_", "test_"))):
            found[name] = Definition(name, cls.module, statement)
    return list(found.values())


def arguments_of(function):
    given = function.args
    every = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [each for each in every if each and each.arg not in ("self", "cls")]


def is_property(function):
    return any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list)


def split_docstring(docstring):
    """A Google-style docstring's prose, and the indented text of each section by its heading."""
    text = docstring + "\n"
    return _HEADING.sub("", text).strip(), dict(_HEADING.findall(text))


def entries_of(section):
    """The `name: text` entries of a section, as pairs. A line that is indented further continues an entry."""
    indent = len(section) - len(section.lstrip(" "))
    entries = re.split(rf"^ {{{indent}}}(?=\S)", section, flags=re.M)[1:]
    return [(name, " ".join(text.split())) for name, _, text in (entry.partition(":") for entry in entries)]
