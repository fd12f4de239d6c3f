"""Runs, the ids of encryption keys, attachments, and a record of which code each later revision works with."""

import sqlalchemy as sa
from alembic import op

from session_store.storage.ddl import BYTES, TEXT, WORD, create_index, create_table, key

revision = "0003"
down_revision = "0002"

SESSION = ["app_name", "user_id", "session_id"]


def upgrade() -> None:
    create_table(
        "store_runs",
        *key(*SESSION),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("session_origin", sa.BigInteger, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("status", WORD, nullable=False),
        sa.Column("invocation_id", TEXT),
        sa.Column("holder", sa.BigInteger, nullable=False),
        sa.Column("lease_until", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("cancel_requested", sa.Integer, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("end_time", sa.Double),
        sa.Column("start_seq", sa.BigInteger, nullable=False),
        sa.Column("end_seq", sa.BigInteger),
        sa.Column("error", TEXT),
    )
    create_index("store_runs_by_status", "store_runs", ["status", "create_time", *SESSION, "number"])
    create_table(
        "store_keys", sa.Column("id", WORD, primary_key=True), sa.Column("retired", sa.Integer, nullable=False)
    )
    create_table(
        "store_attachments",
        *key(*SESSION, "name"),
        sa.Column("piece", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("key_id", WORD, nullable=False),
        sa.Column("data", BYTES, nullable=False),
    )
    create_table(
        "store_revisions",
        sa.Column("revision", WORD, primary_key=True),
        sa.Column("works_with", WORD, nullable=False),
    )
    op.execute("DELETE FROM store_revisions WHERE revision = '0003'")
    op.execute("INSERT INTO store_revisions VALUES ('0003', '0002')")


def downgrade() -> None:
    for table in ("store_revisions", "store_attachments", "store_keys", "store_runs"):
        op.drop_table(table, if_exists=True)
