"""Sessions, events, state and interrupts."""

import sqlalchemy as sa
from alembic import op

from session_store.storage.ddl import ID, JSON, TEXT, WORD, create_index, create_table, key

revision = "0001"
down_revision = None

SESSION = ["app_name", "user_id", "session_id"]
STATE_OWNERS = {
    "store_session_states": SESSION,
    "store_user_states": SESSION[:2],
    "store_app_states": SESSION[:1],
}


def upgrade() -> None:
    create_table(
        "store_sessions",
        *key("app_name", "user_id", "id"),
        sa.Column("incarnation", sa.BigInteger, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("update_time", sa.Double, nullable=False),
        sa.Column("write_time", sa.Double, nullable=False),
    )
    for_paging = {"postgresql_where": sa.text("create_time >= '-Infinity'")}
    create_index("store_sessions_by_app", "store_sessions", ["app_name", "update_time", "user_id", "id"], **for_paging)
    create_index("store_sessions_by_user", "store_sessions", ["app_name", "user_id", "update_time", "id"], **for_paging)
    create_table(
        "store_events",
        *key(*SESSION),
        sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id", ID, nullable=False),
        sa.Column("invocation_id", TEXT, nullable=False),
        sa.Column("author", TEXT, nullable=False),
        sa.Column("branch", TEXT),
        sa.Column("timestamp", sa.Double, nullable=False),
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
        sa.Column("overflow", JSON),
    )
    create_index("store_events_by_id", "store_events", [*SESSION, "id"], unique=True)
    for table, owner in STATE_OWNERS.items():
        create_table(
            table,
            *key(*owner),
            sa.Column("name_hash", WORD, primary_key=True),
            sa.Column("name", TEXT, nullable=False),
            sa.Column("exact_name", TEXT),
            sa.Column("value", JSON, nullable=False),
            sa.Column("ordinal", sa.BigInteger, nullable=False),
            sa.Column("update_time", sa.Double),
        )
    create_table(
        "store_interrupts",
        *key(*SESSION),
        sa.Column("id_hash", WORD, primary_key=True),
        sa.Column("id", TEXT, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("node_path", TEXT),
        sa.Column("timestamp", sa.Double, nullable=False),
        sa.Column("asked_seq", sa.BigInteger, nullable=False),
        sa.Column("answered_seq", sa.BigInteger, nullable=False),
    )
    create_index("store_interrupts_by_age", "store_interrupts", ["answered_seq", "timestamp", *SESSION, "id_hash"])


def downgrade() -> None:
    for table in ("store_interrupts", *STATE_OWNERS, "store_events", "store_sessions"):
        op.drop_table(table, if_exists=True)
