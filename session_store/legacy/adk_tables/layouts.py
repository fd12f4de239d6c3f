"""Recognises ADK's tables by their columns. ADK never alters a table, so any release may run on an older layout."""

from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database, Mode
from session_store.errors import UpgradeError
from session_store.legacy.dialects import Dialect, dialect_named
from session_store.legacy.dialects.base import ServerZone

SESSION_KEY = ("app_name", "user_id", "session_id")
# ADK's first layout, v0, has a column for each field and pickles `actions`. v1 has one JSON column, `event_data`.
V0_JSON = (
    "content",
    "grounding_metadata",
    "custom_metadata",
    "usage_metadata",
    "citation_metadata",
    "input_transcription",
    "output_transcription",
)
V0_TEXT = ("author", "branch", "error_code", "error_message")
V0_FLAGS = ("partial", "turn_complete", "interrupted")
TOOL_IDS = "long_running_tool_ids_json"
METADATA_TABLE = "adk_internal_metadata"

# The columns that every layout has. The tables are in the order in which they can be dropped.
_REQUIRED = {
    "events": (*SESSION_KEY, "id", "invocation_id", "timestamp"),
    "sessions": ("app_name", "user_id", "id", "state", "create_time", "update_time"),
    "user_states": ("app_name", "user_id", "state", "update_time"),
    "app_states": ("app_name", "state", "update_time"),
}
TABLE_NAMES = tuple(_REQUIRED)
PRIMARY_KEYS = {table: {"id", *SESSION_KEY}.intersection(columns) for table, columns in _REQUIRED.items()}
_V0 = ("actions", *V0_JSON, *V0_TEXT, *V0_FLAGS, TOOL_IDS)
_OLDEST_READER_BY_COLUMN = {"input_transcription": "1.19.0", "usage_metadata": "1.17.0", "custom_metadata": "1.14.0"}


@dataclass(frozen=True, eq=False)
class Layout:
    """ADK's tables as one database has them."""

    dialect: Dialect
    # The type of each column, by table.
    columns: dict[str, dict[str, Any]] = field(repr=False)
    # The primary key of `events`, in the order of its index. None if a team has changed its columns.
    event_key: tuple[str, ...] | None
    # Whether one session's events can be found without reading the whole table.
    indexed: bool
    # The PostgreSQL schema that the tables are in.
    schema: str | None = None
    # The zones of the server's clock, other than UTC. ADK up to 1.23 took a session's `create_time` from that clock.
    server_zones: tuple[ServerZone, ...] = ()
    # By table and column, the character sets that lack some characters.
    narrow_columns: dict[tuple[str, str], str] = field(default_factory=dict, repr=False)

    @property
    def pickled(self) -> bool:
        return "actions" in self.columns["events"]

    @property
    def has_event_data(self) -> bool:
        return "event_data" in self.columns["events"]

    @property
    def epoch_times(self) -> bool:
        return isinstance(self.columns["events"]["timestamp"], sa.Float)

    @property
    def payload_columns(self) -> list[str]:
        known = (*(_V0 if self.pickled else ()), "event_data")
        return [name for name in known if name in self.columns["events"]]

    @property
    def name(self) -> str:
        if not self.pickled:
            return "sqlite-service" if self.epoch_times else "v1"
        count = len(_REQUIRED["events"]) + len(self.payload_columns) - self.has_event_data
        return f"v0-{count}" + ("+v1" if self.has_event_data else "")

    @property
    def oldest_reader(self) -> str:
        if not self.pickled:
            return "1.19.0" if self.epoch_times else "1.22.0"
        return next((v for name, v in _OLDEST_READER_BY_COLUMN.items() if name in self.columns["events"]), "1.0.0")

    @property
    def added_columns(self) -> list[str]:
        """The columns that the application's team added to ADK's tables."""
        return [
            f"{table}.{name}"
            for table, columns in self.columns.items()
            for name in columns
            if name not in _REQUIRED[table] and not (table == "events" and name in self.payload_columns)
        ]


def require_text_keys(layout: Layout) -> None:
    """Refuses a key column whose type a team has changed to one that cannot be compared with our ids."""
    for table, columns in layout.columns.items():
        for name in ("id", *SESSION_KEY):
            if name in _REQUIRED[table] and not layout.dialect.compares_with_text(columns[name]):
                raise UpgradeError(
                    f"The column {table}.{name} is of type {columns[name]}, where ADK has text. "
                    "Change it to varchar, and repeat the command."
                )


def check_fit(layout: Layout, table: str, key: tuple[str, ...], values: dict[str, Any]) -> None:
    """Refuses a value that does not fit its column. Left to itself, MySQL may truncate it silently."""
    for name, value in values.items():
        character_set = layout.narrow_columns.get((table, name))
        if character_set and isinstance(value, str) and not layout.dialect.can_hold(character_set, value):
            raise UpgradeError(
                f"ADK's column {table}.{name} is {character_set}, which lacks a character of {tuple(key)!r}. "
                "Convert ADK's tables to utf8mb4, or export and delete that data, and try again."
            )
        limit = layout.dialect.capacity(layout.columns[table][name])
        if limit and isinstance(value, str | bytes) and len(value) > limit:
            raise UpgradeError(
                f"ADK's column {table}.{name} holds {limit:,} characters, but {tuple(key)!r} needs {len(value):,}. "
                "Widen the column, or leave that data out."
            )


async def find_layout(database: Database) -> Layout | None:
    return await database.connected(
        lambda connection: layout_on(connection, database.schema, database.prefix), Mode.STATEMENT
    )


def layout_on(connection: sa.Connection, schema: str | None, prefix: str) -> Layout | None:
    found = sa.inspect(connection)
    columns = {}
    for table, required in _REQUIRED.items():
        if not found.has_table(table, schema):
            return None
        columns[table] = {column["name"]: column["type"] for column in found.get_columns(table, schema)}
        if not columns[table].keys() >= set(required):
            return None
    if not columns["events"].keys() & {"actions", "event_data"}:
        return None
    key = found.get_pk_constraint("events", schema)["constrained_columns"]
    dialect = dialect_named(connection.dialect.name)
    zones = dict.fromkeys(dialect.server_zones(connection, prefix))
    return Layout(
        dialect=dialect,
        columns=columns,
        event_key=tuple(key) if set(key) == {"id", *SESSION_KEY} else None,
        indexed=dialect.is_indexed(connection, prefix),
        schema=dialect.schema_of(connection, prefix, "events"),
        server_zones=tuple(zone for zone in zones if zone.in_january or zone.in_july),
        narrow_columns=dialect.narrow_columns(connection),
    )
