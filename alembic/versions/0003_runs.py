"""Runs and their leases, and a record of which code each later revision works with."""

import sqlalchemy as sa
from alembic import op

from session_store.storage.ddl import TEXT, WORD, create_index, create_table, key

revision = "0003"
down_revision = "0002"

SESSION = ["app_name", "user_id", "session_id"]
# A running application deletes a session's runs with it, so it needs its rights on the new tables at once.
COPY_RIGHTS = """DO $$ DECLARE granted record; BEGIN
    FOR granted IN
        SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(pg_get_userbyid(grantee)) END AS role
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE pg_class.oid = to_regclass('store_sessions')
    LOOP
        EXECUTE 'GRANT ' || granted.privilege_type || ' ON store_runs, store_revisions TO ' || granted.role;
    END LOOP;
END $$"""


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
        "store_revisions",
        sa.Column("revision", WORD, primary_key=True),
        sa.Column("works_with", WORD, nullable=False),
    )
    op.execute("DELETE FROM store_revisions WHERE revision = '0003'")
    op.execute("INSERT INTO store_revisions VALUES ('0003', '0002')")
    if op.get_context().dialect.name == "postgresql":
        op.execute(COPY_RIGHTS)


def downgrade() -> None:
    for table in ("store_revisions", "store_runs"):
        op.drop_table(table, if_exists=True)
