"""What differs between databases, with a default for each point. A database's subclass overrides what does not fit."""

import datetime
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.database.lookups import KeyScan
from session_store.database.transaction import Row, Statement

# At most 128 characters, which is MySQL's limit.
FENCE_MESSAGE = (
    "These sessions moved to the store_ tables. Use ColumnSessionService, or run: session-store rollback URL"
)
WRITES = ("INSERT", "UPDATE", "DELETE")
INDEX_NAME = "store_legacy_events_by_session"
INDEX_COLUMNS = "app_name, user_id, session_id, id"

# The type of a column, as SQLAlchemy reflects it.
ColumnType = Any


class ServerZone(NamedTuple):
    """A time zone as the server names it, and its offsets from UTC in seconds."""

    name: str
    in_january: int
    in_july: int


def midwinter_and_midsummer() -> dict[str, datetime.datetime]:
    year = datetime.date.today().year
    return {"january": datetime.datetime(year, 1, 15), "july": datetime.datetime(year, 7, 15)}


async def run_ddl(database: Database, statement: str, mode: Mode) -> None:
    await database.connected(lambda connection: connection.exec_driver_sql(statement), mode)


class Dialect:
    name: ClassVar[str]
    # In the command's own process. With two, the server works on one batch while Python decodes the other.
    batches_at_once: ClassVar[int] = 2
    most_jobs_by_default: ClassVar[int] = 4

    def lock_phase(self, connection: sa.Connection, prefix: str) -> None:
        """Waits for every open write that has read the phase. By default, updating the phase's row already does."""

    def schema_of(self, connection: sa.Connection, prefix: str, table: str) -> str | None:
        """Where the table is found, if the database has schemas."""
        return None

    # Run before reading whole tables. It lifts timeouts, and makes a query fail if row-level security would filter it.
    see_every_row: ClassVar[Statement | None] = None

    def server_zones(self, connection: sa.Connection, prefix: str) -> list[ServerZone]:
        """The zones in which the server may have told the old application the time. SQLite's clock is always UTC."""
        return []

    # A connection that a caller has lent to Alembic

    # Gives the same row on two connections only if they reach the same database. No row if no other can reach it.
    identity: ClassVar[sa.TextClause]

    def has_uncommitted_writes(self, connection: sa.Connection) -> bool:
        """False where each DDL statement of a migration would commit them anyway."""
        return False

    def usual_schema(self, connection: sa.Connection) -> str | None:
        """The schema in which the connection finds or would create session tables, if the database has schemas."""
        return None

    # Dropping ADK's tables

    def dropping(self, prefix: str, tables: Sequence[str]) -> list[str]:
        """Drops the tables even if a team's views or foreign keys depend on them."""
        return [f"DROP TABLE IF EXISTS {prefix}{table}" for table in tables]

    create_view: ClassVar[str] = "CREATE VIEW"

    # The fence

    # Run before and after our own writes to ADK's tables, so that the triggers let them through.
    open_fence: ClassVar[Statement]
    close_fence: ClassVar[Statement | None] = None

    def fence_triggers(self, prefix: str, table: str) -> dict[str, str]:
        """The statement that creates each trigger, by the trigger's name."""
        names = {write: f"store_fence_{table}_{write.lower()}" for write in WRITES}
        return {
            name: f"CREATE TRIGGER {name} BEFORE {write} ON {table} {self._fence_trigger_body()}"
            for write, name in names.items()
        }

    def partitions(self, connection: sa.Connection, prefix: str, table: str) -> list[str]:
        """The full names of the partitions that a statement can write to without firing the table's triggers."""
        return []

    def fencing(self, connection: sa.Connection, prefix: str, tables: Sequence[str], creating: list[str]) -> list[str]:
        """Wraps the `creating` statements in those that switch the triggers on, for all tables at the same moment."""
        return creating

    def fence_can_do_without(self, statement: str, error: sa.exc.DBAPIError) -> bool:
        return False

    def after_failed_fencing(self, connection: sa.Connection) -> None:
        """Frees the locks that rolling the transaction back would not."""

    def fence_is_on(self, connection: sa.Connection, prefix: str) -> bool:
        return True

    def switch_fence_off(self, connection: sa.Connection, prefix: str) -> bool:
        """Makes the triggers let every write through. False if they can only be dropped."""
        return False

    def why_fence_triggers_fail(self, connection: sa.Connection, prefix: str) -> str | None:
        """For triggers that are there, and must be made again all the same. Changes nothing."""
        return None

    def can_see_triggers(self, connection: sa.Connection) -> bool:
        return True

    def _fence_trigger_body(self) -> str:
        raise NotImplementedError

    def existing_triggers(self, connection: sa.Connection, prefix: str, table: str) -> set[str]:
        raise NotImplementedError

    def drop_trigger(self, prefix: str, table: str, name: str) -> str:
        return f"DROP TRIGGER {name}"

    def clean_up_fence(self, connection: sa.Connection, prefix: str) -> None:
        """Drops what is left of the fence once the tables' own triggers are gone."""

    # Finding one session's events

    # Whether `index_events` fills `store_legacy_event_keys` in place of building an index.
    lists_event_keys: ClassVar[bool] = False

    def is_indexed(self, connection: sa.Connection, prefix: str) -> bool:
        """Whether an index of `events` begins with the session's key."""
        found = sa.inspect(connection)
        whole = [
            index for index in found.get_indexes("events") if "sqlite_where" not in index.get("dialect_options", {})
        ]
        indexes: list[Any] = [each["column_names"] for each in whole]
        indexes.append(found.get_pk_constraint("events")["constrained_columns"])
        return any(set(columns[:3]) == {"app_name", "user_id", "session_id"} for columns in indexes)

    def indexing(self, connection: sa.Connection, prefix: str) -> list[str]:
        """The DDL that makes a session's events quick to find. It must not hold up the old application's writers."""
        return [f"CREATE INDEX {INDEX_NAME} ON {prefix}events ({INDEX_COLUMNS})"]

    def dropping_unfinished_indexes(self, connection: sa.Connection, prefix: str) -> list[str]:
        """The DDL that removes what an interrupted `index_events` has left."""
        return []

    async def index_events(self, database: Database) -> None:
        def build(connection: sa.Connection) -> None:
            for statement in self.indexing(connection, database.prefix):
                connection.exec_driver_sql(statement)

        await database.connected(build, Mode.AUTOCOMMIT)

    async def drop_unfinished_indexes(self, database: Database) -> None:
        pass

    async def drop_index(self, database: Database) -> None:
        """Undoes `index_events`, where the database allows that."""

    async def stop_listing_keys(self, database: Database) -> None:
        """Empties `store_legacy_event_keys`, and drops the triggers that fill it."""

    async def unlisted_events(self, database: Database) -> Sequence[Row]:
        """The key of an event that `store_legacy_event_keys` lacks, if there is one."""
        return []

    # The order in which events were stored

    # Whether `stored_order` is the order of writing. If not, events are sorted by time, and it only settles ties.
    stored_order_is_exact: ClassVar[bool] = False
    # Whether it says anything about events with the same time.
    stored_order_settles_ties: ClassVar[bool] = True

    def stored_order_columns(self) -> list[sa.ColumnElement[Any]]:
        """What `stored_order` needs of a row, besides `timestamp` and `id`."""
        return []

    def stored_order(self, row: Row) -> Any:
        """A sort key that comes as near to the order of writing as the database allows."""
        return str(row.timestamp), row.id

    # Noticing changes

    fingerprints_at_once: ClassVar[int] = 1000

    def fingerprints(self, source: Any, table: sa.Table, owner: list[sa.Label[Any]]) -> KeyScan:
        """A scan that gives a checksum of each owner's rows in `table`. Any write to those rows changes it."""
        summed = sa.func.sum(self._fingerprint_of_row(table)).label("fingerprint")
        select = sa.select(*owner, sa.func.count().label("row_count"), summed).select_from(source)
        return KeyScan(select.group_by(*(column.element for column in owner)), owner, self.name)

    def write_mark(self, connection: sa.Connection) -> object:
        """A value that is equal in two calls only if no row changed in between. The default is never equal."""
        return object()

    def _fingerprint_of_row(self, table: sa.Table) -> sa.ColumnElement[Any]:
        raise NotImplementedError

    # Keys

    # Whether `alice` and `Alice` may be one key in ADK's tables. In ours they never are.
    case_insensitive_keys: ClassVar[bool] = False

    def compares_with_text(self, column: ColumnType) -> bool:
        return True

    # Values

    # Whether a text column may hold bytes that are not UTF-8.
    stores_invalid_text: ClassVar[bool] = False

    def unparsed(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        """Selects the column as raw text or bytes. If the driver parsed it, one bad value would fail the query."""
        return column

    def size_of(self, column: sa.Column[Any]) -> sa.ColumnElement[Any]:
        return sa.func.length(column)

    def narrow_columns(self, connection: sa.Connection) -> dict[tuple[str, str], str]:
        """By table and column, the character sets that lack some characters, where each column has its own."""
        return {}

    def can_hold(self, character_set: str, text: str) -> bool:
        return True

    def declared_length(self, column: ColumnType) -> int | None:
        """The n of `VARCHAR(n)`, if the database enforces it."""
        return getattr(column, "length", None)

    def capacity(self, column: ColumnType) -> int | None:
        """The longest value that the column holds. None if there is no limit to speak of."""
        return self.declared_length(column)

    def keeps_whole_seconds(self, column: ColumnType) -> bool:
        return False

    def time_value(self, moment: datetime.datetime, column: ColumnType) -> Any:
        """What to give the driver for a column of dates and times."""
        if self.keeps_whole_seconds(column):
            moment = moment.replace(microsecond=0)
        return moment if getattr(column, "timezone", False) else moment.replace(tzinfo=None)
