"""Keys that are configured are used, or the start fails."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from google.adk.cli import service_registry
from google.adk.cli.api_server import ApiServer
from google.adk.cli.fast_api import get_fast_api_app
from google.adk.events import Event
from starlette.testclient import TestClient

import session_store
from session_store import ColumnSessionService, adk
from session_store.errors import EncryptionError, InvalidInputError
from session_store.events.encryption import KEYS_VARIABLE
from session_store.serving import registration
from tests.protection.support import NEW, OLD, with_keys
from tests.servers import sql
from tests.support import KEY


@pytest.fixture
def agents(tmp_path, monkeypatch):
    for name in ("shop", "desk"):
        (folder := tmp_path / "agents" / name).mkdir(parents=True)
        (folder / "agent.py").write_text("from google.adk import Workflow\nroot_agent = Workflow(name='w')\n")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(ApiServer, "get_fast_api_app", ApiServer.get_fast_api_app)
    monkeypatch.setattr(service_registry.get_service_registry(), "_session_factories", {})
    monkeypatch.setattr(registration, "_registration", None)
    adk.server._server.cache_clear()
    yield tmp_path / "agents"
    adk.server._server.cache_clear()


def serve(agents, uri):
    return get_fast_api_app(agents_dir=str(agents), session_service_uri=uri, web=False, use_local_storage=False)


@pytest.mark.parametrize("file", ["shop/.env", ".env", "../.env"])
def test_a_key_in_a_dotenv_file_encrypts_from_the_first_request_on(agents, sqlite_url, file):
    (agents / file).write_bytes(f'\ufeff{KEYS_VARIABLE}="{NEW}"\r\n'.encode())
    session_store.register()
    with TestClient(serve(agents, f"store+{sqlite_url}")) as client:
        assert client.post("/apps/shop/users/u/sessions", json={"state": {"card": "4111"}}).status_code == 200
    [(stored,)] = asyncio.run(sql(sqlite_url, "SELECT value FROM store_session_states"))
    assert stored.startswith('["encrypted"')


def test_files_that_disagree_stop_the_start(agents, sqlite_url):
    (agents / "shop/.env").write_text(f"{KEYS_VARIABLE}={NEW}")
    (agents / "desk/.env").write_text(f"{KEYS_VARIABLE}={OLD}")
    session_store.register()
    with pytest.raises(InvalidInputError, match=r"desk/\.env and .*shop/\.env set SESSION_STORE_KEYS differently"):
        serve(agents, f"store+{sqlite_url}")


@pytest.mark.parametrize(
    "options", [{"durable": True}, {"encryption_keys": [NEW]}, {}], ids=["durable", "keys", ".env"]
)
@pytest.mark.parametrize("uri", ["sqlite+aiosqlite:///:memory:", None])
def test_adks_own_service_is_refused_where_it_would_go_without_them(agents, options, uri):
    if not options:
        (agents / ".env").write_text(f"{KEYS_VARIABLE}={NEW}")
    session_store.register(**options)
    with pytest.raises(InvalidInputError, match=r"does not start with store\+"):
        serve(agents, uri)


def test_without_either_adks_own_service_may_be_used(agents):
    session_store.register()
    assert (
        TestClient(serve(agents, "sqlite+aiosqlite:///:memory:")).post("/apps/shop/users/u/sessions").status_code == 200
    )


def test_adk_run_refuses_its_own_service_too(agents):
    (agents / "shop/services.py").write_text(f"import session_store\nsession_store.register(encryption_keys=[{NEW!r}])")
    command = [Path(sys.executable).with_name("adk"), "run", agents / "shop"]
    done = subprocess.run(command, input="exit\n", capture_output=True, text=True)
    assert (done.returncode, "does not start with store+" in done.stderr) == (1, True)


async def test_a_key_that_is_set_after_the_service_was_made_stops_its_writes(sqlite_url, monkeypatch):
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.create_session(**KEY)
        monkeypatch.setenv(KEYS_VARIABLE, NEW)
        for write in service.append_event(session, Event(output=1)), service.create_session(app_name="a", user_id="u"):
            with pytest.raises(EncryptionError, match="set after this service was made"):
                await write


async def test_the_first_key_races_with_a_replica_that_has_none(url):
    async def after(seconds, write):
        await asyncio.sleep(seconds)
        return await write

    for head_start in range(-6, 7):
        async with with_keys(url) as without, with_keys(url, NEW) as keyed:
            await keyed.prepare_tables()
            await sql(url, *(f"DELETE FROM store_{name}" for name in ("keys", "events", "sessions")))
            session = await without.create_session(**KEY)
            clear, first = (
                without.append_event(session, Event(output=1)),
                keyed.create_session(app_name="a", user_id="u"),
            )
            delays = (max(head_start, 0) / 2000, max(-head_start, 0) / 2000)
            outcome, _ = await asyncio.gather(*map(after, delays, (clear, first)), return_exceptions=True)
            assert isinstance(outcome, Event | EncryptionError)
            assert len((await keyed.get_session(**KEY)).events) == isinstance(outcome, Event)
