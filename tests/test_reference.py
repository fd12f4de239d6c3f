"""docs/reference.md is current, and the code has all that it needs: docstrings, and an export for each type."""

import ast
import importlib
import re

import pytest

from scripts import public_api, write_reference
from scripts.public_api import Function
from tests.support import ROOT

EXPORTED = [definition for module in public_api.MODULES for definition in public_api.exports(module)]
CLASSES = [each for each in EXPORTED if isinstance(each.node, ast.ClassDef)]
MEMBERS = [(cls, member) for cls in CLASSES for member in public_api.members(cls)]


def functions():
    """Each public function with its docstring. A class's docstring counts for its constructor."""
    yield from ((each.name, each.node, each.docstring) for each in EXPORTED if isinstance(each.node, Function))
    for cls, member in MEMBERS:
        if isinstance(member.node, Function):
            docstrings = [cls.docstring] * (member.name == "__init__") + [member.docstring]
            yield f"{cls.name}.{member.name}", member.node, "\n\n".join(docstrings)


def gaps_in(function, docstring):
    prose, sections = public_api.split_docstring(docstring)
    arguments = {each.arg for each in public_api.arguments_of(function)}
    documented = {name.lstrip("*") for name, text in public_api.entries_of(sections.get("Args", "")) if text}
    gaps = [f"{name} is not an argument" for name in sorted(documented - arguments)]
    if function.name == "__init__":
        documented |= {name for name, text in public_api.entries_of(sections.get("Attributes", "")) if text}
    gaps += [f"Args: lacks {name}" for name in sorted(arguments - documented)]
    has_result = ast.unparse(function.returns) != "None" and not public_api.is_property(function)
    if has_result and not (sections.get("Returns") or sections.get("Yields") or "").strip():
        gaps.append("no Returns:")
    return gaps if prose else ["no summary", *gaps]


def annotations_of(node):
    if isinstance(node, Function):
        return [node.returns, *(each.annotation for each in public_api.arguments_of(node))]
    if isinstance(node, ast.AnnAssign):
        return [node.annotation]
    return [node.value] if isinstance(node, ast.Assign) else []  # An alias of a type.


def our_types_in(annotation, module):
    match annotation:
        case ast.Subscript(value=ast.Name(id="Literal")) | ast.Call() | None:
            return
        case ast.Constant(value=str(quoted)) if quoted.isidentifier():
            yield from our_types_in(ast.Name(quoted), module)
        case ast.Name(id=name):
            found = public_api.find(module, name)
            if found and "TypeVar(" not in ast.unparse(found.node).partition("\n")[0]:
                yield found
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            imported = getattr(getattr(importlib.import_module(module), owner, None), "__name__", "")
            if imported.startswith(public_api.PACKAGE):
                yield from our_types_in(ast.Name(name), imported)
        case _:
            for child in ast.iter_child_nodes(annotation):
                yield from our_types_in(child, module)


def test_the_page_is_current():
    assert write_reference.TARGET.read_text("utf-8") == write_reference.page(), "python -m scripts.write_reference"


def test_every_function_documents_its_arguments_and_result():
    assert {name: gaps for name, node, docstring in functions() if (gaps := gaps_in(node, docstring))} == {}


def test_every_class_has_a_docstring():
    assert [cls.name for cls in CLASSES if not cls.docstring] == []


def test_every_type_in_a_signature_is_exported():
    hidden = {
        f"{used.module}.{used.name}"
        for definition in EXPORTED + [member for _, member in MEMBERS]
        for annotation in annotations_of(definition.node)
        for used in our_types_in(annotation, definition.module)
        if used not in EXPORTED
    }
    assert sorted(hidden) == []


def test_every_error_of_ours_that_a_docstring_names_is_exported():
    sources = [path.read_text("utf-8") for path in (ROOT / public_api.PACKAGE).rglob("*.py")]
    ours = set(re.findall(r"^class (\w+)", "\n".join(sources), re.M))
    sections = [public_api.split_docstring(docstring)[1].get("Raises", "") for _, _, docstring in functions()]
    named = {word for text in sections for names, _ in public_api.entries_of(text) for word in re.split(r"\W+", names)}
    assert named & ours, "no docstring has a Raises: section"
    assert sorted((named & ours) - {each.name for each in EXPORTED}) == []


@pytest.mark.parametrize(
    ("docstring", "gaps"),
    [
        ("Adds.\n\nArgs:\n  a: One,\n    b: continued.\n  **more: Others.\n\nReturns:\n  The sum.", []),
        ("Adds.\n\nArgs:\n  a: One.\n  b: Gone.", ["b is not an argument", "Args: lacks more", "no Returns:"]),
        ("", ["no summary", "Args: lacks a", "Args: lacks more", "no Returns:"]),
    ],
)
def test_gaps_in_a_docstring_are_found(docstring, gaps):
    [function] = ast.parse("def add(a, **more) -> int: ...").body
    assert gaps_in(function, docstring) == gaps
