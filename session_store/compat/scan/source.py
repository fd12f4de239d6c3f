"""Answers questions about the names in one Python file, from its syntax alone."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
_ADK = "google.adk."
# ADK passes its context to tools and callbacks by these names, so their files need not import it.
_INJECTED = {"tool_context", "callback_context"}
_CONTEXT_NAMES = ("ctx", "context")
_ADK_IN_TEXT = re.compile(rb"google\.adk\b|from google import[\s(\w,]{1,200}\badk\b|\b(tool|callback)_context\b")


def mentions_adk(content: bytes) -> bool:
    """Stands in for `ParsedFile.is_adk_code` when a file cannot be parsed."""
    # Without its zero bytes, ASCII text in UTF-16 is found too.
    return _ADK_IN_TEXT.search(content.replace(b"\0", b"")) is not None


def last_name(node: ast.AST | None) -> str:
    """`c` for `a.b.c`."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((given.value for given in call.keywords if given.arg == name), None)


class ParsedFile:
    """One parsed file, with each node's parent and what each name is bound to."""

    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(ast.walk(tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        # What each name stands for in each scope: an import's dotted name, or the node that defines it.
        self._bindings: dict[ast.AST, dict[str, list[str | ast.AST]]] = defaultdict(lambda: defaultdict(list))
        self._annotations: set[ast.AST] = set()
        self._has_star_import = False
        self._additions: dict[str, list[tuple[ast.Name, ast.expr]]] = defaultdict(list)
        self.uses: dict[str, list[ast.expr]] = defaultdict(list)
        self.is_adk_code = False
        for node in self.nodes:
            for name, meaning in self._bound_by(node):
                scope = self._class_of(node) if name.startswith("self.") else next(self._scopes(node))
                self._bindings[scope][name].append(meaning)
                imports_adk = isinstance(meaning, str) and f"{meaning}.".startswith(_ADK)
                self.is_adk_code |= imports_adk or (isinstance(node, ast.arg) and name in _INJECTED)
                self._has_star_import |= imports_adk and name == "*"
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.uses[node.id].append(node)
            match node:
                case ast.AugAssign(ast.Name() as target, ast.Add(), added) | ast.Call(
                    ast.Attribute(ast.Name() as target, "append" | "extend" | "insert"), [*_, added]
                ):
                    self._additions[target.id].append((target, added))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def meanings(self, node: ast.AST) -> list[str | ast.AST]:
        """What a name or `self.name` is bound to: dotted names of imports, and nodes that define it."""
        if isinstance(node, ast.Attribute) and last_name(node.value) == "self":
            return self._bindings[self._class_of(node)].get(f"self.{node.attr}", [])
        if not isinstance(node, ast.Name):
            return []
        bindings = (self._bindings[scope] for scope in self._scopes(node))
        return next((names[node.id] for names in bindings if node.id in names), [])

    def values(self, node: ast.AST) -> list[ast.AST]:
        """The expressions assigned to a name. Any other node stands for itself."""
        assigned = (meaning for meaning in self.meanings(node) if isinstance(meaning, ast.expr))
        return [value for value in assigned if value not in self._annotations] or [node]

    def additions(self, node: ast.AST) -> list[ast.expr]:
        """What `append`, `extend`, `insert` and `+=` add to the list with this name."""
        if not isinstance(node, ast.Name):
            return []
        return [added for target, added in self._additions[node.id] if self.meanings(target) == self.meanings(node)]

    def dotted(self, node: ast.AST | None, followed: set[ast.AST] | None = None) -> str:
        """The full name of something imported, through `as`, assignments and `functools.partial`. Otherwise empty."""
        followed = set() if followed is None else followed
        if node is None or node in followed:
            return ""
        followed.add(node)
        if isinstance(node, ast.Call):
            is_partial = node.args and self.dotted(node.func, followed) == "functools.partial"
            return self.dotted(node.args[0], followed) if is_partial else ""
        if isinstance(node, ast.Attribute) and last_name(node.value) != "self":
            return (base := self.dotted(node.value, followed)) and f"{base}.{node.attr}"
        meanings = self.meanings(node)
        if not meanings and self._has_star_import and isinstance(node, ast.Name):
            return _ADK + node.id
        imported = (meaning for meaning in meanings if isinstance(meaning, str))
        assigned = (self.dotted(value, followed) for value in self.values(node))
        return next(imported, "") or next(filter(None, assigned), "")

    def adk_name(self, node: ast.AST | None) -> str:
        """The last part of the name of something imported from ADK. Otherwise empty."""
        dotted = self.dotted(node)
        return dotted.rpartition(".")[2] if dotted.startswith(_ADK) else ""

    def lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """A class, and its base classes in this file."""
        classes = [cls]
        for current in classes:
            bases = [meaning for base in current.bases for meaning in self.meanings(base)]
            classes += [base for base in bases if isinstance(base, ast.ClassDef) and base not in classes]
        return classes

    def adk_bases(self, cls: ast.ClassDef) -> set[str]:
        return {self.adk_name(base) for ancestor in self.lineage(cls) for base in ancestor.bases} - {""}

    def is_adk(self, node: ast.AST, type_suffix: str, by_name: bool) -> bool:
        """Whether a value's class is an ADK class with this suffix. If the file shows no class, returns `by_name`."""
        classes: list[ast.AST] = []
        for meaning in self.meanings(node):
            if isinstance(meaning, ast.AST) and meaning in self._annotations:
                classes += [part for part in ast.walk(meaning) if last_name(part) not in ("", "Any", "object")]
            elif isinstance(meaning, ast.Call) and last_name(meaning.func)[:1].isupper():
                classes.append(meaning.func)
        return any(self.adk_name(cls).endswith(type_suffix) for cls in classes) if classes else by_name

    def is_context(self, node: ast.AST) -> bool:
        named = (last_name(v.func if isinstance(v, ast.Call) else v) for v in (node, *self.values(node)))
        return self.is_adk(node, "Context", by_name=any(name.endswith(_CONTEXT_NAMES) for name in named))

    def function_of(self, node: ast.AST) -> Function | None:
        return next((scope for scope in self._scopes(node) if isinstance(scope, Function)), None)

    def _scopes(self, node: ast.AST) -> Iterator[ast.AST]:
        return (a for a in self.ancestors(node) if isinstance(a, Function | ast.Lambda | ast.ClassDef | ast.Module))

    def _class_of(self, node: ast.AST) -> ast.AST:
        return next(scope for scope in self._scopes(node) if isinstance(scope, ast.ClassDef | ast.Module))

    def _bound_by(self, node: ast.AST) -> Iterator[tuple[str, str | ast.AST]]:
        match node:
            case ast.Import(names):
                for alias in names:
                    package = alias.name.partition(".")[0]
                    yield (alias.asname, alias.name) if alias.asname else (package, package)
                    yield alias.name, alias.name
            case ast.ImportFrom(module, names, level):
                for alias in names:
                    yield alias.asname or alias.name, f"{'.' * level}{module}.{alias.name}"
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, node
            case ast.arg(name, annotation):
                self._annotations.add(annotation or node)
                yield name, annotation or node
            case ast.AnnAssign(ast.Name(name), annotation, value):
                self._annotations.add(annotation)
                yield from ((name, part) for part in (annotation, value) if part)
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], value):
                yield f"self.{name}", value
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                yield from ((t.id, value) for t, value in zip(targets, values, strict=True) if isinstance(t, ast.Name))
            case ast.Assign(targets, value):
                yield from ((target.id, value) for target in targets if isinstance(target, ast.Name))
            case ast.withitem(value, ast.Name(name)):
                yield name, value
