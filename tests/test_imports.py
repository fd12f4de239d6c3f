"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "session_store"
HELPERS = {"adk", "errors", "bundled", "terminal", "infinity", "pacing", "progress"}
CORE = {"events", "database", "storage"}
SERVICE = {"service", "handles", "tracing", "metrics", "gauges", "attempts"}
# What each part may import, besides itself and the helpers.
MAY_IMPORT = {
    **{helper: set() for helper in HELPERS},
    "events": set(),
    "database": set(),
    "storage": {"events", "database"},
    "legacy": CORE,
    "handles": {"events", "storage"},
    "metrics": {"database"},
    "gauges": {"database", "storage", "metrics"},
    "tracing": {"events", "metrics"},
    "attempts": {"storage"},
    "runs": CORE | SERVICE | {"operations"},
    "service": CORE | SERVICE | {"legacy"},
    "operations": CORE | SERVICE,
    "registration": {"database", "service", "runs"},
    "own_tables": {"events", "storage"},
    "own_alembic": {"storage"},
    "demo": CORE | SERVICE | {"runs"},
    "replay": CORE | SERVICE | {"__init__", "operations", "legacy", "runs", "testing"},
    "compat": set(),
    "testing": set(),
    "__init__": {"service", "registration", "runs", "storage"},
    "cli": CORE | {"__init__", "operations", "legacy", "demo", "compat", "testing", "replay"},
    "__main__": {"cli"},
}
# Inside these packages, a folder imports only from those before it.
FOLDERS_IN_ORDER = {
    "legacy": ["dialects", "adk_tables", "sync", "preflight", "steps", "reading", "bridge"],
    "compat": ["schema", "validate", "check_schema", "scan", "generate"],
    "testing": ["support", "processes", "checks", "restarts", "running"],
}
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def module_of(name):
    parts = tuple(name.split(".")[1:])
    candidates = (each for n in range(len(parts), -1, -1) for each in (parts[:n], (*parts[:n], "__init__")))
    return next(each for each in candidates if each in MODULES)


# Pairs of an importing and an imported module, each as the parts of its path.
IMPORTS = {
    (module, module_of(name))
    for module, path in MODULES.items()
    for name in imported_names(path)
    if name.startswith("session_store.")
}


def test_every_part_imports_only_what_the_layout_allows():
    assert len(IMPORTS) > 300
    assert {module[0] for module in MODULES} == MAY_IMPORT.keys()
    assert [(a, b) for a, b in IMPORTS if b[0] not in {a[0], *HELPERS, *MAY_IMPORT[a[0]]}] == []


@pytest.mark.parametrize(("package", "order"), FOLDERS_IN_ORDER.items())
def test_the_folders_of_a_package_import_one_way(package, order):
    order = [*order, "__init__"]
    assert {module[1] for module in MODULES if module[0] == package} == set(order)
    inside = [(a, b) for a, b in IMPORTS if a[0] == b[0] == package]
    assert [(a, b) for a, b in inside if order.index(b[1]) > order.index(a[1])] == []


def test_no_modules_import_each_other():
    graph = {module: {b for a, b in IMPORTS if a == module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_service_meets_legacy_at_one_seam():
    used = [name for name in imported_names(PACKAGE / "service.py") if name.startswith("session_store.legacy")]
    assert used == ["session_store.legacy.bridge.BridgedStore"]


def modules_with(pattern):
    return {"/".join(module) for module, path in MODULES.items() if re.search(pattern, path.read_text("utf-8"))}


def test_rows_have_one_door():
    assert modules_with(r"(?<!class )\b(EventRow|StateEntry)\(") == {"events/codec"}
    assert modules_with(r"insert\(\s*tables\.events\b") == {"storage/writing"}


def test_in_legacy_only_the_dialects_know_one_database_from_another():
    found = modules_with(r"""(?<!dialect_name=)["'](sqlite|postgresql|mysql|mariadb)["']""")
    outside = {name for name in found if name.startswith("legacy/") and not name.startswith("legacy/dialects/")}
    assert (outside, len(found) > 3) == (set(), True)


def test_private_names_of_adk_stand_in_one_module():
    assert modules_with(r"google\.adk[\w.]*\._[a-z]|from google\.adk\S* import _") == {"adk"}
