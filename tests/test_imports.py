"""Imports point one way, as docs/architecture.md says."""

import ast
import re

from tests.support import ROOT

PACKAGE = ROOT / "session_store"
LAYERS = [
    {"__main__"},
    {"cli"},
    {"__init__", "operations", "demo", "registration", "own_tables", "compat", "testing"},
    {"service", "handles", "tracing"},
    {"legacy"},
    {"storage"},
    {"codec", "flatten", "hydrate", "pauses", "tables", "jsontext"},
    {"adk", "errors", "bundled", "terminal", "infinity"},
]
LAYER = {name: place for place, names in enumerate(LAYERS) for name in names}


def imports():
    """Pairs of a top-level module and the dotted name of something that it imports."""
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((importer, prefix + alias.name) for alias in node.names)


def own_imports():
    for importer, name in imports():
        if name.startswith("session_store."):
            yield importer, name.split(".")[1] if name.split(".")[1] in LAYER else "__init__", name


def test_no_module_imports_from_a_layer_above():
    assert len(list(own_imports())) > 100
    assert [(importer, name) for importer, imported, name in own_imports() if LAYER[imported] < LAYER[importer]] == []


def test_the_schema_tools_and_the_kit_do_not_depend_on_the_store():
    used = {imported for importer, imported, _ in own_imports() if importer in ("compat", "testing")}
    assert used - {"compat", "testing"} <= LAYERS[-1]


def test_the_service_meets_legacy_at_its_seam():
    used = {name for importer, imported, name in own_imports() if (importer, imported) == ("service", "legacy")}
    assert used == {"session_store.legacy.bridge.BridgedStore", "session_store.legacy.erasing.erase"}


def test_private_names_of_adk_stand_in_one_module():
    private = re.compile(r"google\.adk.*\._\w")
    assert {importer for importer, name in imports() if private.match(name)} <= {"adk"}
