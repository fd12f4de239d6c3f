import hashlib
import threading

import pytest
from google.adk.events import Event
from google.adk.sessions.base_session_service import GetSessionConfig
from google.genai import types

from session_store import ColumnSessionService, operations
from session_store.errors import DuplicateEventError, InvalidInputError, UnreadableEventError
from session_store.events.encryption import EncryptionKey
from session_store.storage.sessions.attachments import PIECE_BYTES
from tests.protection.support import NEW, a_file, dump, files_in, sends, shows, with_keys
from tests.servers import sql
from tests.support import KEY, said

PDF = a_file(2 * PIECE_BYTES + 5)


@pytest.fixture(params=[[], [NEW]], ids=["clear", "encrypted"])
def keys(request):
    return request.param


@pytest.fixture
async def service(url, keys):
    async with with_keys(url, *keys, min_attachment_bytes=1000) as opened:
        yield opened


def holding(*parts, **fields):
    return Event(content=types.Content(role="user", parts=list(parts)), **fields)


async def stored(url):
    """How many attachments there are, and their bytes."""
    [(count, size)] = await sql(url, "SELECT count(DISTINCT name), sum(length(data)) FROM store_attachments")
    return count, size or 0


async def test_a_file_is_stored_once_and_comes_back_exactly(url, keys, service, session):
    blob = types.FunctionResponseBlob(data=PDF, mime_type="application/pdf")
    result = types.FunctionResponse(name="scan", response={}, parts=[types.FunctionResponsePart(inline_data=blob)])
    await service.append_event(session, sends(PDF, PDF))
    await service.append_events(session, [sends(PDF), holding(types.Part(function_response=result))])
    await service.append_event(session, sends(a_file(999), a_file(1000), b""))
    assert await stored(url) == (2, len(PDF) + 1000 + 4 * 28 * len(keys))
    assert len(dump(url)) < 5 * len(PDF)
    # A process needs no option to read them.
    async with with_keys(url, *keys) as other:
        for reader in (service, service, other):
            assert (await reader.get_session(**KEY)).events == session.events
        recent = await other.get_session(**KEY, config=GetSessionConfig(num_recent_events=3))
        assert recent.events == session.events[1:]
        assert [each.event for each in (await operations.page_events(other, **KEY)).items] == session.events


async def test_loads_share_the_bytes_and_nothing_else(service, session):
    await service.append_event(session, sends(PDF))
    first = await service.get_session(**KEY)
    [data] = files_in(first)
    first.events[0].content.parts[0].inline_data.data = b"changed"
    await service.append_event(session, sends(PDF))
    assert [each is data for each in files_in(await service.get_session(**KEY))] == [True, True]


async def test_the_cache_counts_attachments(url, keys, service, session):
    await service.append_event(session, sends(PDF))
    async with with_keys(url, *keys, cache_bytes=len(PDF)) as small:
        assert files_in(await small.get_session(**KEY))[0] is not files_in(await small.get_session(**KEY))[0]


async def test_each_session_has_its_own_and_takes_it_along(url, keys, service, session):
    others = [await service.create_session(**KEY | {"user_id": name}) for name in ("bob", "carol")]
    for each in (session, *others):
        await service.append_event(each, sends(PDF[:2000]))
    assert shows(dump(url), hashlib.sha256(PDF[:2000]).hexdigest()) != bool(keys)
    async with with_keys(url) as without_options:
        await without_options.delete_session(**KEY)
        await operations.erase_user(without_options, user_id="bob")
    assert files_in(await service.get_session(**KEY | {"user_id": "carol"})) == [PDF[:2000]]
    assert len(await sql(url, "SELECT piece FROM store_attachments")) == 1
    await service.delete_app(app_name="shop")
    assert await stored(url) == (0, 0)


async def test_a_refused_append_leaves_no_attachment_and_a_resent_one_adds_none(url, keys, service, session):
    first, stale = sends(PDF[:1000], id="e1"), await service.get_session(**KEY)
    await service.append_event(session, first)
    before = await stored(url)
    with pytest.raises(DuplicateEventError):
        await service.append_events(session, [sends(PDF), sends(PDF[:1001], id="e1")])
    async with with_keys(url, *keys) as without_the_option:
        await without_the_option.append_event(stale, first)
    assert (await stored(url), stale.events) == (before, [first])


@pytest.mark.parametrize("lost", ["piece = 0", "piece = 2", "piece >= 0"])
async def test_a_lost_piece_is_an_error(url, keys, service, session, lost):
    await service.append_event(session, sends(PDF))
    await sql(url, f"DELETE FROM store_attachments WHERE {lost}")
    with pytest.raises(Exception, match=r"An attachment of session 's1'") as raised:
        await service.get_session(**KEY)
    assert isinstance(raised.value, UnreadableEventError) or (keys and lost == "piece = 0")


async def test_a_users_data_that_looks_like_a_reference_is_only_data(service, session):
    like_one = {"parts": [{"inline_data": {"data": {"attachment": "0" * 64, "size": 1}}}]}
    call = types.Part(function_call=types.FunctionCall(name="f", args=like_one))
    answer = types.Part(function_response=types.FunctionResponse(name="f", response=like_one))
    file = sends(PDF[:1000]).content.parts[0]
    await service.append_events(session, [holding(call, answer), holding(file, answer, output=like_one)])
    assert (await service.get_session(**KEY)).events == session.events


async def test_an_export_is_the_same_with_and_without_attachments(url, service, session, tmp_path):
    await service.append_events(session, [sends(PDF), said("between"), sends(PDF)])
    await operations.export_sessions(service, tmp_path / "one")
    for name, option in {"inline": None, "attached": 1000}.items():
        async with with_keys(copy := f"sqlite:///{tmp_path}/{name}.db", min_attachment_bytes=option) as other:
            await operations.import_sessions(other, tmp_path / "one")
            await operations.export_sessions(other, tmp_path / name)
        assert (tmp_path / name).read_bytes() == (tmp_path / "one").read_bytes()
        assert await stored(copy) == ((1, len(PDF)) if option else (0, 0))


async def test_large_values_are_hashed_encrypted_and_decrypted_off_the_event_loop(url, monkeypatch):
    threads = {}

    def watched(name, function, data_at):
        def run(*arguments):
            if arguments and len(arguments[data_at]) >= PIECE_BYTES:
                threads.setdefault(name, set()).add(threading.current_thread() is threading.main_thread())
            return function(*arguments)

        return run

    async with with_keys(url, NEW, min_attachment_bytes=1000) as service:
        session = await service.create_session(**KEY)
        monkeypatch.setattr(hashlib, "sha256", watched("hash", hashlib.sha256, 0))
        for name in ("encrypt", "decrypt"):
            monkeypatch.setattr(EncryptionKey, name, watched(name, getattr(EncryptionKey, name), 1))
        await service.append_event(session, sends(PDF))
        await service.append_event(session, said("x" * PIECE_BYTES))
        await service.append_event(session, Event(state={"big": "x" * PIECE_BYTES}))
        assert (await service.get_session(**KEY)).events == session.events
        assert len((await operations.page_events(service, **KEY)).items) == 3
    assert threads == {"hash": {False}, "encrypt": {False}, "decrypt": {False}}


async def test_attachments_count_towards_the_size_of_an_event(tmp_path):
    async with ColumnSessionService("sqlite://", min_attachment_bytes=10, max_event_bytes=5000) as service:
        session = await service.create_session(**KEY)
        for files in ([a_file(5001)], [a_file(2450), a_file(2451)]):
            with pytest.raises(InvalidInputError, match="max_event_bytes"):
                await service.append_event(session, sends(*files))
        await service.append_event(session, sends(a_file(4500)))
        await operations.export_sessions(service, tmp_path / "export")
        await service.delete_session(**KEY)
        assert (await operations.import_sessions(service, tmp_path / "export"))["events"] == 1


@pytest.mark.parametrize("size", [0, -1, 1.5, "1", True])
def test_the_size_must_be_a_positive_number(size):
    with pytest.raises(InvalidInputError, match="min_attachment_bytes"):
        ColumnSessionService("sqlite://", min_attachment_bytes=size)
