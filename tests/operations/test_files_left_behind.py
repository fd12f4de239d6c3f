"""No deletion succeeds and leaves files where nothing finds them again."""

import shutil

import pytest
from google.adk.artifacts import InMemoryArtifactService
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.events import Event, EventActions

from session_store import ColumnSessionService, legacy
from session_store.errors import EncryptionError, InvalidInputError, UpgradeError
from session_store.operations import erase_user, prune
from session_store.storage.sessions import reading
from tests.legacy.support import WITH_JSON, restore
from tests.operations.test_erasing_files import DAY, contents, save, stored
from tests.operations.test_transfer import exported
from tests.protection.support import OLD, with_keys
from tests.servers import sql
from tests.support import KEY, cli

LAYOUTS = ["users", "apps/shop/users"]


def saves(name, timestamp=2):
    return Event(timestamp=timestamp, actions=EventActions(artifact_delta={name: 0}))


@pytest.mark.parametrize("keys", [[], [OLD]], ids=["clear", "encrypted"])
async def test_sessions_that_saved_files_are_deleted_only_with_a_word_on_those(url, keys, monkeypatch):
    monkeypatch.setattr(reading, "EVENTS_AT_ONCE", 2)
    lookalikes = [Event(timestamp=1, state={"artifact_delta": {"a": n}}) for n in range(3)]
    async with with_keys(url, *keys) as service:
        for number in range(22):
            await stored(service, session_id=str(number), app_name="bank")
        await service.append_events(await service.create_session(**KEY), [*lookalikes, saves("id.txt")])
        before = await exported(service)
        for refused in (
            erase_user(service, user_id="alice"),
            prune(service, older_than=DAY),
            prune(service, older_than=DAY, dry_run=True),
        ):
            with pytest.raises(InvalidInputError, match=r"'s1'.* has saved files.*--artifact-service-uri.*--keep-f"):
                await refused
        with pytest.raises(InvalidInputError, match="not both"):
            await prune(service, older_than=DAY, keep_files=True, artifact_service=InMemoryArtifactService())
        assert await exported(service) == before
        assert (await prune(service, older_than=DAY, keep_files=True))["sessions"] == 23
        await service.append_events(await service.create_session(**KEY), lookalikes)
        assert (await erase_user(service, user_id="alice"))["sessions"] == 1


async def test_a_prune_is_not_held_up_by_files_that_it_would_leave_anyway(sqlite_url, service):
    await stored(service, saves("user:photo"))
    await stored(service, saves("recent.txt", timestamp=4e9), user_id="bob")
    assert (await cli("erase-user", sqlite_url, "--user", "alice", "--yes")).exit_code == 2
    assert (await prune(service, older_than=DAY))["sessions"] == 1


async def test_events_that_cannot_be_read_are_not_taken_to_have_no_files(sqlite_url):
    async with with_keys(sqlite_url, OLD) as service:
        await stored(service, saves("id.txt"))
    async with with_keys(sqlite_url) as service:
        for refused in (erase_user(service, user_id="alice"), prune(service, older_than=DAY)):
            with pytest.raises(EncryptionError, match=r"whether they saved files.*--keep-files"):
                await refused
        assert (await erase_user(service, user_id="alice", keep_files=True))["sessions"] == 1


async def test_nor_are_those_that_only_adks_tables_have(sqlite_url):
    await restore(WITH_JSON["sqlite"], sqlite_url)
    await legacy.upgrade(sqlite_url)
    await legacy.rollback(sqlite_url, adk_version="1.22.0")
    async with ColumnSessionService(sqlite_url) as service:
        with pytest.raises(UpgradeError, match=r"whether they saved files.*--keep-files"):
            await erase_user(service, user_id="alice")
        await erase_user(service, user_id="alice", keep_files=True)
    assert await sql(sqlite_url, "SELECT 1 FROM sessions WHERE user_id = 'alice'") == []


@pytest.fixture
async def service(sqlite_url):
    async with ColumnSessionService(sqlite_url) as opened:
        yield opened


@pytest.fixture
def files(tmp_path):
    return FileArtifactService(tmp_path / "files")


def on_disk(files, layout, user, session=None, version="0"):
    """As any release of ADK lays a file out, whichever is installed."""
    folder = files.root_dir / layout / user / (f"sessions/{session}" if session else "") / "artifacts/scan/versions"
    (folder / version).mkdir(parents=True)
    (folder / version / "scan").write_text(f"{user}/{session}")


@pytest.mark.parametrize("app_name", [None, "shop"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_an_erasure_takes_the_files_of_either_layout_and_their_folders(service, files, layout, app_name):
    await stored(service)
    for user, session in ("alice", "s1"), ("alice", "deleted"), ("alice", None), ("bob", "s1"), ("bob", None):
        on_disk(files, layout, user, session)
    on_disk(files, layout, "alice", "cut off", version=".0.pending")
    erased = await erase_user(service, user_id="alice", app_name=app_name, artifact_service=files)
    assert (erased["files"], contents(files)) == (3, ["bob/None", "bob/s1"])
    assert not (files.root_dir / layout / "alice").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_that_needs_no_row_in_the_store(service, files, layout):
    for session in ("s1", None):
        on_disk(files, layout, "alice", session)
    assert ((await erase_user(service, user_id="alice", artifact_service=files))["files"], contents(files)) == (2, [])


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_a_prune_takes_the_files_of_either_layout(service, files, layout):
    await stored(service)
    for session in ("s1", "s2", None):
        on_disk(files, layout, "alice", session)
    for dry_run in (True, False):
        assert (await prune(service, older_than=DAY, artifact_service=files, dry_run=dry_run))["files"] == 1
    assert contents(files) == ["alice/None", "alice/s2"]


async def test_files_without_an_apps_name_stay_while_another_app_may_own_them(service, files):
    await stored(service)
    await stored(service, Event(), app_name="bank")
    for session in ("s1", None):
        on_disk(files, "users", "alice", session)
    with pytest.raises(InvalidInputError, match=r"users.alice.artifacts .* the app 'bank'. Leave out --app"):
        await erase_user(service, user_id="alice", app_name="shop", artifact_service=files)
    shutil.rmtree(files.root_dir / "users/alice/artifacts")
    assert (await prune(service, older_than=DAY, artifact_service=files))["sessions"] == 1
    await erase_user(service, user_id="alice", app_name="shop", artifact_service=files)
    assert contents(files) == ["alice/s1"]
    await erase_user(service, user_id="alice", app_name="bank", artifact_service=files)
    assert contents(files) == []


@pytest.mark.parametrize("user", ["../users/bob", "bob/", "./bob", "."])
async def test_an_id_that_spells_another_users_folder_does_not_reach_it(service, files, user):
    layout = "users" if await uses_apps(files) else "apps/shop/users"
    for session in ("s1", None):
        on_disk(files, layout, "bob", session)
    await stored(service, user_id=user)
    await erase_user(service, user_id=user, artifact_service=files)
    assert contents(files) == ["bob/None", "bob/s1"]


async def uses_apps(files):
    """Whether the installed ADK has the later layout. In its own layout, it decides what an id means."""
    await save(other := FileArtifactService(files.root_dir.with_name("probe")), "a", "a")
    return (other.root_dir / "apps").exists()
