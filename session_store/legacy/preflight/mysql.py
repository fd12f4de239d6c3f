"""The preflight on MySQL and MariaDB."""

import functools
from collections.abc import Iterator

from session_store.database.mysql.grants import Grants, quoted
from session_store.legacy.adk_tables import stoppers
from session_store.legacy.adk_tables.layouts import TABLE_NAMES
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
from session_store.legacy.preflight.finding import CommandKind, Finding, blocker, blocker_if, warning
from session_store.storage import tables
from session_store.storage.schema import revisions

_SHORT_IDLE_SECONDS = 600
_OF_ADK = f"IN ({', '.join(map(repr, ADK_TABLES))})"
_SETTINGS = """SHOW VARIABLES WHERE variable_name IN ('log_bin', 'log_bin_trust_function_creators', 'binlog_format',
    'wait_timeout', 'max_statement_time', 'max_execution_time', 'idle_transaction_timeout')"""
_TABLES = f"""SELECT table_name AS name, engine AS engine FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_name {_OF_ADK} ORDER BY 1"""
_PARTITIONED = f"""SELECT DISTINCT table_name AS name, partition_method AS method FROM information_schema.partitions
    WHERE table_schema = DATABASE() AND table_name {_OF_ADK} AND partition_method IS NOT NULL ORDER BY 1"""
_NARROW_COLUMNS = f"""SELECT DISTINCT table_name AS name, character_set_name AS charset FROM information_schema.columns
    WHERE table_schema = DATABASE() AND table_name {_OF_ADK} AND character_set_name <> 'utf8mb4' ORDER BY 1, 2"""
_VIEWS = """SELECT table_schema AS place, table_name AS name, view_definition AS definition
    FROM information_schema.views ORDER BY 1, 2"""
_FOREIGN_KEYS = f"""SELECT constraint_name AS name, CONCAT(constraint_schema, '.', table_name) AS source,
        referenced_table_name AS target, delete_rule AS on_delete,
        unique_constraint_schema = DATABASE() AND referenced_table_name {_OF_ADK} AS inbound,
        constraint_schema = DATABASE() AND table_name {_OF_ADK} AS outbound
    FROM information_schema.referential_constraints ORDER BY 1, 2"""
_TRIGGERS = f"""SELECT trigger_name AS name, event_object_table AS of_table FROM information_schema.triggers
    WHERE event_object_schema = DATABASE() AND event_object_table {_OF_ADK} ORDER BY 1"""
# MariaDB adds json_valid to each column of the type JSON.
_CHECKS = """SELECT constraint_name AS name FROM information_schema.table_constraints
    JOIN information_schema.check_constraints USING (constraint_schema, constraint_name)
    WHERE table_schema = DATABASE() AND table_constraints.table_name = :name AND constraint_type = 'CHECK'
        AND check_clause <> CONCAT('json_valid(`', constraint_name, '`)') ORDER BY 1"""


class MySqlChecks(PreflightChecks):
    def in_order(self) -> list[PreflightCheck]:
        checks: list[PreflightCheck] = [self._rights, self._binary_log, self._timeouts]
        if self.command is not CommandKind.DROP_LEGACY:
            checks += [self._storage, self._character_sets]
        if self.command is not CommandKind.ROLLBACK:
            checks.append(self._unseen_views)
        return checks + super().in_order()

    @functools.cached_property
    def _settings(self) -> dict[str, str]:
        return {row.Variable_name: row.Value for row in self.rows(_SETTINGS)}

    @functools.cached_property
    def _grants(self) -> Grants:
        return Grants(self.connection)

    def views(self) -> Iterator[DependentObject]:
        """The server stores a view with every table's name in full."""
        for view in self.rows(_VIEWS):
            if read := [name for name in ADK_TABLES if f"{quoted(self._grants.database)}.`{name}`" in view.definition]:
                yield DependentObject(f"view {view.place}.{view.name}", ", ".join(read))

    def _unseen_views(self) -> Iterator[Finding]:
        if unseen := [
            view.name for view in self.rows(_VIEWS) if view.place == self._grants.database and not view.definition
        ]:
            yield blocker(
                "unseen-view",
                f"This user cannot see whether these views depend on ADK's tables: {', '.join(unseen)}.",
                f"GRANT SELECT, SHOW VIEW ON {quoted(self._grants.database)}.* TO {self._grants.account};",
            )

    def foreign_keys(self) -> list[ForeignKey]:
        # Filtered here: given this condition in SQL, MariaDB 10.11 leaves out the inbound keys.
        rows = [row for row in self.rows(_FOREIGN_KEYS) if row.inbound != row.outbound]
        return [ForeignKey(row.name, row.source, row.target, bool(row.inbound), row.on_delete) for row in rows]

    def triggers(self) -> list[DependentObject]:
        return [DependentObject(f"trigger {row.name}", row.of_table) for row in self.rows(_TRIGGERS)]

    def check_constraints(self, table: str) -> list[str]:
        """SQLAlchemy misses those that MariaDB keeps with a column."""
        return [row.name for row in self.rows(_CHECKS, name=table)]

    def _rights(self) -> Iterator[Finding]:
        needed = [(right, table) for right in ("SELECT", *WRITING_RIGHTS) for table in revisions.TABLE_NAMES]
        on_old = ["SELECT", "TRIGGER"]
        on_old += WRITING_RIGHTS if self.command is CommandKind.ROLLBACK else ()
        on_old += ["DROP"] if self.command is CommandKind.DROP_LEGACY else []
        needed += [(right, table) for right in on_old for table in TABLE_NAMES]
        if self.command is CommandKind.DROP_LEGACY:
            needed += [("CREATE VIEW", name) for name in stoppers.NAMES]
        if self.command.copies:
            needed += [(right, table) for right in ("CREATE", "INDEX") for table in self.tables_to_create]
            needed += [("ALTER", tables.sessions.name)] if tables.journal.name in self.tables_to_create else []
            needed += [] if self.layout.indexed else [("INDEX", "events")]
        if lacking := list(dict.fromkeys(right for right, table in needed if not self._grants.may(right, table))):
            yield missing_right(lacking, f"{quoted(self._grants.database)}.*", self._grants.account)
        if self.command.copies and not self._grants.may("LOCK TABLES"):
            yield warning(
                "no-lock-tables",
                "Without LOCK TABLES, the fence goes up on one table after the other. While it waits for one, the old "
                "application's writes to the others already fail.",
                f"GRANT LOCK TABLES ON {quoted(self._grants.database)}.* TO {self._grants.account};",
            )

    def _binary_log(self) -> Iterator[Finding]:
        if self._settings["log_bin"] != "ON":
            return
        if self._settings.get("binlog_format") == "STATEMENT":
            yield blocker(
                "binlog-format",
                "With binlog_format=STATEMENT, InnoDB refuses the store's writes, which are READ COMMITTED.",
                "SET GLOBAL binlog_format = 'ROW';",
            )
        trusted = self._settings["log_bin_trust_function_creators"] == "ON" or self._grants.may(
            "SUPER", on_the_server=True
        )
        if self.command.copies and not trusted:
            yield blocker(
                "binlog-triggers",
                "With binary logging on, only a user with SUPER may create the fence's triggers.",
                "SET GLOBAL log_bin_trust_function_creators = 1;",
            )
        if self.command.copies and self.tables_to_create:
            yield warning(
                "replication",
                "The binary log is on. The whole copy goes through it, and replicas get the fence's triggers too.",
                "Let replication filters pass the store_ tables. If replicas lag, use --max-events-per-second.",
            )

    def _timeouts(self) -> Iterator[Finding]:
        for name, value in self._settings.items():
            is_idle_limit = name == "wait_timeout"
            if "_time" in name and float(value) > 0 and not (is_idle_limit and float(value) >= _SHORT_IDLE_SECONDS):
                yield warning(
                    "timeout",
                    f"{name} is {float(value):g}. If it cuts off a step, the command is safe to repeat.",
                    f"During the upgrade, lift it for this user, or: SET GLOBAL {name} = DEFAULT;",
                )

    def _storage(self) -> Iterator[Finding]:
        for table in self.rows(_TABLES):
            if table.engine != "InnoDB":
                yield blocker_if(
                    self.command is CommandKind.UPGRADE_LIVE,
                    "engine",
                    f"{table.name} uses {table.engine}, not InnoDB. The bridge needs transactions and row locks, "
                    "so `upgrade --live` refuses to run.",
                    f"ALTER TABLE {table.name} ENGINE = InnoDB;",
                )
        for table in self.rows(_PARTITIONED) if self.command.copies else ():
            yield partitioned(table.name, by_range=table.method.startswith("RANGE"))

    def _character_sets(self) -> Iterator[Finding]:
        for table in self.rows(_NARROW_COLUMNS):
            yield warning(
                "encoding",
                f"{table.name} has {table.charset} columns. The store's tables take any text, but the bridge and "
                "`rollback` cannot write characters that this character set lacks.",
                "If your sessions may hold such characters, convert ADK's tables to utf8mb4 first.",
            )
