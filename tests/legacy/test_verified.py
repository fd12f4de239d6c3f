"""The word "Verified" is true, although most of the verification runs before the fence."""

import re

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy
from session_store.database.connect import opened
from session_store.database.pacing import Pace
from session_store.events.codec import Codec
from session_store.legacy.adk_tables import decode, fence
from session_store.legacy.adk_tables.layouts import find_layout
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.passes import comparing
from session_store.legacy.commands.passes.changes import ChangeDetector
from session_store.legacy.commands.passes.comparing import differing_totals
from session_store.legacy.sync.ledger import UpgradeContext
from tests.legacy import bulk
from tests.legacy.support import WITH_JSON, key_of, kind_of, old_append, restore
from tests.servers import sql
from tests.support import cli

OF_SESSION = "app_name = :app_name AND user_id = :user_id AND session_id = :session_id"


@pytest.fixture
def just_before_the_fence(monkeypatch):
    """Takes an async function, and runs it between the verification and the fence."""

    def arrange(change):
        async def put_up(database, original=fence.put_up):
            monkeypatch.setattr(fence, "put_up", original)
            await change()
            await original(database)

        monkeypatch.setattr(fence, "put_up", put_up)

    return arrange


@pytest.mark.parametrize(
    "damage",
    [
        f"UPDATE events SET author = 'edited' WHERE {OF_SESSION} AND id = :id",
        f"DELETE FROM events WHERE {OF_SESSION} AND id = :id",
        f"UPDATE store_events SET author = 'edited' WHERE {OF_SESSION} AND id = :id",
        f"DELETE FROM store_events WHERE {OF_SESSION} AND id = :id",
        f"UPDATE store_events SET seq = 1000 WHERE {OF_SESSION} AND id = :id",
    ],
    ids=["old edited", "old deleted", "copy edited", "copy deleted", "copy reordered"],
)
async def test_damage_after_the_verification_is_caught_behind_the_fence(url, truth, just_before_the_fence, damage):
    session = truth["sessions"][0]
    just_before_the_fence(lambda: sql(url, damage, **key_of(session), id=session["events"][0]["id"]))
    report = await legacy.upgrade(url)
    assert (report.ok, report.phase) == (False, "copying")
    assert {row.key[:3] for row in report.differences.rows} == {tuple(key_of(session).values())}
    await old_append(url, session)


async def test_what_the_old_release_writes_after_the_verification_is_copied(url, truth, just_before_the_fence):
    continued, deleted, changed = (each for each in truth["sessions"][:3])
    this_session = "app_name = :app_name AND user_id = :user_id AND id = :session_id"

    async def write():
        await old_append(url, continued, id="late")
        await sql(url, f"DELETE FROM sessions WHERE {this_session}", **key_of(deleted))
        for table, which in (("sessions", this_session), ("user_states", "1 = 1"), ("app_states", "1 = 1")):
            await sql(url, f'UPDATE {table} SET state = \'{{"k": "late"}}\' WHERE {which}', **key_of(changed))

    just_before_the_fence(write)
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        assert (await service.get_session(**key_of(continued))).events[-1].id == "late"
        assert await service.get_session(**key_of(deleted)) is None
        assert (await service.get_session(**key_of(changed))).state == dict.fromkeys(("k", "user:k", "app:k"), "late")
    assert (await legacy.verify(url)).ok


async def test_behind_the_fence_only_what_changed_is_decoded(url, truth, just_before_the_fence, monkeypatch):
    await bulk.fill(url, 1000)
    session, decoded = truth["sessions"][0], []

    def counting(row, *arguments, original=decode.to_document):
        decoded.append(row["id"])
        return original(row, *arguments)

    async def write():
        await old_append(url, session, id="late")
        monkeypatch.setattr(decode, "to_document", counting)

    just_before_the_fence(write)
    assert (await legacy.upgrade(url)).ok
    assert "late" in decoded
    assert len(set(decoded)) <= len(session["events"]) + 1 + 50  # Another session may share its bucket.


async def test_sqlite_is_scanned_again_only_after_a_write_on_any_connection(sqlite_url, monkeypatch):
    await restore(WITH_JSON["sqlite"], sqlite_url)
    await legacy.upgrade(sqlite_url, live=True)
    async with opened(sqlite_url) as database:
        context = UpgradeContext(await find_layout(database), await survey.current_record(database), Codec())
        changes = ChangeDetector(database, context)
        await changes.scan()
        await database.write(lambda tx: tx.execute(sa.text("UPDATE store_events SET author = 'this connection'")))
        assert await changes.scan()
        await sql(sqlite_url, "UPDATE store_events SET author = 'another'")
        assert await changes.scan()
        monkeypatch.setattr(database, "pages", None)
        assert await changes.scan() == set()


async def test_a_user_whom_only_the_store_has_is_a_difference(url, truth):
    await legacy.upgrade(url, live=True)
    await sql(url, "DELETE FROM user_states")
    assert {row.table for row in (await legacy.verify(url)).differences.rows} == {"user_states"}


async def test_sessions_that_the_copy_and_the_comparison_both_miss_show_in_the_totals(url, truth, monkeypatch):
    async def all_but_one(*arguments, original=comparing.old_sessions):
        async for keys in original(*arguments):
            yield [key for key in keys if key._asdict() != key_of(truth["sessions"][0])]

    for module in ("copying", "comparing"):
        monkeypatch.setattr(f"session_store.legacy.commands.passes.{module}.old_sessions", all_but_one)
    report = await legacy.upgrade(url)
    assert (report.phase, [row.table for row in report.differences.rows]) == ("copying", ["sessions", "events"])


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
async def test_no_policy_can_filter_the_totals(url, truth):
    await legacy.upgrade(url)
    await sql(url, "ALTER TABLE events ENABLE ROW LEVEL SECURITY")
    await sql(url, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO pg_monitor")  # A role that every server has.
    async with opened(url) as database:
        context = UpgradeContext(await find_layout(database), await survey.current_record(database), Codec())

        def as_a_reader(tx):
            tx.execute(sa.text("SET LOCAL ROLE pg_monitor"))
            return differing_totals(tx, context)

        with pytest.raises(Exception, match="row-level security"):
            await database.read(as_a_reader)


async def test_a_time_that_the_converter_gets_wrong_is_caught_by_the_rows_own_column(url, monkeypatch):
    await restore(WITH_JSON[kind_of(url)], url)

    def in_milliseconds(*arguments, original=decode.to_document):
        document = original(*arguments)
        return document | {"timestamp": document["timestamp"] * 1000}

    monkeypatch.setattr(decode, "to_document", in_milliseconds)
    report = await legacy.upgrade(url)
    assert (report.phase, "far from its timestamp column" in str(report.differences.rows[0])) == ("copying", True)


async def test_the_rate_limit_counts_each_event_twice_and_ends_at_the_fence(sqlite_url, monkeypatch):
    truth = await restore(WITH_JSON["sqlite"], sqlite_url)
    paced = []

    async def after(self, items, original=Pace.after):
        paced.append((self._per_second, items))
        await original(self, items)

    monkeypatch.setattr(Pace, "after", after)
    assert (await cli("upgrade", "--max-events-per-second", "5000", sqlite_url)).exit_code == 0
    events = sum(len(session["events"]) for session in truth["sessions"])
    assert sum(items for limit, items in paced if limit == 5000) == 2 * events


def normalised(statement):
    return " ".join(statement.split()).rstrip(";")


async def test_the_printed_statements_are_those_that_a_real_run_executes(url, either_truth):
    printed = (await cli("upgrade", "--sql", url)).stdout
    executed = []

    def record(connection, cursor, statement, *_):
        executed.append(normalised(statement))

    sa.event.listen(sa.Engine, "before_cursor_execute", record)
    try:
        assert (await legacy.upgrade(url)).ok
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", record)
    structural = re.compile(
        r"(CREATE|ALTER|DROP|GRANT|REVOKE|(UN)?LOCK|TRUNCATE|ANALYZE|VACUUM|SET LOCAL search_path) "
    )
    without_comments = "\n".join(line for line in printed.splitlines() if not line.startswith("--"))
    reviewed = [each for each in map(normalised, re.split(r";\n(?! +\S)", without_comments)) if structural.match(each)]
    ran = [each for each in executed if structural.match(each) and "store_upgrade IN ACCESS EXCLUSIVE" not in each]
    assert any("TRIGGER" in each for each in ran)
    assert ran == reviewed
    on_adks_tables = re.compile(r"(INSERT INTO|UPDATE|DELETE FROM) \S*\b(?<!_)(events|sessions|(app|user)_states)\b")
    assert [each for each in executed if on_adks_tables.match(each)] == []
