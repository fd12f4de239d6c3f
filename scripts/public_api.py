"""The public API as griffe reads it from the source text, which is the same under any Python and any ADK."""

from pathlib import Path

import griffe

PACKAGE = griffe.load(
    "session_store",
    search_paths=[Path(__file__).parent.parent],
    docstring_parser="google",
    docstring_options={"returns_multiple_items": False, "warnings": False},
)
MODULES = [PACKAGE] + [
    PACKAGE[name]
    for name in ("errors", "runs", "operations", "legacy", "own_tables", "own_alembic", "replay", "compat", "testing")
]


def exports(module):
    """What the module's `__all__` names, or without one every public class in it."""
    names = module.exports or [name for name, cls in module.members.items() if not cls.is_alias and cls.is_class]
    return [definition_of(module[name]) for name in names if not name.startswith("_")]


def definition_of(member):
    return member.final_target if member.is_alias else member


def members(cls):
    """A class's constructor, public methods and fields as written in its body, with those of its private bases."""
    owners = [base for base in cls.resolved_bases if base.name.startswith("_")] + [cls]
    found = {name: member for owner in owners for name, member in owner.members.items()}
    # griffe also lists the constructor that a dataclass is given, and the attributes that a constructor sets.
    constructor = found.get("__init__")
    in_constructor = range(constructor.lineno + 1, constructor.endlineno + 1) if constructor else ()
    written = [member for member in found.values() if member.lineno and member.lineno not in in_constructor]
    # Only pytest calls the hooks and tests of the kit's suites.
    return [each for each in written if each is constructor or not each.name.startswith(("_", "pytest_", "test_"))]


def is_method(member):
    return member.is_function or "property" in member.labels


def arguments_of(function):
    return [each for each in function.parameters if each.name not in ("self", "cls")]


def sections_of(documented):
    """The parts of an object's Google-style docstring, as pairs of a kind (such as "text" or "raises") and a value."""
    return [(each.kind.value, each.value) for each in documented.docstring.parsed] if documented.docstring else []
