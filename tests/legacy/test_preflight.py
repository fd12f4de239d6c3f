"""What the preflight finds in every database: a team's own views, foreign keys and triggers."""

import datetime

import pytest

from session_store import ColumnSessionService, legacy
from session_store.errors import DatabaseError, UpgradeError
from session_store.operations import erase_user, prune
from session_store.operations.retention import pruning
from tests.legacy.support import OLD_TABLES, assert_holds, key_of, kind_of, old_append, old_rows, restore, table_names
from tests.servers import sql
from tests.support import alembic, cli, cli_json

FEEDBACK = """CREATE TABLE feedback (app_name varchar(128), user_id varchar(128), session_id varchar(128),
    CONSTRAINT about_a_session
    FOREIGN KEY (app_name, user_id, session_id) REFERENCES sessions (app_name, user_id, id))"""
TRIGGER = {
    "sqlite": ["CREATE TRIGGER audit AFTER INSERT ON events BEGIN SELECT 1; END"],
    "mysql": ["CREATE TRIGGER audit AFTER INSERT ON events FOR EACH ROW SET @seen = 1"],
    "postgresql": [
        "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'",
        "CREATE TRIGGER audit AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION audit()",
    ],
}


def feedback_in(url):
    """A foreign key on MySQL needs the collation of the columns that it refers to."""
    return FEEDBACK + " COLLATE utf8mb4_general_ci" * (kind_of(url) == "mysql")


def found(report):
    """Without what depends on the server's other users and on its binary log."""
    return {each.code: each.severity for each in report.preflight if each.code not in ("lock-holder", "replication")}


def finding(report, code):
    return next(each for each in report.preflight if each.code == code)


async def refused(command, url, match, **options):
    before = await table_names(url), (await legacy.status(url)).phase
    with pytest.raises(UpgradeError, match=f"Nothing was changed.*{match}"):
        await command(url, **options)
    assert (await table_names(url), (await legacy.status(url)).phase) == before


async def test_a_teams_own_objects_block_until_each_is_accepted_or_gone(url, truth, caplog):
    assert found(await legacy.status(url)) == {}
    await sql(url, feedback_in(url), "CREATE VIEW daily AS SELECT count(*) AS n FROM events", *TRIGGER[kind_of(url)])
    codes = ("own-view", "own-foreign-key", "own-trigger")
    assert found(await legacy.status(url)) == dict.fromkeys(codes, "blocker")
    for code in codes:
        await refused(legacy.upgrade, url, f"--accept {code}", accept=set(codes) - {code})
    await refused(legacy.upgrade, url, "daily", live=True)
    assert found(await legacy.upgrade(url, live=True, accept=codes)) == dict.fromkeys(codes, "warning")
    assert "daily depends on events" in caplog.text
    await refused(legacy.finish, url, "daily.*feedback.*audit")
    assert (await cli_json("finish", *(f"--accept={code}" for code in codes), url))["phase"] == "finished"
    await sql(url, "CREATE VIEW rewritten AS SELECT count(*) AS events FROM store_events")

    printed = await cli_json("status", url)
    assert (printed["ok"], printed["schema"]) == (False, "public" if kind_of(url) == "postgresql" else None)
    assert [(each["code"], each["severity"]) for each in printed["preflight"][:3]] == [(c, "blocker") for c in codes]
    assert "Blocker [own-trigger]: Your trigger audit on events" in (await cli("status", url)).output
    await refused(legacy.drop_legacy, url, "daily.*feedback.*audit")

    on_events = " ON events" if kind_of(url) == "postgresql" else ""
    await sql(url, "DROP VIEW daily", "DROP TABLE feedback", f"DROP TRIGGER audit{on_events}")
    assert (await legacy.drop_legacy(url)).phase == "dropped"
    assert (await table_names(url)).isdisjoint(OLD_TABLES)
    await assert_holds(url, truth)


async def test_accepted_objects_do_not_stop_the_drop_and_the_teams_rows_stay(url, truth):
    await sql(url, feedback_in(url), "CREATE VIEW daily AS SELECT count(*) AS n FROM events", *TRIGGER[kind_of(url)])
    await sql(url, "INSERT INTO feedback VALUES (:app_name, :user_id, :session_id)", **key_of(truth["sessions"][0]))
    done = alembic(url, "-x", "accept=own-view,own-trigger", "-x", "accept=own-foreign-key", "upgrade", "head")
    assert done.returncode == 0, done.stderr
    accepting = ("--accept=own-view", "--accept=own-trigger", "--accept=own-foreign-key")
    assert (await cli_json("drop-legacy", "--yes", *accepting, url))["phase"] == "dropped"
    assert (await table_names(url)).isdisjoint(OLD_TABLES)
    assert await sql(url, "SELECT count(*) FROM feedback") == [(1,)]


@pytest.mark.parametrize(
    ("code", "statement"),
    [
        ("outgoing-foreign-key", "ALTER TABLE sessions ADD COLUMN tenant integer REFERENCES tenants (id)"),
        ("own-constraint", "ALTER TABLE events ADD COLUMN cost integer CHECK (cost > 0)"),
        ("own-constraint", "CREATE UNIQUE INDEX never_twice ON events (id, app_name, user_id)"),
    ],
)
async def test_a_rule_that_the_stores_tables_lack_blocks_the_upgrade_and_the_drop(url, truth, code, statement):
    if kind_of(url) == "mysql":  # Before release 9, MySQL ignores REFERENCES in a column's definition.
        statement = statement.replace(" REFERENCES", ", ADD FOREIGN KEY (tenant) REFERENCES")
    await sql(url, "CREATE TABLE tenants (id integer PRIMARY KEY)", statement)
    await sql(url, "CREATE UNIQUE INDEX harmless ON app_states (update_time, app_name)")
    assert [each.code for each in (await legacy.status(url)).preflight if each.is_blocker] == [code]
    await refused(legacy.upgrade, url, code)
    assert (await legacy.upgrade(url, accept=[code])).phase == "finished"
    await refused(legacy.drop_legacy, url, code, accept=["added-column"])


async def test_what_only_adks_tables_hold_blocks_the_drop(url, truth):
    await sql(url, "ALTER TABLE sessions ADD COLUMN legal_hold varchar(20) DEFAULT 'case 42'")
    await old_append(url, truth["sessions"][0], actions=b"damaged")
    assert (await legacy.upgrade(url, set_aside=True)).phase == "finished"
    before = await old_rows(url)
    await refused(legacy.drop_legacy, url, "sessions.legal_hold", accept=["set-aside"])
    await refused(legacy.drop_legacy, url, "--accept set-aside", accept=["added-column"])
    assert (await cli("drop-legacy", "--yes", url)).exit_code == 1
    assert await old_rows(url) == before
    assert (await legacy.drop_legacy(url, accept=["set-aside", "added-column"])).phase == "dropped"


@pytest.mark.parametrize("code", ["own-veiw", "hidden-rows", "time-zone"])
async def test_only_a_loss_can_be_accepted(sqlite_url, code):
    await restore("1.28.0-sqlite", sqlite_url)
    result = await cli("upgrade", "--accept", code, sqlite_url)
    assert (result.exit_code, "It takes: added-column" in result.output) == (2, True)
    assert "store_sessions" not in await table_names(sqlite_url)


async def test_a_foreign_key_that_stops_a_deletion_is_named(url, truth, monkeypatch):
    if kind_of(url) == "sqlite":
        pytest.skip("The store's connections do not enforce foreign keys there.")
    await sql(url, feedback_in(url))
    await legacy.upgrade(url, live=True, accept=["own-foreign-key"])
    monkeypatch.setattr(pruning, "DELETES_AT_ONCE", 1)
    app = truth["sessions"][0]["app_name"]
    async with ColumnSessionService(url) as service:
        sessions = (await service.list_sessions(app_name=app)).sessions
        newest = max(sessions, key=lambda session: session.last_update_time)
        await sql(url, "INSERT INTO feedback VALUES (:app_name, :user_id, :session_id)", **key_of(dict(newest)))
        with pytest.raises(DatabaseError, match=r"about_a_session.*Drop that foreign key") as stopped:
            await prune(service, older_than=datetime.timedelta(), app_name=app, include_waiting=True, keep_files=True)
        deleted = len(sessions) - len((await service.list_sessions(app_name=app)).sessions)
        assert deleted and f"after deleting {deleted} sessions" in str(stopped.value)
        with pytest.raises(DatabaseError, match=r"not fully erased.*about_a_session.*Drop that foreign key"):
            await erase_user(service, user_id=newest.user_id, keep_files=True)


async def test_a_sqlite_view_that_cannot_be_planned_is_judged_by_its_text(sqlite_url):
    await restore("1.28.0-sqlite", sqlite_url)
    await sql(sqlite_url, "CREATE VIEW scored AS SELECT our_own_function(id) FROM sessions")
    assert "scored depends on sessions" in finding(await legacy.status(sqlite_url), "own-view").message
