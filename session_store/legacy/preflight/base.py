"""The checks that every database has: what a team has added to ADK's tables, and the move would leave behind."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.legacy.adk_tables.layouts import METADATA_TABLE, PRIMARY_KEYS, TABLE_NAMES, Layout
from session_store.legacy.preflight.finding import CANNOT_READ, CommandKind, Finding, blocker, blocker_if
from session_store.storage import tables
from session_store.storage.schema import revisions

ADK_TABLES = (*TABLE_NAMES, METADATA_TABLE)
WRITING_RIGHTS = ("INSERT", "UPDATE", "DELETE")
PreflightCheck = Callable[[], Iterable[Finding]]
_OUR_TRIGGERS = ("trigger store_fence", "trigger store_keys_")


class DependentObject(NamedTuple):
    """A view or a trigger, and the table of ADK's that it is on."""

    name: str
    table: str


class ForeignKey(NamedTuple):
    name: str
    table: str
    target: str
    # Whether it points from a team's table to one of ADK's. Otherwise it points the other way.
    inbound: bool
    # As SQL spells it, such as `NO ACTION`.
    on_delete: str


class PreflightChecks:
    def __init__(self, connection: sa.Connection, database: Database, layout: Layout, command: CommandKind) -> None:
        self.connection = connection
        self.prefix = database.prefix
        self.schema = database.schema
        self.layout = layout
        self.command = command
        self.tables_to_create = revisions.missing_tables(connection, database.schema)

    def in_order(self) -> list[PreflightCheck]:
        if self.command is CommandKind.ROLLBACK:
            return []
        checks: list[PreflightCheck] = [
            self._own_views,
            self._own_foreign_keys,
            self._own_triggers,
            self._own_constraints,
        ]
        return [*checks, self._added_columns, self._set_aside] if self.command is CommandKind.DROP_LEGACY else checks

    @classmethod
    async def owner(cls, database: Database) -> str | None:
        """The role that owns ADK's tables, where tables have owners."""
        return None

    @classmethod
    async def narrow_encoding(cls, database: Database) -> str | None:
        """The encoding of the store's tables, if it lacks some characters."""
        return None

    @classmethod
    async def can_store(cls, database: Database, text: str) -> bool:
        return True

    def views(self) -> Iterable[DependentObject]:
        """Each is named with its kind, such as `view daily`."""
        raise NotImplementedError

    def foreign_keys(self) -> Iterable[ForeignKey]:
        """Those between one of ADK's tables and one of the team's."""
        raise NotImplementedError

    def triggers(self) -> Iterable[DependentObject]:
        """Each is named with its kind, such as `trigger audit`."""
        raise NotImplementedError

    def check_constraints(self, table: str) -> list[str]:
        checks = sa.inspect(self.connection).get_check_constraints(table, self.schema)
        return [each["name"] or each["sqltext"] for each in checks]

    def rows(self, sql: str, **parameters: Any) -> Sequence[sa.Row[Any]]:
        return self.connection.execute(sa.text(sql), parameters).all()

    def effect_on_deletes(self, key: ForeignKey) -> str:
        if key.on_delete == "CASCADE":
            return "`prune` and `erase-user` delete its rows too"
        if key.on_delete.startswith("SET"):
            return "`prune` and `erase-user` reset its columns"
        return "`prune` and `erase-user` fail on a row that it refers to"

    def _own_views(self) -> Iterator[Finding]:
        effect = (
            "It would stop working. PostgreSQL would drop it, and whatever depends on it."
            if self.command is CommandKind.DROP_LEGACY
            else "Once the upgrade is finished it will show no new data."
        )
        for view in self.views():
            message = f"Your {view.name} depends on {view.table}. {effect}"
            yield blocker("own-view", message, "Rewrite it for the store_ tables, or drop it.")

    def _own_foreign_keys(self) -> Iterator[Finding]:
        for key in self.foreign_keys():
            named = f"Your foreign key {key.name} on {key.table} refers to {key.target}."
            if not key.inbound:
                yield blocker(
                    "outgoing-foreign-key",
                    f"{named} The store's tables lack it, so a delete from {key.target} will leave that user's "
                    "messages there, and they accept rows that violate it.",
                    "Enforce the rule in your application and delete with `erase-user`. Then drop the constraint.",
                )
                continue
            effect = (
                "It would refer to no table. PostgreSQL would drop it."
                if self.command is CommandKind.DROP_LEGACY
                else "Once the upgrade is finished, new rows are not written there, so your table rejects references "
                f"to them. {self.effect_on_deletes(key)}."
            )
            yield blocker("own-foreign-key", f"{named} {effect}", "Drop the constraint.")

    def _own_triggers(self) -> Iterator[Finding]:
        for trigger in self.triggers():
            if not trigger.name.startswith(_OUR_TRIGGERS):
                yield blocker(
                    "own-trigger",
                    f"Your {trigger.name} on {trigger.table} does not apply to what the service writes to the store's "
                    "tables, and is dropped with ADK's.",
                    "Rewrite it for the store_ tables if you need it, and drop this one.",
                )

    def _own_constraints(self) -> Iterator[Finding]:
        found = sa.inspect(self.connection)
        for table, key in PRIMARY_KEYS.items():
            own = self.check_constraints(table)
            unique: list[Any] = [each for each in found.get_indexes(table, self.schema) if each["unique"]]
            unique += found.get_unique_constraints(table, self.schema)
            # One that includes the whole key forbids nothing that the store allows.
            own += [each["name"] or str(each["column_names"]) for each in unique if not key <= {*each["column_names"]}]
            for name in dict.fromkeys(own):
                yield blocker(
                    "own-constraint",
                    f"The store's tables lack your constraint {name} on {table}, and accept rows that violate it.",
                    "Enforce the rule in your application, and drop the constraint.",
                )

    def _added_columns(self) -> Iterator[Finding]:
        if columns := self.layout.added_columns:
            yield blocker(
                "added-column",
                f"Your own columns were not copied, and would be destroyed: {', '.join(columns)}.",
                "Copy their values to a table of your own, and drop the columns.",
            )

    def _set_aside(self) -> Iterator[Finding]:
        if count := self.connection.scalar(sa.select(sa.func.count()).select_from(tables.legacy_set_aside)):
            yield blocker(
                "set-aside",
                f"Rows that were set aside have no copy, and would be destroyed: {count:,}. `status` lists them.",
                "Save a dump of ADK's tables and of store_legacy_set_aside.",
            )


def partitioned(table: str, *, by_range: bool) -> Finding:
    """Partitions by range are how a team deletes old data. Other kinds are for speed."""
    effect = "Dropping an old partition will no longer delete its data" if by_range else "They may be slower"
    return blocker_if(
        by_range,
        "partitioned",
        f"{table} is partitioned, and the store's tables are not. {effect}.",
        "Stop the jobs that add, detach or drop partitions, and use `prune` for retention.",
    )


def missing_right(rights: Sequence[str], on: str, role: str) -> Finding:
    listed = ", ".join(rights)
    code = CANNOT_READ if "SELECT" in rights else "missing-right"
    return blocker(code, f"{role} lacks {listed} on {on}.", f"GRANT {listed} ON {on} TO {role};")
