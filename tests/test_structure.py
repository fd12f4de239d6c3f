"""The claims of docs/architecture.md. The order of imports is in pyproject.toml, where `lint-imports` checks it."""

import ast
import collections
import re
import sys

import pytest

from session_store.storage import tables
from session_store.storage.runs.states import TRANSITIONS
from session_store.storage.schema import sharding
from tests.support import ROOT, said

PACKAGE = ROOT / "session_store"
SOURCES = {path.relative_to(PACKAGE).with_suffix("").as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
TREES = {name: ast.parse(text) for name, text in SOURCES.items()}
# Private names of the standard library, and those of other libraries that docs/architecture.md lists.
NOT_ADKS = {"_replace", "_asdict", "_make", "_fields", "_exit", "_lru_cache_wrapper", "_max_overflow"}
NOT_ADKS |= {"_execute", "_conn", "_transport", "_connect", "_request_authentication"}
NOT_ADKS |= {"_pool", "_do_return_conn", "_is_hard_or_soft_invalidated"}


def modules_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text, re.IGNORECASE)}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name))


def foreign_private_names(tree, ours):
    """Those that the code reads or imports, or gives as text to `getattr` and its like, and that we do not define."""
    found = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                found.add(name)
            case ast.ImportFrom(module=module, names=names) if not module.startswith("session_store"):
                found |= {*module.split("."), *(alias.name for alias in names)}
            case ast.Call(func=ast.Name(id=function), args=arguments) if re.search("attr$|wrap|hook", function):
                found |= {each.value for each in arguments if isinstance(getattr(each, "value", None), str)}
            case ast.Constant(value=str(text)) if text.startswith("google.adk."):
                found |= set(text.split("."))
    return set(filter(is_private, found)) - ours - NOT_ADKS


def names_that_we_define():
    found = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                found.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                found.add(name)
    return found


def test_private_names_of_adk_stand_only_in_its_package():
    ours = names_that_we_define()
    used = {name: found for name, tree in TREES.items() if (found := foreign_private_names(tree, ours))}
    assert {name: found for name, found in used.items() if not name.startswith("adk/")} == {}
    assert "_invocation_context" in used["adk/execution"]


@pytest.mark.parametrize(
    "code", ["node._func", "hasattr(node, '_func')", "from google.adk.x._func import y", "load('google.adk._func')"]
)
def test_each_way_of_using_a_private_name_is_seen(code):
    assert foreign_private_names(ast.parse(code), names_that_we_define()) == {"_func"}


def test_only_the_codec_makes_rows_and_only_two_modules_insert_events():
    assert modules_with(r"(?<!class )\b(EventRow|StateEntry)\(") == {"events/codec"}
    inserting = r"(insert|upsert)\(\s*tables\.events\b|tables\.events\.insert|INSERT INTO \S*store_events"
    assert modules_with(inserting) == {"storage/sessions/writing", "storage/shortcuts/quick_append"}


def test_in_legacy_only_the_dialects_know_one_database_from_another():
    found = modules_with(r"""(?<!dialect_name=)["'](sqlite|postgresql|mysql|mariadb)["']""")
    outside = {name for name in found if name.startswith("legacy/") and not name.startswith("legacy/dialects/")}
    assert (outside, len(found) > 3) == (set(), True)


def test_no_two_classes_share_a_name():
    classes = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    shared = {name for name, count in collections.Counter(classes).items() if count > 1 and not is_private(name)}
    assert shared == {"Finding"}, "`legacy.Finding` and `replay.Finding` are both public"


def test_a_folder_has_about_a_dozen_modules():
    sizes = collections.Counter(name.rpartition("/")[0] for name in SOURCES if not name.endswith("__init__"))
    assert {folder: size for folder, size in sizes.items() if size > 14} == {}


def test_every_table_with_a_sessions_rows_is_deleted_with_it():
    ours = [table for table in tables.metadata.tables.values() if not table.name.startswith("store_legacy")]
    # The list of files to delete is written when its session is deleted. Erasure removes it.
    assert {table for table in ours if "session_id" in table.c} == {*tables.OF_A_SESSION, tables.files_to_delete}
    assert set(sharding.SHARDED_BY) == {table.name for table in ours if "session_id" in table.c} | {"store_sessions"}


def test_the_picture_of_a_runs_states_is_the_table_in_the_code():
    drawn = re.findall(r"^ +(\w+) --> (\S+): (\w+)", (ROOT / "docs/runs.md").read_text(), re.M)
    coded = [
        (before.value, after.value if after else "[*]", change.name.lower())
        for change, (befores, after, *_) in TRANSITIONS.items()
        for before in befores
    ]
    assert sorted(drawn) == sorted(coded)


async def test_an_append_does_not_pass_through_legacy(service, session):
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        await service.append_event(session, said("hello"))
    finally:
        sys.setprofile(None)
    parts = {name.removeprefix(f"{PACKAGE}/").split("/")[0] for name in files if name.startswith(str(PACKAGE))}
    assert ("storage" in parts, parts & {"legacy", "runs", "operations"}) == (True, set())
