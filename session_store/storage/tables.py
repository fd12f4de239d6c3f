"""The current schema. The revisions in `alembic/versions` build it, and a test compares the two."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

from session_store.events.ids import MAX_ID_BYTES

HEAD_REVISION = "0004"
VERSION_TABLE = "store_alembic_version"


class _PostgresJson(sa.types.UserDefinedType[str]):
    """`json` keeps its text as given; `jsonb` would refuse NUL, reorder keys and rewrite numbers."""

    cache_ok = True

    def get_col_spec(self, **kw: Any) -> str:
        return "JSON"

    def column_expression(self, colexpr: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
        return sa.cast(colexpr, sa.Text)


class _MySqlId(sa.TypeDecorator[str]):
    """Bytes compare exactly, whatever the database's collation."""

    impl = mysql.VARBINARY(MAX_ID_BYTES)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> Any:
        return None if value is None else value.encode()

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> str | None:
        return None if value is None else bytes(value).decode()


_MYSQL = ("mysql", "mariadb")
ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql").with_variant(_MySqlId(), *_MYSQL)
TEXT = sa.Text().with_variant(mysql.LONGTEXT(), *_MYSQL)
JSON = TEXT.with_variant(_PostgresJson(), "postgresql")
WORD = sa.String(32)
BYTES = sa.LargeBinary().with_variant(mysql.LONGBLOB(), *_MYSQL)
# Seconds since the epoch, as ADK has them: a timestamp type would round.
EPOCH: sa.Double[float] = sa.Double(asdecimal=False)
# The condition of the two indexes by time. Every session meets it, but only paging states it. PostgreSQL would
# otherwise use those indexes to look up one session, and read all sessions of its user.
FOR_PAGING = sa.text("create_time >= '-Infinity'")

metadata = sa.MetaData()


def _table(name: str, *items: sa.schema.SchemaItem) -> sa.Table:
    options = {"engine": "InnoDB", "charset": "utf8mb4", "collate": "utf8mb4_bin"}
    for_mysql: dict[str, Any] = {f"{d}_{option}": value for d in _MYSQL for option, value in options.items()}
    return sa.Table(name, metadata, *items, **for_mysql)


def _key(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, ID, primary_key=True) for name in names]


def _state_table(name: str, *owner: str) -> sa.Table:
    """One row for each key, so that a delta is written without reading the rest of the state."""
    return _table(
        name,
        *_key(*owner),
        sa.Column("name_hash", WORD, primary_key=True),
        sa.Column("name", TEXT, nullable=False),
        # The name as a JSON string, if `name` cannot hold it.
        sa.Column("exact_name", TEXT),
        sa.Column("value", JSON, nullable=False),
        sa.Column("ordinal", sa.BigInteger, nullable=False),
        # NULL while the value is the one copied from ADK's tables.
        sa.Column("update_time", EPOCH),
    )


sessions = _table(
    "store_sessions",
    *_key("app_name", "user_id", "id"),
    # Holds `SessionVersion.origin` and `SessionVersion.checksum`.
    sa.Column("incarnation", sa.BigInteger, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("create_time", EPOCH, nullable=False),
    # The last event's timestamp.
    sa.Column("update_time", EPOCH, nullable=False),
    # The time of the last append by the database's clock, which is the same for all hosts.
    sa.Column("write_time", EPOCH, nullable=False),
    # Until then somebody follows the session, so writers say when it changes, and store what they stream.
    sa.Column("followed_until", EPOCH),
    sa.Index("store_sessions_by_app", "app_name", "update_time", "user_id", "id", postgresql_where=FOR_PAGING),
    sa.Index("store_sessions_by_user", "app_name", "user_id", "update_time", "id", postgresql_where=FOR_PAGING),
)

events = _table(
    "store_events",
    *_key("app_name", "user_id", "session_id"),
    sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("id", ID, nullable=False),
    sa.Column("invocation_id", TEXT, nullable=False),
    sa.Column("author", TEXT, nullable=False),
    sa.Column("branch", TEXT),
    sa.Column("timestamp", EPOCH, nullable=False),
    sa.Column("node_info", JSON),
    sa.Column("node_path", TEXT),
    sa.Column("output", JSON),
    sa.Column("route", JSON),
    sa.Column("isolation_scope", TEXT),
    sa.Column("content", JSON),
    sa.Column("actions", JSON),
    sa.Column("long_running_tool_ids", JSON),
    sa.Column("error_code", TEXT),
    sa.Column("error_message", TEXT),
    # Every other field, and the exact form of a text that its column cannot hold.
    sa.Column("overflow", JSON),
    sa.Index("store_events_by_id", "app_name", "user_id", "session_id", "id", unique=True),
)

session_states = _state_table("store_session_states", "app_name", "user_id", "session_id")
user_states = _state_table("store_user_states", "app_name", "user_id")
app_states = _state_table("store_app_states", "app_name")

interrupts = _table(
    "store_interrupts",
    *_key("app_name", "user_id", "session_id"),
    sa.Column("id_hash", WORD, primary_key=True),
    sa.Column("id", TEXT, nullable=False),
    sa.Column("kind", WORD, nullable=False),
    sa.Column("node_path", TEXT),
    sa.Column("timestamp", EPOCH, nullable=False),
    sa.Column("asked_seq", sa.BigInteger, nullable=False),
    # 0 while it is open.
    sa.Column("answered_seq", sa.BigInteger, nullable=False),
    sa.Index("store_interrupts_by_age", "answered_seq", "timestamp", "app_name", "user_id", "session_id", "id_hash"),
)

_DECISION = ("app_name", "user_id", "session_id", "answered_seq", "id_hash")
# As FOR_PAGING, for the indexes of decisions.
FOR_THE_RECORD = sa.text("asked_seq > 0")
# Each answer or dismissal that an interrupt has had. It is derived from the events, which hold what was said.
decisions = _table(
    "store_decisions",
    *_key("app_name", "user_id", "session_id"),
    sa.Column("answered_seq", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("id_hash", WORD, primary_key=True),
    sa.Column("asked_seq", sa.BigInteger, nullable=False),
    sa.Column("kind", WORD, nullable=False),
    sa.Column("node_path", TEXT),
    # The timestamps of the question's event, and of the answer's.
    sa.Column("timestamp", EPOCH, nullable=False),
    sa.Column("answer_time", EPOCH, nullable=False),
    # A digest of `answered_by`. In an encrypted store it takes the key to compute it.
    sa.Column("approver", WORD),
    sa.Column("rewound", sa.Integer, nullable=False),
    sa.Index("store_decisions_by_time", "answer_time", *_DECISION, postgresql_where=FOR_THE_RECORD),
    sa.Index("store_decisions_by_app", "app_name", "answer_time", *_DECISION[1:], postgresql_where=FOR_THE_RECORD),
    sa.Index("store_decisions_by_approver", "approver", "answer_time", *_DECISION, postgresql_where=FOR_THE_RECORD),
)

runs = _table(
    "store_runs",
    *_key("app_name", "user_id", "session_id"),
    # Counted for each session, in the order of arrival.
    sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    # Only written: a process of 0.2.0 deletes runs in which this is not their session's `SessionVersion.origin`.
    sa.Column("session_origin", sa.BigInteger, nullable=False),
    sa.Column("kind", WORD, nullable=False),
    sa.Column("status", WORD, nullable=False),
    sa.Column("invocation_id", TEXT),
    # A random number of the attempt that has the lease, or 0.
    sa.Column("holder", sa.BigInteger, nullable=False),
    # This and the other times are by the database's clock.
    sa.Column("lease_until", EPOCH, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("cancel_requested", sa.Integer, nullable=False),
    sa.Column("create_time", EPOCH, nullable=False),
    sa.Column("end_time", EPOCH),
    # The session's `seq` when the run began (or arrived, while it waits), and when it ended.
    sa.Column("start_seq", sa.BigInteger, nullable=False),
    sa.Column("end_seq", sa.BigInteger),
    sa.Column("error", TEXT),
    sa.Index("store_runs_by_status", "status", "create_time", "app_name", "user_id", "session_id", "number"),
)

_IS_DUE_SOMETIME = sa.text("due_time IS NOT NULL")
# What runs need beside their row. `storage.runs.journal_rows` names the parts.
journal = _table(
    "store_journal",
    *_key("app_name", "user_id", "session_id", "part"),
    sa.Column("run", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("data", TEXT, nullable=False),
    # For a question's row: when to announce it, or to give its deadline's answer. By the database's clock.
    sa.Column("due_time", EPOCH),
    sa.Index(
        "store_journal_by_due_time",
        *("app_name", "due_time", "user_id", "session_id", "part"),
        postgresql_where=_IS_DUE_SOMETIME,
        sqlite_where=_IS_DUE_SOMETIME,
    ),
)

# Empty in a store that is not encrypted. It holds no key, only ids.
keys = _table(
    "store_keys",
    sa.Column("id", WORD, primary_key=True),
    # Set by `rekey`: nothing more is written with this key.
    sa.Column("retired", sa.Integer, nullable=False),
)

attachments = _table(
    "store_attachments",
    *_key("app_name", "user_id", "session_id", "name"),
    sa.Column("piece", sa.Integer, primary_key=True, autoincrement=False),
    # "clear" if the piece is not encrypted.
    sa.Column("key_id", WORD, nullable=False),
    sa.Column("data", BYTES, nullable=False),
)

# The tables whose rows belong to one session. They are deleted with it, and are on its shard.
OF_A_SESSION = (runs, journal, events, session_states, interrupts, decisions, attachments)

# Sessions that `prune` has deleted, until it has deleted their files in the artifact service too.
files_to_delete = _table(
    "store_files_to_delete",
    *_key("app_name", "user_id", "session_id"),
    # The deleted session's `SessionVersion.origin`, which tells it from a later session with the same id.
    sa.Column("session_origin", sa.BigInteger, nullable=False),
)

# Each Alembic revision from 0003 on adds a row. Code whose own head is at least `works_with` may start on it.
revisions = _table(
    "store_revisions",
    sa.Column("revision", WORD, primary_key=True),
    sa.Column("works_with", WORD, nullable=False),
)

# At most one row, and none in a database that never had ADK's tables.
upgrade = _table(
    "store_upgrade",
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("phase", WORD, nullable=False),
    sa.Column("timezone", TEXT),
    sa.Column("adk_version", WORD),
    # SQLite only: whether `store_legacy_event_keys` is complete, and whether this transaction may pass the fence.
    sa.Column("keys_listed", sa.Integer, nullable=False),
    sa.Column("through_fence", sa.Integer, nullable=False),
)

# For each session, up to which event our tables and ADK's hold the same.
legacy_sessions = _table(
    "store_legacy_sessions",
    *_key("app_name", "user_id", "session_id"),
    sa.Column("old_create_time", TEXT, nullable=False),
    sa.Column("seq", sa.BigInteger, nullable=False),
    sa.Column("last_event_id", ID),
    sa.Column("order_checksum", sa.BigInteger, nullable=False),
)

# On SQLite, stands in for an index on ADK's `events`: building one would hold up every writer until it is done.
legacy_event_keys = _table("store_legacy_event_keys", *_key("app_name", "user_id", "session_id", "id"))

# Rows of ADK's `events` that this package wrote, and the release it wrote them for.
legacy_mirrors = _table(
    "store_legacy_mirrors",
    *_key("app_name", "user_id", "session_id", "id"),
    sa.Column("adk_version", WORD, nullable=False),
)

# The tables that tie a session to its copy in ADK's tables.
OF_A_COPY = (legacy_sessions, legacy_mirrors)

# Unreadable rows of ADK's tables that an operator chose to go on without.
legacy_set_aside = _table(
    "store_legacy_set_aside",
    sa.Column("row_hash", WORD, primary_key=True),
    sa.Column("table_name", WORD, nullable=False),
    sa.Column("row_key", JSON, nullable=False),
    sa.Column("reason", TEXT, nullable=False),
    # The text of an unreadable state, once a mirror has taken its place.
    sa.Column("replaced_state", TEXT),
)
