"""The records of a move from ADK's own tables."""

import sqlalchemy as sa
from alembic import op

from session_store.storage.ddl import ID, JSON, TEXT, WORD, create_table, key

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    create_table(
        "store_upgrade",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("phase", WORD, nullable=False),
        sa.Column("timezone", TEXT),
        sa.Column("adk_version", WORD),
        sa.Column("keys_listed", sa.Integer, nullable=False),
        sa.Column("through_fence", sa.Integer, nullable=False),
    )
    create_table("store_legacy_event_keys", *key("app_name", "user_id", "session_id", "id"))
    create_table(
        "store_legacy_sessions",
        *key("app_name", "user_id", "session_id"),
        sa.Column("old_create_time", TEXT, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("last_event_id", ID),
        sa.Column("order_checksum", sa.BigInteger, nullable=False),
    )
    create_table(
        "store_legacy_mirrors",
        *key("app_name", "user_id", "session_id", "id"),
        sa.Column("adk_version", WORD, nullable=False),
    )
    create_table(
        "store_legacy_set_aside",
        sa.Column("row_hash", WORD, primary_key=True),
        sa.Column("table_name", WORD, nullable=False),
        sa.Column("row_key", JSON, nullable=False),
        sa.Column("reason", TEXT, nullable=False),
        sa.Column("replaced_state", TEXT),
    )


def downgrade() -> None:
    for table in ("legacy_set_aside", "legacy_mirrors", "legacy_sessions", "legacy_event_keys", "upgrade"):
        op.drop_table(f"store_{table}", if_exists=True)
