"""docs/alembic.md and docs/own-tables.md: a team's own Alembic project, and Alembic on the store's revisions."""

from pathlib import Path

import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from google.adk.events import Event

import session_store
from session_store import own_alembic, own_tables
from tests.released.shell import database_of_1x, python, report, sqlite

ENV = """
import sqlalchemy as sa
from alembic import context
from session_store.own_alembic import {hook}

with sa.create_engine("{url}").connect() as connection:
    theirs = sa.MetaData()
    theirs.reflect(connection, only=["sessions", "events", "app_states", "user_states"])
    connection.commit()
    context.configure(connection=connection, target_metadata=theirs, {hook}={hook})
    with context.begin_transaction():
        context.run_migrations()
"""
REVISION = """
from session_store.own_alembic import run_command

revision, down_revision = "a1", None

def upgrade():
    run_command("upgrade", "--legacy-timezone", "UTC", "--adk-version", "1.14")

def downgrade():
    run_command("rollback", url="{url}")
"""


def in_their_pipeline():
    url, _ = database_of_1x("pipeline.db")
    Path("migrations/versions").mkdir(parents=True)
    Path("alembic.ini").write_text("[alembic]\nscript_location = migrations\n")
    Path("migrations/versions/a1.py").write_text(REVISION.format(url=url))
    for hook in ("include_object", "include_name"):
        Path("migrations/env.py").write_text(ENV.format(url=url, hook=hook))
        python("-m alembic upgrade head")
        python("-m alembic check")
    assert report(f"status {url}")["phase"] == "finished"
    assert "FAILED" in python("-m alembic upgrade head --sql", status=255)  # Alembic's answer to a CommandError.
    python("-m alembic downgrade base")
    assert report(f"status {url}")["phase"] == "rolled_back"

    assert own_alembic.include_name(name="store_orders", type_="table", parent_names={})
    table = sa.Table("store_events", sa.MetaData())
    assert not own_alembic.include_object(item=table, name=table.name, type_="table", reflected=True, compare_to=None)


def on_the_stores_revisions():
    url, _ = database_of_1x("checkout.db")
    alembic = f"-m alembic -c {Path(session_store.__file__).parents[1] / 'alembic.ini'}"
    options = (
        "legacy-timezone=UTC force-timezone=true adk-version=1.14 set-aside=true jobs=1 max-events-per-second=9999"
    )
    python(f"{alembic} -x url={url} -x live=true -x {options.replace(' ', ' -x ')} upgrade head")
    assert report(f"status {url}")["phase"] == "live"
    python(f"{alembic} -x recopy=true upgrade head", variables={"SESSION_STORE_URL": url})
    assert report(f"status {url}")["phase"] == "finished"
    python(f"{alembic} -x url={url} -x force=true downgrade base")
    assert sqlite("checkout.db", "SELECT name FROM sqlite_master WHERE name = 'store_events'") == []


def on_their_own_table():
    with sa.create_engine("sqlite://").begin() as connection:
        connection.exec_driver_sql("CREATE TABLE events (id TEXT, author TEXT)")
        op = Operations(MigrationContext.configure(connection))
        op.add_workflow_columns("events", schema="main")
        events = sa.Table("events", sa.MetaData(), autoload_with=connection)
        assert events.columns.keys() == ["id", "author", *own_tables.COLUMNS]

        event = Event(author="pay", output=0, route="done", node_path="shop@1/pay@1", isolation_scope="task")
        columns = own_tables.to_columns(event=event, stored={"id", "author"})
        connection.execute(events.insert().values(id=event.id, author=event.author, **columns))
        row = connection.execute(events.select()).one()
        columns = {name: getattr(row, name) for name in own_tables.COLUMNS}
        assert own_tables.from_columns(columns=columns, id=row.id, author=row.author) == event

        op.drop_workflow_columns("events", schema="main")
        assert [column["name"] for column in sa.inspect(connection).get_columns("events")] == ["id", "author"]


in_their_pipeline()
on_the_stores_revisions()
on_their_own_table()
