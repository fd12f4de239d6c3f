"""The preflight on PostgreSQL."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from session_store.database.base import Database, Mode, original
from session_store.errors import DatabaseError
from session_store.legacy.adk_tables.layouts import METADATA_TABLE, TABLE_NAMES
from session_store.legacy.dialects.base import INDEX_NAME
from session_store.legacy.preflight.base import (
    ADK_TABLES,
    WRITING_RIGHTS,
    DependentObject,
    ForeignKey,
    PreflightCheck,
    PreflightChecks,
    missing_right,
    partitioned,
)
from session_store.legacy.preflight.finding import HIDDEN_ROWS, CommandKind, Finding, blocker, blocker_if, warning
from session_store.storage import tables
from session_store.storage.schema import models, policies, publications, revisions, rights

_UNTRANSLATABLE_CHARACTER = "22P05"
_ENCODING = sa.text("SELECT current_setting('server_encoding') AS name")
_ECHO = sa.text("SELECT CAST(:text AS text) AS echo")
_OWNER = sa.text("SELECT pg_get_userbyid(relowner)::text AS name FROM pg_class WHERE oid = to_regclass(:name)")

# A prefix for the queries below. `named` has the tables in `:names`, and `parts` has them and their partitions.
_WITH_TABLES = """WITH named AS (
        SELECT c.*, format('%I.%I', nspname, relname) AS name FROM unnest(CAST(:names AS text[])) given
        JOIN pg_class c ON c.oid = to_regclass(given) JOIN pg_namespace n ON n.oid = relnamespace),
    parts AS (SELECT oid FROM named UNION SELECT relid FROM named, pg_partition_tree(named.oid)) """
_TABLES = """SELECT name, relname::text, relnamespace::regnamespace::text AS schema,
        relowner::regrole::text AS owner, pg_has_role(relowner, 'USAGE') AS owned, quote_ident(current_user) AS me,
        has_schema_privilege(relnamespace, 'CREATE') AS may_create,
        row_security_active(oid) AS filtered,
        (SELECT partstrat = 'r' FROM pg_partitioned_table WHERE partrelid = named.oid) AS partitioned_by_range,
        ARRAY(SELECT one FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRIGGER']) one
              WHERE has_table_privilege(named.oid, one)) AS rights
    FROM named ORDER BY name"""
# The objects that would make DROP TABLE fail, apart from foreign keys. One that is dropped along with the table, such
# as its index, also has a dependency of type `a` or `i`, and is left out.
_DEPENDENTS = """SELECT coalesce(pg_describe_object('pg_class'::regclass, ev_class, 0),
                        pg_describe_object(classid, objid, objsubid)) AS name,
        string_agg(DISTINCT c.oid::regclass::text, ', ') AS of_table
    FROM parts JOIN pg_class c USING (oid)
    JOIN pg_depend d ON (refclassid, refobjid) IN (('pg_class'::regclass, c.oid), ('pg_type'::regclass, c.reltype))
    LEFT JOIN pg_rewrite r ON classid = 'pg_rewrite'::regclass AND r.oid = objid
    WHERE deptype = 'n' AND classid <> 'pg_constraint'::regclass AND NOT EXISTS (
        SELECT FROM pg_depend own WHERE (own.classid, own.objid) = (d.classid, d.objid) AND own.deptype IN ('a', 'i')
            AND own.refclassid = 'pg_class'::regclass AND own.refobjid IN (SELECT oid FROM parts))
    GROUP BY 1 ORDER BY 1"""
_FOREIGN_KEYS = """SELECT conname::text AS name,
        conrelid::regclass::text AS source, confrelid::regclass::text AS target,
        confrelid IN (SELECT oid FROM parts) AS inbound, confdeltype::text AS on_delete
    FROM pg_constraint WHERE contype = 'f' AND conparentid = 0
        AND (confrelid IN (SELECT oid FROM parts)) <> (conrelid IN (SELECT oid FROM parts)) ORDER BY 1, 2"""
_ON_DELETE = {"a": "NO ACTION", "r": "RESTRICT", "c": "CASCADE", "n": "SET NULL", "d": "SET DEFAULT"}
_TRIGGERS = """SELECT 'trigger ' || tgname AS name, tgrelid::regclass::text AS of_table FROM pg_trigger
    WHERE tgrelid IN (SELECT oid FROM parts) AND NOT tgisinternal AND tgparentid = 0
    UNION SELECT 'rule ' || rulename, ev_class::regclass::text FROM pg_rewrite WHERE ev_class IN (SELECT oid FROM parts)
    ORDER BY 1, 2"""
_INVALID_INDEXES = """SELECT indexrelid::regclass::text AS name, indrelid::regclass::text AS of_table FROM pg_index
    WHERE indrelid IN (SELECT oid FROM parts) AND NOT indisvalid ORDER BY 1"""
_PUBLISHED = """SELECT pubname::text, c.oid::regclass::text AS name, (pubupdate OR pubdelete) AND relreplident <> 'f'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid
                        AND (indisreplident OR indisprimary AND relreplident = 'd')) AS lacks_identity
    FROM pg_publication_tables JOIN pg_publication USING (pubname)
    JOIN pg_namespace n ON nspname = schemaname JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
    WHERE c.oid IN (SELECT oid FROM parts) ORDER BY 1, 2"""

_SUBSCRIBERS = """SELECT slot_name::text FROM pg_replication_slots
    WHERE active AND database = current_database() AND plugin = 'pgoutput' ORDER BY 1"""
_FENCE_OF_ANOTHER = """SELECT proowner::regrole::text AS owner FROM pg_proc
    WHERE oid = to_regproc(:name) AND NOT pg_has_role(proowner, 'USAGE')"""
_TIMEOUTS = """SELECT name, current_setting(name) AS value FROM pg_settings WHERE setting <> '0' AND name IN (
    'statement_timeout', 'lock_timeout', 'transaction_timeout', 'idle_in_transaction_session_timeout',
    'idle_session_timeout') ORDER BY 1"""


class PostgresChecks(PreflightChecks):
    def in_order(self) -> list[PreflightCheck]:
        checks: list[PreflightCheck] = [
            self._hidden_rows,
            self._read_only,
            self._rights,
            self._ownership,
            self._timeouts,
        ]
        if self.command is not CommandKind.ROLLBACK:
            checks += [self._lost_policies, self._publications]
        if self.command.copies:
            checks += [self._place, self._partitions, self._invalid_indexes]
        return checks + super().in_order()

    @classmethod
    async def owner(cls, database: Database) -> str | None:
        return next((row.name for row in await database.query(_OWNER, {"name": f"{database.prefix}sessions"})), None)

    @classmethod
    async def narrow_encoding(cls, database: Database) -> str | None:
        [encoding] = await database.query(_ENCODING)
        # SQL_ASCII keeps the bytes that it is sent.
        return None if encoding.name in ("UTF8", "SQL_ASCII") else str(encoding.name)

    @classmethod
    async def can_store(cls, database: Database, text: str) -> bool:
        try:
            await database.connected(lambda connection: connection.scalar(_ECHO, {"text": text}), Mode.STATEMENT)
        except DatabaseError as error:
            if getattr(original(error.__cause__ or error), "sqlstate", None) != _UNTRANSLATABLE_CHARACTER:
                raise
            return False
        return True

    def _about(self, query: str, names: Sequence[str] = ADK_TABLES) -> Sequence[sa.Row[Any]]:
        return self.rows(_WITH_TABLES + query, names=[self.prefix + name for name in names])

    @functools.cached_property
    def _old(self) -> dict[str, sa.Row[Any]]:
        return {row.relname: row for row in self._about(_TABLES) if row.relname != METADATA_TABLE}

    @functools.cached_property
    def _ours(self) -> dict[str, sa.Row[Any]]:
        return {row.relname: row for row in self._about(_TABLES, revisions.TABLE_NAMES)}

    def views(self) -> list[DependentObject]:
        return [DependentObject(row.name, row.of_table) for row in self._about(_DEPENDENTS)]

    def foreign_keys(self) -> list[ForeignKey]:
        rows = self._about(_FOREIGN_KEYS)
        return [ForeignKey(row.name, row.source, row.target, row.inbound, _ON_DELETE[row.on_delete]) for row in rows]

    def triggers(self) -> list[DependentObject]:
        return [DependentObject(row.name, row.of_table) for row in self._about(_TRIGGERS)]

    def _hidden_rows(self) -> Iterator[Finding]:
        for table in (self._old | self._ours).values():
            if table.filtered:
                yield blocker(
                    HIDDEN_ROWS,
                    f"Row-level security may hide rows of {table.name} from {table.me}, and they would be left behind.",
                    f"Use a role that sees every row, or have a superuser run: ALTER ROLE {table.me} BYPASSRLS;",
                )

    def _lost_policies(self) -> Iterator[Finding]:
        # An Alembic revision gives the tables that it adds to a store the policies of the others.
        is_new = tables.sessions.name in self.tables_to_create
        their_models = models.among_adks(revisions.TABLE_NAMES if is_new else self._ours)
        protection = policies.protection(self.connection, self.schema, their_models)
        if is_new and protection.not_copied:
            yield blocker(
                "policies-not-copied",
                f"These row-level policies cannot be copied to the store's tables: {', '.join(protection.not_copied)}. "
                f"{policies.WHY_NOT_COPIED} Their copies would let no row through, until you write their conditions.",
                "Write the conditions into the script that `session-store upgrade --sql URL` prints, and run it as far "
                'as "The copy".',
            )
        elif not is_new and protection.statements:
            closed = " In the remedy, replace each `false` with your condition." if protection.not_copied else ""
            yield blocker(
                "policies-not-copied",
                "ADK's tables have row-level security that the store's lack, so a role with a grant can read every "
                f"row there.{closed}",
                " ".join(f"{statement};" for statement in protection.statements),
            )

    def _read_only(self) -> Iterator[Finding]:
        if self.rows("SELECT 1 WHERE current_setting('transaction_read_only') = 'on'"):
            yield blocker("read-only", "This connection is read-only.", "Name the primary, and a role that may write.")

    def _rights(self) -> Iterator[Finding]:
        # The copy changes no old row, but locking one needs the UPDATE right.
        on_old = ["SELECT", "UPDATE", "TRIGGER"] if self.command.copies else ["SELECT"]
        on_old += WRITING_RIGHTS if self.command is CommandKind.ROLLBACK else ()
        for group, needed in ((self._old, on_old), (self._ours, ["SELECT", *WRITING_RIGHTS])):
            for table in group.values():
                if lacking := [right for right in needed if right not in table.rights]:
                    yield missing_right(lacking, table.name, table.me)
        sessions = self._old["sessions"]
        # Putting up the fence and lifting it both replace its function, and `drop-legacy` leaves two views.
        if not sessions.may_create:
            yield missing_right(["CREATE"], f"SCHEMA {sessions.schema}", sessions.me)

    def _ownership(self) -> Iterator[Finding]:
        me = self._old["sessions"].me
        foreign = [table for table in self._old.values() if not table.owned]
        indexes_events = self.command.copies and not self.layout.indexed
        for owner in sorted({table.owner for table in foreign}):
            theirs = [table.relname for table in foreign if table.owner == owner]
            yield blocker_if(
                self.command is CommandKind.DROP_LEGACY or (indexes_events and "events" in theirs),
                "not-owner",
                f"{owner} owns {', '.join(theirs)}. Only an owner can index or drop them, or drop their triggers.",
                f"GRANT {owner} TO {me};",
            )
        for fence in self.rows(_FENCE_OF_ANOTHER, name=f"{self.prefix}store_fence"):
            yield blocker("not-owner", f"{fence.owner} owns the fence's function.", f"GRANT {fence.owner} TO {me};")

    def _place(self) -> Iterator[Finding]:
        old, ours = self._old["sessions"], self._ours.get(tables.sessions.name)
        if ours and ours.schema != old.schema:
            yield warning(
                "other-schema",
                f"The store's tables are in the schema {ours.schema} and ADK's in {old.schema}. An application whose "
                f"search_path lacks {ours.schema} will not find them.",
                f"Move each one: ALTER TABLE {ours.name} SET SCHEMA {old.schema};",
            )
        if not ours and not rights.can_keep_owner(self.connection, old.name):
            secured = policies.any_secured(self.connection, self.schema, TABLE_NAMES)
            effect = "Their row-level policies would then apply to it." if secured else "They get the grants of ADK's."
            yield blocker_if(
                secured,
                "other-owner",
                f"The store's tables will belong to {old.me}, and not to {old.owner}. {effect}",
                f"GRANT {old.owner} TO {old.me}; GRANT CREATE ON SCHEMA {old.schema} TO {old.owner};",
            )

    def _publications(self) -> Iterator[Finding]:
        of_new_tables = publications.of_new_tables(self.connection, self.layout.schema)
        is_new = tables.sessions.name in self.tables_to_create
        if self.tables_to_create and not is_new and (fault := publications.in_the_way(self.connection, self.schema)):
            yield blocker(fault.code, fault.message, fault.remedy)
        if of_new_tables and is_new and self.command.copies:
            slots = [row.slot_name for row in self.rows(_SUBSCRIBERS)]
            yield blocker(
                "publication",
                f"The publication {', '.join(sorted(of_new_tables))} will include the store's tables, and a subscriber "
                f"that lacks them stops applying all changes. Slots in use now: {', '.join(slots) or 'none'}.",
                "On each subscriber: ALTER SUBSCRIPTION ... DISABLE; upgrade here with --accept publication; copy "
                "the store_ tables' definitions with pg_dump --schema-only; then ENABLE and REFRESH PUBLICATION. "
                "See docs/preflight.md.",
            )
        published = self._about(_PUBLISHED)
        listing = {table: {row.pubname for row in self._about(_PUBLISHED, [table])} for table in TABLE_NAMES}
        left_behind = {
            name
            for table, names in listing.items()
            for name in names - {row.pubname for row in self._about(_PUBLISHED, [f"store_{table}"])}
        }
        for name in sorted(left_behind - of_new_tables):
            yield blocker(
                "publication-left-behind",
                f"The publication {name} lists ADK's tables but not the store's, so its subscribers get no new "
                "sessions once the upgrade is finished.",
                "Once the store_ tables exist, create them on the subscribers, add them to the publication, and "
                "refresh it there.",
            )
        for name in sorted({row.name for row in published if row.lacks_identity}):
            yield warning(
                "no-replica-identity",
                f"{name} is published without a replica identity, so `prune` and `erase-user` cannot delete from it.",
                f"ALTER TABLE {name} REPLICA IDENTITY FULL;",
            )

    def _partitions(self) -> Iterator[Finding]:
        for table in self._old.values():
            if table.partitioned_by_range is not None:
                yield partitioned(table.name, by_range=table.partitioned_by_range)

    def _timeouts(self) -> Iterator[Finding]:
        for row in self.rows(_TIMEOUTS):
            yield warning(
                "timeout",
                f"{row.name} is {row.value}. If it cuts off a step, the command is safe to repeat.",
                f"During the upgrade: ALTER ROLE {self._old['sessions'].me} SET {row.name} = 0;",
            )

    def _invalid_indexes(self) -> Iterator[Finding]:
        for index in self._about(_INVALID_INDEXES):
            yield warning(
                "invalid-index",
                f"The index {index.name} on {index.of_table} is invalid: it is being built, or its build was cut off.",
                "`upgrade` builds it again."
                if INDEX_NAME in index.name
                else f"REINDEX INDEX CONCURRENTLY {index.name};",
            )
