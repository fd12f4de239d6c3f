import datetime
import itertools
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from google.adk.artifacts import InMemoryArtifactService
from google.adk.artifacts.file_artifact_service import FileArtifactService
from google.adk.artifacts.gcs_artifact_service import GcsArtifactService
from google.adk.events import Event
from google.genai import types

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, InvalidInputError, SchemaError, StoreError, UpgradeError
from session_store.legacy.bridge import BridgedStore
from session_store.operations import erase_user, prune
from tests.legacy.support import PICKLED, key_of, kind_of, old_append, restore
from tests.servers import sql
from tests.support import KEY, asks, cli, cli_json, said

DAY = datetime.timedelta(days=1)
TO_DELETE = "SELECT 1 FROM store_files_to_delete"


@pytest.fixture(params=["memory", "file"])
def files(request, tmp_path):
    return InMemoryArtifactService() if request.param == "memory" else FileArtifactService(tmp_path / "files")


def contents(files):
    """The text of every stored version, read past the service's own listing."""
    if isinstance(files, InMemoryArtifactService):
        return sorted(entry.data.text for versions in files.artifacts.values() for entry in versions)
    paths = (path for path in files.root_dir.rglob("*") if path.is_file() and path.name != "metadata.json")
    return sorted(path.read_text() for path in paths)


async def save(files, name, text, **key):
    await files.save_artifact(**KEY | key, filename=name, artifact=types.Part(text=text))


async def stored(service, event=None, **key):
    session = await service.create_session(**KEY | key)
    await service.append_event(session, event or Event(timestamp=1))
    return session


async def test_erasing_takes_every_version_of_the_users_files_and_no_others(service, files):
    for key in ({}, {"session_id": "s2"}, {"app_name": "bank", "session_id": "s3"}, {"user_id": "alice2"}):
        await stored(service, **key)
        for name in ("passport.png", "passport.png", "scans/visa.png", "user:photo"):
            await save(files, name, key.get("user_id", "alice"), **key)
    erased = await erase_user(service, user_id="alice", artifact_service=files)
    assert contents(files) == ["alice2"] * 4
    # Earlier releases keep one `user:photo` on disk for both apps.
    assert erased == {"sessions": 3, "files": 7 if (getattr(files, "root_dir", None) and is_shared(files)) else 8}
    again = await erase_user(service, user_id="alice", artifact_service=files)
    assert again == {"sessions": 0, "files": 0}


def is_shared(files):
    return (files.root_dir / "users").exists()


@pytest.mark.parametrize("app_name", [None, "shop"])
async def test_erasing_a_user_who_has_no_session_left(service, files, app_name):
    await stored(service, user_id="bob")
    await save(files, "user:photo", "alice")
    await save(files, "passport.png", "alice")
    erased = await erase_user(service, user_id="alice", app_name=app_name, artifact_service=files)
    assert (erased, contents(files)) == ({"sessions": 0, "files": 2}, [])


async def test_erasing_keeps_to_the_named_app_and_finds_apps_without_rows(service):
    files = InMemoryArtifactService()
    for app in ("shop", "bank"):
        await save(files, "user:photo", app, app_name=app)
    await erase_user(service, user_id="alice", app_name="shop", artifact_service=files)
    assert contents(files) == ["bank"]
    await erase_user(service, user_id="alice", artifact_service=files)
    assert contents(files) == []


async def test_a_users_file_without_a_prefix_outlasts_a_prune_and_not_an_erasure(service, tmp_path):
    files = FileArtifactService(tmp_path / "files")
    await stored(service)
    await save(files, "both", "the session's")
    for name in ("both", "bare"):
        await save(files, name, "the user's", session_id=None)
    assert (await prune(service, older_than=DAY, artifact_service=files))["files"] == 1
    assert contents(files) == ["the user's"] * 2
    assert (await erase_user(service, user_id="alice", app_name="shop", artifact_service=files))["files"] == 2
    assert contents(files) == []


async def test_prune_takes_only_the_files_of_sessions_that_it_deletes(service, files):
    events = {f"old-{n}": None for n in range(22)} | {"recent": Event(), "waiting": asks("q", timestamp=1)}
    for id, event in events.items():
        await stored(service, event, session_id=id)
        for _ in range(2):
            await save(files, "scan", id, session_id=id)
    await save(files, "user:photo", "photo")
    before = contents(files)
    counts = {
        "sessions": 22,
        "events": 22,
        "decisions": 0,
        "runs": 0,
        "files": 22,
        "waiting": 1,
        "unfinished": 0,
        "became_active": 0,
    }
    assert await prune(service, older_than=DAY, artifact_service=files, dry_run=True) == counts
    assert contents(files) == before
    assert await prune(service, older_than=DAY, artifact_service=files) == counts
    assert contents(files) == ["photo", "recent", "recent", "waiting", "waiting"]


async def test_a_session_that_becomes_active_at_the_last_moment_keeps_its_files(service, files, monkeypatch):
    session, delete = await stored(service), BridgedStore.delete_unchanged
    await save(files, "scan", "kept")

    async def append_first(store, *arguments):
        await service.append_event(session, said("back"))
        return await delete(store, *arguments)

    monkeypatch.setattr(BridgedStore, "delete_unchanged", append_first)
    counts = await prune(service, older_than=DAY, artifact_service=files)
    assert (counts["became_active"], counts["files"], contents(files)) == (1, 0, ["kept"])


class Crash(BaseException):
    """Passes every handler, as a kill would."""


def failing_at(monkeypatch, files, number, error):
    """Fails at one of the moments before and after each write to the store or the files."""
    moments = itertools.count()

    def failing(write):
        async def call(*arguments, **options):
            if next(moments) == number:
                raise error
            result = await write(*arguments, **options)
            if next(moments) == number:
                raise error
            return result

        return call

    for owner, names in ((type(files), "delete_artifact"), (BridgedStore, "delete_unchanged forget_files erase")):
        for name in names.split():
            monkeypatch.setattr(owner, name, failing(getattr(owner, name)))


def by_another_name(url):
    """The same database under another host name, or for SQLite another spelling of its path."""
    url = sa.make_url(url)
    if url.get_backend_name() == "sqlite":
        return url.set(database="/./".join(url.database.rsplit("/", 1))).render_as_string()
    return url.set(host={"127.0.0.1": "localhost", "localhost": "127.0.0.1"}[url.host]).render_as_string(False)


@pytest.mark.parametrize(("first", "second"), [("prune", "prune"), ("erase", "erase"), ("prune", "erase")])
async def test_a_second_call_finishes_after_a_crash_at_any_point(url, service, files, monkeypatch, first, second):
    # As in Cloud Storage, the files of a deleted session cannot be found.
    async def nowhere(*_):
        return set()

    for listing in ("apps_of", "sessions_of"):
        monkeypatch.setattr(f"session_store.operations.retention.artifacts.ArtifactFiles.{listing}", nowhere)
    calls = {
        "prune": lambda service: prune(service, older_than=DAY, artifact_service=files),
        "erase": lambda service: erase_user(service, user_id="alice", artifact_service=files),
    }
    async with ColumnSessionService(by_another_name(url)) as elsewhere:
        for moment in itertools.count():
            for id in ("s1", "s2"):
                await stored(service, session_id=id)
                for name in "ab":
                    await save(files, name, "private", session_id=id)
            with monkeypatch.context() as patch:
                failing_at(patch, files, moment, Crash())
                try:
                    await calls[first](service)
                    break
                except Crash:
                    pass
            await calls[second](elsewhere)
            sessions = (await service.list_sessions(app_name="shop")).sessions
            assert (contents(files), sessions, await sql(url, TO_DELETE)) == ([], [], []), moment
    assert (moment, contents(files), await sql(url, TO_DELETE)) == ({"prune": 12, "erase": 10}[first], [], [])


async def test_a_session_stays_if_its_files_cannot_be_listed_for_deletion(url, service, files):
    await stored(service)
    await save(files, "scan", "kept")
    await sql(url, "ALTER TABLE store_files_to_delete RENAME TO out_of_reach")
    with pytest.raises((DatabaseError, SchemaError), match="store_files_to_delete"):
        await prune(service, older_than=DAY, artifact_service=files)
    await sql(url, "ALTER TABLE out_of_reach RENAME TO store_files_to_delete")
    assert (len((await service.get_session(**KEY)).events), contents(files)) == (1, ["kept"])


async def test_a_prune_leaves_the_row_that_another_wrote_for_a_later_session(url, service, files, monkeypatch):
    forget = BridgedStore.forget_files

    async def another_prune_is_cut_off_first(store, origins):
        await cut_off_prune(service, files, monkeypatch)
        await forget(store, origins)
        raise Crash

    await stored(service)
    with monkeypatch.context() as patch:
        patch.setattr(BridgedStore, "forget_files", another_prune_is_cut_off_first)
        with pytest.raises(Crash):
            await prune(service, older_than=DAY, artifact_service=files)
    assert contents(files) == ["private"]
    await prune(service, older_than=DAY, artifact_service=files)
    assert (contents(files), await sql(url, TO_DELETE)) == ([], [])


async def test_deleting_a_user_or_an_app_removes_their_list_of_files(url, service, files, monkeypatch):
    await cut_off_prune(service, files, monkeypatch)
    await erase_user(service, user_id="bob")
    await service.delete_app(app_name="bank")
    assert await sql(url, TO_DELETE)
    with pytest.raises(InvalidInputError, match="An earlier prune has yet to delete the files of the session 's1'"):
        await erase_user(service, user_id="alice")
    await erase_user(service, user_id="alice", keep_files=True)
    assert await sql(url, TO_DELETE) == []
    await cut_off_prune(service, files, monkeypatch)
    await service.delete_app(app_name="shop")
    assert await sql(url, TO_DELETE) == []


async def cut_off_prune(service, files, monkeypatch):
    await stored(service)
    await save(files, "scan", "private")
    with monkeypatch.context() as patch:
        failing_at(patch, files, 2, RuntimeError("https://host/?signature=hush"))
        with pytest.raises(StoreError, match=r"could not delete a file of session 's1'.*RuntimeError.*again") as raised:
            await prune(service, older_than=DAY, artifact_service=files)
    assert "hush" not in str(raised.value)
    assert await service.get_session(**KEY) is None


async def test_what_a_cut_off_prune_left_is_kept_from_dry_runs_other_apps_and_other_stores(service, files, monkeypatch):
    await cut_off_prune(service, files, monkeypatch)
    before = contents(files)
    assert (await prune(service, older_than=DAY, artifact_service=files, dry_run=True))["files"] == 1
    await prune(service, older_than=DAY, artifact_service=files, app_name="bank")
    async with ColumnSessionService("sqlite://") as other:
        await prune(other, older_than=DAY, artifact_service=files)
    await prune(service, older_than=DAY, app_name="bank")
    with pytest.raises(InvalidInputError, match="An earlier prune has yet to delete the files"):
        await prune(service, older_than=DAY)
    await prune(service, older_than=DAY, keep_files=True)
    assert contents(files) == before
    assert (await prune(service, older_than=DAY, artifact_service=files))["files"] == 1


async def test_a_new_session_with_the_id_of_a_pruned_one_keeps_its_files(url, service, files, monkeypatch):
    await cut_off_prune(service, files, monkeypatch)
    await stored(service, Event())
    await save(files, "scan", "new")
    await prune(service, older_than=DAY, artifact_service=files)
    assert contents(files) == ["new", "private"]
    assert await sql(url, TO_DELETE) == []


async def test_a_service_that_keeps_a_file_stops_the_erasure(service, session, files, monkeypatch):
    async def ignore(*_, **__):
        pass

    await save(files, "scan", "private")
    monkeypatch.setattr(type(files), "delete_artifact", ignore)
    with pytest.raises(StoreError, match="still has a file"):
        await erase_user(service, user_id="alice", artifact_service=files)
    with pytest.raises(InvalidInputError, match="artifact_service"):
        await erase_user(service, user_id="alice", artifact_service="file:///files")
    assert await service.get_session(**KEY)


async def test_an_id_that_the_service_refuses_does_not_stop_a_prune(service, tmp_path, caplog):
    await stored(service, session_id="..")
    counts = await prune(service, older_than=DAY, artifact_service=FileArtifactService(tmp_path / "files"))
    assert (counts["sessions"], "refuses an id" in caplog.text) == (1, True)


def cloud_storage(names):
    """ADK's own service, on a set of names in place of a bucket."""

    def blob(name):
        time = datetime.datetime.now(datetime.UTC)
        fields = {"time_created": time, "content_type": None, "metadata": None}
        return SimpleNamespace(name=name, delete=lambda: names.remove(name), **fields)

    files = object.__new__(GcsArtifactService)
    files.bucket_name = "b"
    files.bucket = SimpleNamespace(blob=blob, get_blob=lambda name: blob(name) if name in names else None)
    files.storage_client = SimpleNamespace(
        list_blobs=lambda _, prefix: [blob(n) for n in names if n.startswith(prefix)]
    )
    return files


async def test_cloud_storage_keeps_the_files_of_ids_that_go_on_with_a_slash(service):
    await stored(service, session_id="a")
    for key in ({"session_id": "a/b"}, {"session_id": "c"}, {"session_id": "c/d"}, {"user_id": "alice/c"}):
        await stored(service, Event(), **key)
    others = {"shop/alice/c/s1/f/0", "shop/alice/c/user/user:f/0"}
    hers = {"shop/alice/a/b/f/0", "shop/alice/c/d/f/0", "shop/alice/user/user:f/0"}
    names = {"shop/alice/a/f/0", "shop/alice/a/f/1", "shop/alice/a/dir/f/0"} | hers | others
    files = cloud_storage(names)
    assert (await prune(service, older_than=DAY, artifact_service=files))["files"] == 2
    assert names == hers | others
    await erase_user(service, user_id="alice", artifact_service=files)
    assert names == others


async def test_on_the_bridge_files_go_by_what_1x_wrote_too(url, files):
    truth = await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url, live=True)
    active = truth["sessions"][1]
    for each in truth["sessions"]:
        await save(files, "scan", each["user_id"] + each["id"], **key_of(each))
    await old_append(url, active, when="2100-01-01 00:00:00")
    async with ColumnSessionService(url) as service:
        await prune(service, older_than=datetime.timedelta(), include_waiting=True, artifact_service=files)
        assert contents(files) == [active["user_id"] + active["id"]]
        await erase_user(service, user_id=active["user_id"], artifact_service=files)
    assert contents(files) == []


async def test_after_a_rollback_an_erasure_with_files_is_refused_whole(url, files):
    truth = await restore(PICKLED[kind_of(url)], url)
    await legacy.upgrade(url)
    await legacy.rollback(url)
    await save(files, "scan", "kept", **key_of(truth["sessions"][0]))
    before = await sql(url, "SELECT count(*) FROM sessions")
    async with ColumnSessionService(url) as service:
        with pytest.raises(UpgradeError):
            await erase_user(service, user_id=truth["sessions"][0]["user_id"], artifact_service=files)
    assert (contents(files), await sql(url, "SELECT count(*) FROM sessions")) == (["kept"], before)


async def test_the_commands_take_a_uri(url, service, tmp_path):
    files = FileArtifactService(tmp_path / "my files")
    option = ["--artifact-service-uri", files.root_dir.as_uri()]
    await stored(service)
    for name in ("scan", "user:a", "user:b"):
        await save(files, name, name)
    dry = await cli("prune", url, "--older-than", "1d", "--dry-run", *option)
    assert "Would delete 1 sessions with 1 events and 1 files." in dry.stdout
    assert (await cli_json("prune", url, "--older-than", "1d", *option))["files"] == 1
    await stored(service)
    assert await cli_json("erase-user", url, "--user", "alice", "--yes", *option) == {"sessions": 1, "files": 2}
    assert contents(files) == []


@pytest.mark.parametrize("uri", ["", "memory://", "file://{}/typo", "{}", "nothing://me:hush@/x", "file://["])
async def test_a_uri_that_would_delete_nothing_is_refused(sqlite_url, tmp_path, uri):
    async with ColumnSessionService(sqlite_url) as service:
        await stored(service)
        result = await cli(
            "erase-user", sqlite_url, "--user", "alice", "--yes", "--artifact_service_uri", uri.format(tmp_path)
        )
        assert (result.exit_code, "hush" in result.output, (tmp_path / "typo").exists()) == (2, False, False)
        assert await service.get_session(**KEY)
