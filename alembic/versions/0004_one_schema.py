"""Adds the journal, the record of decisions, a session's time of being followed, and files that are yet to delete.

Also mends what 0.1.0 left behind: runs without a session, and MySQL triggers that cannot be switched off.
"""

import sqlalchemy as sa
from alembic import op

from session_store.errors import SchemaError
from session_store.storage.ddl import TEXT, WORD, create_index, create_table, key

revision = "0004"
down_revision = "0003"

# 0.1.0 knew of no runs, so it left their rows behind when it deleted a session.
ORPHANED_RUNS = """FROM store_runs WHERE NOT EXISTS (
        SELECT 1 FROM store_sessions s
        WHERE s.app_name = store_runs.app_name AND s.user_id = store_runs.user_id AND s.id = store_runs.session_id
          AND (s.incarnation >> 32) = store_runs.session_origin)"""
FENCE_TRIGGERS = sa.text("""
    SELECT trigger_name, event_manipulation, event_object_table, action_statement FROM information_schema.triggers
    WHERE event_object_schema = DATABASE() AND LOCATE('store_fence_', trigger_name) = 1""")
FENCE = """FOR EACH ROW
    IF (CASE WHEN @session_store_through_fence IS NULL
        THEN NOT EXISTS (SELECT 1 FROM store_upgrade WHERE through_fence = 1) END)
    THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT =
        'These sessions moved to the store_ tables. Use ColumnSessionService, or run: session-store rollback URL';
    END IF"""
# Only each interrupt's last answer. The others are found by reading the events, which may need keys.
KNOWN_DECISIONS = """INSERT INTO store_decisions
    SELECT i.app_name, i.user_id, i.session_id, answered_seq, id_hash, asked_seq, kind, i.node_path, i.timestamp,
        e.timestamp, NULL, 0
    FROM store_interrupts i JOIN store_events e
        ON e.app_name = i.app_name AND e.user_id = i.user_id AND e.session_id = i.session_id AND e.seq = answered_seq
    WHERE answered_seq > 0"""
MEANWHILE = "_meanwhile"
NO_SUCH_TRIGGER, ACCESS_DENIED = 1360, 1227


def upgrade() -> None:
    if op.get_context().dialect.name == "postgresql" and not op.get_context().as_sql:
        require_ownership()
    create_table(
        "store_journal",
        *key("app_name", "user_id", "session_id", "part"),
        sa.Column("run", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("position", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("data", TEXT, nullable=False),
        sa.Column("due_time", sa.Double),
    )
    is_due = sa.text("due_time IS NOT NULL")
    by_due_time = ["app_name", "due_time", "user_id", "session_id", "part"]
    create_index(
        "store_journal_by_due_time", "store_journal", by_due_time, postgresql_where=is_due, sqlite_where=is_due
    )
    create_decisions()
    create_table(
        "store_files_to_delete",
        *key("app_name", "user_id", "session_id"),
        sa.Column("session_origin", sa.BigInteger, nullable=False),
    )
    if op.get_context().dialect.name == "postgresql" and not op.get_context().as_sql:
        require_sight_of_sessions()
    op.execute(f"DELETE {ORPHANED_RUNS}")
    if op.get_context().dialect.name in ("mysql", "mariadb") and not op.get_context().as_sql:
        require_right_to_see_triggers()
        replace_old_fence_triggers()
    # Last, because its lock on the table is held until the commit.
    if op.get_context().as_sql or not has_followed_until():
        op.add_column("store_sessions", sa.Column("followed_until", sa.Double))
    op.execute("DELETE FROM store_revisions WHERE revision = '0004'")
    op.execute("INSERT INTO store_revisions VALUES ('0004', '0003')")


def create_decisions() -> None:
    create_table(
        "store_decisions",
        *key("app_name", "user_id", "session_id"),
        sa.Column("answered_seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("id_hash", WORD, primary_key=True),
        sa.Column("asked_seq", sa.BigInteger, nullable=False),
        sa.Column("kind", WORD, nullable=False),
        sa.Column("node_path", TEXT),
        sa.Column("timestamp", sa.Double, nullable=False),
        sa.Column("answer_time", sa.Double, nullable=False),
        sa.Column("approver", WORD),
        sa.Column("rewound", sa.Integer, nullable=False),
    )
    rest = ["user_id", "session_id", "answered_seq", "id_hash"]
    for name, first in {
        "time": ["answer_time", "app_name"],
        "app": ["app_name", "answer_time"],
        "approver": ["approver", "answer_time", "app_name"],
    }.items():
        create_index(
            f"store_decisions_by_{name}", "store_decisions", [*first, *rest], postgresql_where=sa.text("asked_seq > 0")
        )
    op.execute("DELETE FROM store_decisions")
    op.execute(KNOWN_DECISIONS)


def has_followed_until() -> bool:
    return "followed_until" in op.get_bind().exec_driver_sql("SELECT * FROM store_sessions WHERE 1 = 0").keys()  # noqa: SIM118


def require_ownership() -> None:
    owns = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass('store_sessions')"
    if not op.get_bind().scalar(sa.text(owns)):
        raise SchemaError(
            "Alembic revision 0004 adds a column to store_sessions, which this role does not own. Nothing was changed. "
            "Run `session-store upgrade URL` as the owner of store_sessions."
        )


def require_sight_of_sessions() -> None:
    """A run whose session is hidden by row-level security would pass for an orphan."""
    ask = op.get_bind().scalar
    if ask(sa.text("SELECT row_security_active('store_sessions')")) and ask(
        sa.text(f"SELECT 1 {ORPHANED_RUNS} LIMIT 1")
    ):
        raise SchemaError(
            "Alembic revision 0004 deletes runs that have no session, but row-level security hides sessions from this "
            "role. Nothing was changed. Run `session-store upgrade URL` as a role with BYPASSRLS."
        )


def require_right_to_see_triggers() -> None:
    """Without the TRIGGER privilege, information_schema hides a trigger or its text, and an old one would be missed."""
    for table in ("events", "sessions", "user_states", "app_states"):
        try:
            op.get_bind().exec_driver_sql(f"SHOW CREATE TRIGGER store_fence_{table}_insert")
        except sa.exc.DBAPIError as error:
            if error.orig.args[0] == ACCESS_DENIED:
                raise SchemaError(
                    "Alembic revision 0004 must check the triggers on ADK's tables, which this user may not see. "
                    "Run `session-store upgrade URL` as a user with the TRIGGER privilege."
                ) from None
            if error.orig.args[0] != NO_SUCH_TRIGGER:
                raise


def replace_old_fence_triggers() -> None:
    """A second trigger fences the table while the first is replaced. If this is cut off, it can run again."""
    run = op.get_bind().exec_driver_sql
    found = op.get_bind().execute(FENCE_TRIGGERS).all()
    existing = {name for name, *_ in found}
    outdated = {
        name.removesuffix(MEANWHILE): f"BEFORE {write} ON {table} {FENCE}"
        for name, write, table, body in found
        if name.endswith(MEANWHILE) or "store_upgrade" not in body
    }
    for name, definition in outdated.items():
        if name + MEANWHILE not in existing:
            run(f"CREATE TRIGGER {name}{MEANWHILE} {definition}")
        run(f"DROP TRIGGER IF EXISTS {name}")
        run(f"CREATE TRIGGER {name} {definition}")
        run(f"DROP TRIGGER {name}{MEANWHILE}")


def downgrade() -> None:
    op.drop_table("store_files_to_delete", if_exists=True)
    op.drop_table("store_decisions", if_exists=True)
    op.drop_table("store_journal", if_exists=True)
    if op.get_context().as_sql or has_followed_until():
        op.execute("ALTER TABLE store_sessions DROP COLUMN followed_until")
    op.execute("DELETE FROM store_revisions WHERE revision = '0004'")
