"""What docs/moving-in.md lets a team add to the store's tables."""

import io
import re
import uuid

import pytest
import sqlalchemy as sa

from session_store import ColumnSessionService
from session_store.errors import StoreError
from session_store.operations import compare_sessions, erase_user, export_sessions, import_sessions
from session_store.storage import tables
from tests.legacy.support import kind_of, table_names
from tests.legacy.test_policies import at_revision
from tests.legacy.test_preflight_postgresql import as_role
from tests.servers import sql
from tests.support import KEY, ROOT, asks, said
from tests.test_schema import on_connection

WITH_APPS = {name for name, table in tables.metadata.tables.items() if "app_name" in table.c}


async def test_columns_indexes_and_a_foreign_key_outlast_a_revision_and_stop_nothing(url, session):
    extended = await at_revision(url, "0003")
    await sql(
        url,
        f"CREATE TABLE acme_users (id {'VARBINARY(512)' if kind_of(url) == 'mysql' else 'text'} PRIMARY KEY)",
        "INSERT INTO acme_users VALUES ('alice')",
        *(f"ALTER TABLE {name} ADD COLUMN acme_tenant varchar(9) NOT NULL DEFAULT 'acme'" for name in extended),
        "CREATE INDEX acme_by_tenant ON store_events (acme_tenant)",
    )
    has_key = kind_of(url) != "sqlite"  # It cannot add one to a table.
    if has_key:
        await sql(url, "ALTER TABLE store_sessions ADD FOREIGN KEY (user_id) REFERENCES acme_users (id)")
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**KEY)
        for event in said("hi", state={"k": 1, "user:k": 2}), asks("q"):
            await service.append_event(session, event)
        await export_sessions(service, file := io.BytesIO())
        assert (await erase_user(service, user_id="alice"))["sessions"] == 1
        await import_sessions(service, io.BytesIO(file.getvalue()))
        assert (await compare_sessions(service, io.BytesIO(file.getvalue()))).differences == []
        if has_key:
            with pytest.raises(StoreError, match=r"(?i)foreign key"):
                await service.create_session(**KEY | {"user_id": "nobody"})
    assert await sql(url, "SELECT acme_tenant FROM store_events") == [("acme",)] * 2
    indexes = await on_connection(url, lambda connection: sa.inspect(connection).get_indexes("store_events"))
    assert "acme_by_tenant" in [index["name"] for index in indexes]


async def test_the_pages_policy_keeps_tenants_apart_also_in_tables_that_a_revision_adds(postgresql_url):
    url, roles = postgresql_url, [f"tenant_{uuid.uuid4().hex[:8]}" for _ in range(2)]
    [policy] = re.findall(r"```sql\n(.*?);\n```", (ROOT / "docs/moving-in.md").read_text("utf-8"), re.S)
    async with ColumnSessionService(url) as owner:
        await owner.prepare_tables()
    await at_revision(url, "0003")
    await sql(url, *(f"CREATE ROLE {role} LOGIN PASSWORD 'pw'" for role in roles))
    try:
        for name in WITH_APPS & await table_names(url):
            await sql(url, *policy.replace("store_sessions", name).split(";"))
        await sql(
            url,
            f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {', '.join(roles)}",
            "ALTER TABLE store_sessions ADD COLUMN acme_tenant text DEFAULT current_user",
        )
        async with ColumnSessionService(url) as owner:
            await owner.prepare_tables()
        for role, other in roles, roles[::-1]:
            async with ColumnSessionService(as_role(url, role)) as service:
                session = await service.create_session(**KEY | {"app_name": f"{role}_shop"}, state={"app:k": role})
                await service.append_event(session, said(role))
                assert await service.get_session(**KEY | {"app_name": f"{other}_shop"}) is None
        assert await sql(as_role(url, roles[0]), "SELECT acme_tenant FROM store_sessions") == [(roles[0],)]
        assert {name for (name,) in await sql(url, "SELECT tablename::text FROM pg_policies")} == WITH_APPS
    finally:
        await sql(url, f"DROP OWNED BY {', '.join(roles)} CASCADE", f"DROP ROLE {', '.join(roles)}")
