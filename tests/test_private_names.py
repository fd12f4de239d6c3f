"""When a dependency changes a private name that the store borrows, the store falls back or says what is wrong."""

import functools
import importlib

import aiosqlite
import pytest
import sqlalchemy.util
from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode
from google.adk.workflow.utils import _rehydration_utils as resuming
from pydantic import BaseModel, PrivateAttr

from session_store import ColumnSessionService, adk
from session_store.adk import execution, steps
from session_store.database.postgresql import idle_connections
from session_store.database.sqlite import file
from session_store.database.tasks import greenlets
from session_store.errors import DependencyError
from session_store.events import hydrate
from session_store.intercept import trial
from session_store.runs import runs_router
from tests.runs.support import Gate, durable, payment
from tests.support import KEY, said, texts

CHECKED_ONCE = [
    adk.require_marker,
    adk.reply_validator,
    adk.client_view,
    file._can_run_on_its_thread,
    hydrate._pydantic_is_as_expected,
    hydrate._model_reader,
    hydrate._event_reader,
    execution.require_as_expected,
    trial.install_and_try,
]


@pytest.fixture(autouse=True)
def checked_afresh():
    def forget():
        for check in CHECKED_ONCE:
            check.cache_clear()

    forget()
    yield
    forget()


async def assert_works(url, **options):
    async with ColumnSessionService(url, **options) as service:
        session = await service.create_session(**KEY)
        await service.append_event(session, said("one", state={"k": 1, "user:k": 2}))
        await service.append_events(session, [said("two"), said("three")])
        loaded = await service.get_session(**KEY)
        assert (loaded.events, loaded.state) == (session.events, {"k": 1, "user:k": 2})
        assert texts(loaded) == ["one", "two", "three"]
        await service.delete_session(**KEY)


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.delattr(resuming, "_validate_resume_response"),
        lambda patch: patch.delattr(resuming, "_unwrap_response"),
        lambda patch: patch.setattr(resuming, "_validate_resume_response", lambda value, schema, node: None),
        lambda patch: patch.setattr(resuming, "_validate_resume_response", lambda value, schema: value),
        lambda patch: (
            patch.setattr(resuming, "_unwrap_response", lambda data, parse_json=True: data["result"]),
            patch.delattr(resuming, "_schema_expects_text", raising=False),
        ),
    ],
    ids=["check renamed", "unwrap renamed", "new argument", "no longer raises", "text test renamed"],
)
async def test_the_reply_guard_never_turns_off_unasked(sqlite_url, monkeypatch, change):
    change(monkeypatch)
    with pytest.raises(DependencyError, match=r"how it checks a reply.*guard_replies=False"):
        ColumnSessionService(sqlite_url)
    await assert_works(sqlite_url, guard_replies=False)


def test_a_session_without_the_marker_is_refused_at_once(sqlite_url, monkeypatch):
    monkeypatch.delitem(Session.__private_attributes__, "_storage_update_marker")
    with pytest.raises(DependencyError, match=r"_storage_update_marker.*Upgrade adk-session-store"):
        ColumnSessionService(sqlite_url)


async def test_a_resent_event_needs_no_private_method_of_the_base_service(service, session, monkeypatch):
    await service.append_event(session, Event(id="e", timestamp=1, state={"k": 1}))
    for name in ("_apply_temp_state", "_trim_temp_delta_state"):
        monkeypatch.delattr(BaseSessionService, name)
    again = await service.append_event(session, Event(id="e", timestamp=1, state={"k": 1, "temp:t": 2}))
    assert (again.actions.state_delta, session.state, len(session.events)) == ({"k": 1}, {"k": 1, "temp:t": 2}, 1)


async def test_sqlite_works_through_the_public_api_of_a_changed_aiosqlite(sqlite_url, monkeypatch, caplog):
    with monkeypatch.context() as renamed:  # Only for the check: aiosqlite itself still needs the name.
        renamed.delattr(aiosqlite.Connection, "_execute")
        assert not file._can_run_on_its_thread()
    monkeypatch.delattr(file, "_on_its_thread")
    await assert_works(sqlite_url)
    assert caplog.text.count("has changed inside") == 1


@pytest.mark.parametrize("has_changed", [False, True])
async def test_a_pool_that_has_changed_inside_is_used_through_its_checkout(
    postgresql_url, monkeypatch, caplog, has_changed
):
    checkouts, connect = [], sqlalchemy.Pool.connect
    monkeypatch.setattr(sqlalchemy.Pool, "connect", lambda pool: checkouts.append(1) or connect(pool))
    afresh = functools.cache(idle_connections._pool_is_as_expected.__wrapped__)
    monkeypatch.setattr(idle_connections, "_pool_is_as_expected", afresh)
    if has_changed:
        monkeypatch.delattr(sqlalchemy.pool.base._ConnectionRecord, "_is_hard_or_soft_invalidated")
    async with ColumnSessionService(postgresql_url) as service:
        session = await service.create_session(**KEY)
        checkouts.clear()
        await service.append_event(session, said("hello"))
        assert (len(checkouts), service.db_engine.pool.checkedout()) == (has_changed, 0)
        assert texts(await service.get_session(**KEY)) == ["hello"]
    assert caplog.text.count("pool has changed inside") == has_changed


@pytest.mark.parametrize("slots", [BaseModel.__slots__[1:], (*BaseModel.__slots__, "__pydantic_new__")])
async def test_events_are_validated_when_pydantic_builds_models_differently(sqlite_url, monkeypatch, caplog, slots):
    validated, validate = [], hydrate._validated
    monkeypatch.setattr(BaseModel, "__slots__", slots)
    monkeypatch.setattr(hydrate, "_validated", lambda document: validated.append(1) or validate(document))
    await assert_works(sqlite_url)
    assert (len(validated), caplog.text.count("builds its models in a new way")) == (6, 1)


def test_a_model_with_a_renamed_hook_is_left_to_pydantic(monkeypatch):
    monkeypatch.setattr(hydrate, "INERT_MODEL_HOOKS", frozenset())
    assert hydrate._model_reader(Event) == Event.model_validate


@pytest.mark.parametrize(("kept", "gone"), [("await_", "await_only"), ("await_only", "await_")])
def test_either_of_sqlalchemys_names_for_waiting_is_enough(monkeypatch, kept, gone):
    with monkeypatch.context() as patch:
        patch.setattr(sqlalchemy.util, kept, found := object(), raising=False)
        patch.delattr(sqlalchemy.util, gone, raising=False)
        chosen = importlib.reload(greenlets).await_
    importlib.reload(greenlets)
    assert chosen is found


def test_a_marker_that_copies_lose_is_refused(sqlite_url, monkeypatch):
    monkeypatch.setattr(Session, "model_copy", lambda session: Session(**dict(session)))
    with pytest.raises(DependencyError, match="a copy of a handle loses it"):
        ColumnSessionService(sqlite_url)


def test_an_event_with_a_private_attribute_is_built_by_pydantic(monkeypatch):
    class WithPrivate(Event):
        _seen: list = PrivateAttr(default_factory=list)

    # Pydantic keeps the name of the hook that it wraps, so the name alone does not show the change.
    monkeypatch.setattr(WithPrivate.model_post_init, "__qualname__", "Event.model_post_init")
    monkeypatch.setattr(hydrate, "Event", WithPrivate)
    assert hydrate.build_event({"id": "e", "timestamp": 1.0, "author": "a"})._seen == []


@pytest.mark.skipif("__init__" in vars(Event), reason="Pydantic builds each event of this release, with all its hooks")
def test_a_known_hook_that_begins_to_change_events_is_not_skipped(monkeypatch, caplog):
    class Stamping(Event):
        def model_post_init(self, context):
            self.branch = "stamped"

        model_post_init.__qualname__ = "Event.model_post_init"

    monkeypatch.setattr(hydrate, "Event", Stamping)
    assert hydrate.build_event({"id": "e", "timestamp": 1.0, "author": "a"}).branch == "stamped"
    assert "builds its events in a new way" in caplog.text


@pytest.mark.skipif(adk.RELEASE < (2, 12), reason="earlier releases keep no secrets from clients")
@pytest.mark.parametrize(
    "name", ["events._internal_metadata.public_event", "auth.auth_credential._redact_credential_secrets"]
)
def test_no_event_is_served_if_adk_keeps_things_from_clients_in_another_way(sqlite_url, monkeypatch, name):
    monkeypatch.setattr(f"google.adk.{name}", lambda value: value)
    with pytest.raises(DependencyError, match="what its server keeps from clients"):
        runs_router(durable(ColumnSessionService(sqlite_url), payment(Gate())))


async def calls_its_function_directly(tool, *, args, tool_context):
    return tool.func()


async def never_waits(barrier, key):
    pass


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(FunctionTool, "run_async", calls_its_function_directly),
        lambda patch: patch.setattr(execution, "AGENT_BODY", "_no_longer_called"),
        lambda patch: patch.setattr(execution, "with_function", lambda node, function: node),
        lambda patch: patch.setattr(execution, "_TOOLS_THAT_RUN_A_NODE", ("NodeTool",)),
        lambda patch: patch.setattr(execution.class_that_orders_resumed_nodes(), "wait", never_waits),
    ],
    ids=["tool", "agent", "node", "sub-agent", "order of resumed nodes"],
)
def test_a_change_in_how_adk_runs_things_is_noticed(monkeypatch, change):
    execution.require_as_expected()
    execution.require_as_expected.cache_clear()
    change(monkeypatch)
    with pytest.raises(DependencyError, match="how it calls tools and nodes"):
        execution.require_as_expected()


@pytest.mark.parametrize(
    "place",
    [steps.MODEL_CALL, steps.tool_call_function(), (Runner, steps.NEW_INVOCATION), (BaseNode, "run")],
    ids=lambda place: place[1],
)
def test_no_run_is_durable_if_adk_goes_round_a_wrapper(sqlite_url, monkeypatch, place):
    trial.install_and_try()
    trial.install_and_try.cache_clear()
    wrapper = getattr(*place)
    while hasattr(wrapper, "_session_store_active"):
        wrapper = wrapper.__wrapped__
    monkeypatch.setattr(*place, wrapper)
    with pytest.raises(DependencyError, match="how it carries out a step"):
        durable(ColumnSessionService(sqlite_url), payment(Gate()))
