"""Many rows in one statement: COPY and arrays on PostgreSQL, which the upgrade and large appends share."""

import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService, legacy
from session_store.database.connect import opened
from session_store.errors import DatabaseError
from session_store.events.codec import Codec
from session_store.storage import tables
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy import bulk
from tests.legacy.support import assert_holds, restore
from tests.servers import sql
from tests.support import KEY, said, texts

MANY = [f"message {number}" for number in range(120)]


@pytest.fixture
def url(postgresql_url):
    return postgresql_url


async def note_statements(url):
    await sql(
        url,
        "CREATE TABLE noted (verb text)",
        "GRANT ALL ON noted TO PUBLIC",
        "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN INSERT INTO noted VALUES (split_part(current_query(), ' ', 1)); RETURN NULL; END $$",
        "CREATE TRIGGER note AFTER INSERT ON store_events EXECUTE FUNCTION note()",
    )


async def verbs(url):
    return {verb for (verb,) in await sql(url, "SELECT verb FROM noted")}


@pytest.mark.parametrize(
    ("setting", "verb"),
    [
        ("SELECT 1", "COPY"),
        ("CREATE RULE also AS ON INSERT TO store_events DO ALSO NOTIFY events", "INSERT"),
    ],
    ids=["plain", "with a rule"],
)
async def test_the_upgrade_uses_copy_where_it_does_what_insert_does(url, truth, setting, verb):
    await legacy.upgrade(url, live=True)
    await note_statements(url)
    await sql(url, setting)
    await bulk.fill(url, 200)
    assert (await legacy.finish(url)).ok
    assert await verbs(url) == {verb}


async def test_a_policy_holds_for_many_events_too(url):
    role = f"app_{uuid.uuid4().hex[:8]}"
    await legacy.upgrade(url)
    await sql(
        url,
        f"CREATE ROLE {role} LOGIN PASSWORD 'pw'",
        f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}",
        "ALTER TABLE store_events ENABLE ROW LEVEL SECURITY",
        "CREATE POLICY not_bob ON store_events USING (user_id <> 'bob')",
    )
    limited = sa.make_url(url).set(username=role, password="pw").render_as_string(hide_password=False)
    try:
        async with ColumnSessionService(limited) as service:
            await service.append_events(await service.create_session(**KEY), list(map(said, MANY)))
            assert texts(await service.get_session(**KEY)) == MANY
            bobs = await service.create_session(**KEY | {"user_id": "bob"})
            with pytest.raises(DatabaseError, match="violates row-level security policy"):
                await service.append_events(bobs, list(map(said, MANY)))
    finally:
        await sql(url, f"DROP OWNED BY {role}", f"DROP ROLE {role}")


async def test_the_bridge_copies_through_pgbouncer(url, truth, postgresql_server):
    await legacy.upgrade(url, live=True)
    await note_statements(url)
    await bulk.fill(url, 600, per_session=150)
    with needing_a_server(), servers.LocalPgBouncer(postgresql_server) as pgbouncer:
        async with ColumnSessionService(f"{pgbouncer.route(url)}?pgbouncer=true") as service:
            for user, id in await sql(url, "SELECT user_id, id FROM sessions WHERE app_name = 'bulk'"):
                assert len((await service.get_session(app_name="bulk", user_id=user, session_id=id)).events) == 150
    assert await verbs(url) == {"COPY"}


async def test_many_short_sessions_keep_their_state_and_interrupts(url):
    truth = await restore("1.19.0-postgresql", url)
    [(once,)] = await sql(url, "SELECT count(*) FROM events")
    assert await bulk.repeat(url, 20) == 20 * once
    assert (await legacy.upgrade(url)).ok
    sessions = [
        session
        | {"user_id": session["user_id"] + suffix, "events": [e | {"id": e["id"] + suffix} for e in session["events"]]}
        for suffix in ("", *(f"-{number}" for number in range(1, 20)))
        for session in truth["sessions"]
    ]
    await assert_holds(url, {"sessions": sessions})
    assert len(await sql(url, "SELECT 1 FROM store_interrupts")) >= 20
    heads = await sql(url, "SELECT app_name, user_id, id, seq FROM store_sessions")
    async with opened(url) as database:
        changed = await database.write(
            lambda tx: [index.rebuild(tx, Codec(), SessionKey(*key), seq) for *key, seq in heads]
        )
    assert not any(changed)


async def test_an_upsert_of_many_rows_does_what_one_for_each_would(url):
    def row(name_hash, value):
        texts = {"app_name": 'a,"{b}\\', "name_hash": name_hash, "name": "NULL", "exact_name": None}
        return texts | {"value": value, "ordinal": 2**62, "update_time": 0.1}

    async def upsert(rows):
        await database.write(lambda tx: tx.upsert(tables.app_states, rows, ("value",)))
        found = await database.query(sa.select(tables.app_states).order_by(sa.func.length(name), name))
        return [each._asdict() for each in found]

    name = tables.app_states.c.name_hash
    await legacy.upgrade(url)
    first, second = ([row(str(n), value) for n in range(40)] for value in ('{"b":1e999, "a":"\\u0000"}', "[[1],null]"))
    async with opened(url) as database:
        assert await upsert(first) == first
        assert await upsert(second) == second
        assert await upsert([*second, *first]) == first
        with pytest.raises(DatabaseError, match="too long"):
            await upsert([*second, row("x" * 33, "1")])
