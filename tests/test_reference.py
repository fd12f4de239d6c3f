"""docs/reference.md is current, and the code has all that it needs: docstrings, and an export for each type."""

import re

import griffe
import pytest

from scripts import public_api, write_reference
from tests.support import ROOT

EXPORTED = [definition for module in public_api.MODULES for definition in public_api.exports(module)]
CLASSES = [each for each in EXPORTED if each.is_class]
PUBLIC = EXPORTED + [member for cls in CLASSES for member in public_api.members(cls)]
FUNCTIONS = list(filter(public_api.is_method, PUBLIC))


def entries(function, kind):
    """What its docstring has in sections of that kind. A class's docstring counts for its constructor."""
    owners = [function.parent, function] if function.name == "__init__" else [function]
    values = [value for owner in owners for found, value in public_api.sections_of(owner) if found == kind]
    return values if kind == "text" else [entry for value in values for entry in value if entry.description]


def gaps_in(function):
    arguments = {each.name for each in public_api.arguments_of(function)} if function.is_function else set()
    documented = {each.name.lstrip("*") for each in entries(function, "parameters")}
    gaps = [f"{name} is not an argument" for name in sorted(documented - arguments)]
    if function.name == "__init__":
        documented |= {each.name for each in entries(function, "attributes")}
    gaps += [f"Args: lacks {name}" for name in sorted(arguments - documented)]
    has_result = function.is_function and str(function.returns) != "None"
    if has_result and not entries(function, "returns") + entries(function, "yields"):
        gaps.append("no Returns:")
    return gaps if any(entries(function, "text")) else ["no summary", *gaps]


def our_types_in(definition):
    if definition.is_function:
        annotations = [definition.returns, *(each.annotation for each in definition.parameters)]
    else:  # Without an annotation, an attribute may be an alias of a type.
        annotations = [definition.annotation or definition.value] if definition.is_attribute else []
    types = [each for each in annotations if isinstance(each, griffe.Expr) and not isinstance(each, griffe.ExprCall)]
    for name in (part for each in types for part in each.iterate(flat=True) if isinstance(part, griffe.ExprName)):
        if name.canonical_path.startswith(f"{public_api.PACKAGE.name}."):
            found = public_api.definition_of(public_api.PACKAGE.modules_collection[name.canonical_path])
            if found.is_class or (found.is_attribute and not str(found.value).startswith("TypeVar(")):
                yield found


def test_the_page_is_current():
    assert write_reference.TARGET.read_text("utf-8") == write_reference.page(), "python -m scripts.write_reference"


def test_every_function_documents_its_arguments_and_result():
    assert {function.path: gaps for function in FUNCTIONS if (gaps := gaps_in(function))} == {}


def test_every_class_has_a_docstring():
    assert [cls.name for cls in CLASSES if not cls.has_docstring] == []


def test_every_type_in_a_signature_is_exported():
    used = {each.path for definition in PUBLIC for each in our_types_in(definition)}
    assert used, "no signature has a type of ours"
    assert sorted(used - {each.path for each in EXPORTED}) == []


def test_every_error_of_ours_that_a_docstring_names_is_exported():
    sources = [path.read_text("utf-8") for path in (ROOT / public_api.PACKAGE.name).rglob("*.py")]
    ours = set(re.findall(r"^class (\w+)", "\n".join(sources), re.M))
    raised = [str(each.annotation) for function in FUNCTIONS for each in entries(function, "raises")]
    named = set(re.findall(r"\w+", " ".join(raised)))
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
    code = f"def add(a, **more) -> int: {docstring!r}"
    with griffe.temporary_visited_module(code, docstring_parser="google") as module:
        assert gaps_in(module["add"]) == gaps
