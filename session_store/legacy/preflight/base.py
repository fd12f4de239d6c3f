"""The checks that every database has: a team's own views, foreign keys and triggers on ADK's tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.database.base import Database
from session_store.legacy.adk_tables.layouts import METADATA_TABLE, TABLE_NAMES, Layout
from session_store.legacy.preflight.finding import CANNOT_READ, Command, Finding, blocker, blocker_if, warning
from session_store.storage.schema import revisions

ADK_TABLES = (*TABLE_NAMES, METADATA_TABLE)
WRITING_RIGHTS = ("INSERT", "UPDATE", "DELETE")
Check = Callable[[], Iterable[Finding]]
_OUR_TRIGGERS = ("store_fence", "store_keys_")


class Attached(NamedTuple):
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


class Checks:
    def __init__(self, connection: sa.Connection, database: Database, layout: Layout, command: Command) -> None:
        self.connection = connection
        self.prefix = database.prefix
        self.layout = layout
        self.command = command
        self.tables_to_create = revisions.missing_tables(connection, database.schema)

    def in_order(self) -> list[Check]:
        return [self._own_views, self._own_foreign_keys, self._own_triggers]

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

    def views(self) -> Iterable[Attached]:
        """Each is named with its kind, such as `view daily`."""
        raise NotImplementedError

    def foreign_keys(self) -> Iterable[ForeignKey]:
        """Without those between two of ADK's tables."""
        raise NotImplementedError

    def triggers(self) -> Iterable[Attached]:
        raise NotImplementedError

    def rows(self, sql: str, **parameters: Any) -> Sequence[sa.Row[Any]]:
        return self.connection.execute(sa.text(sql), parameters).all()

    def effect_on_deletes(self, key: ForeignKey) -> str:
        if key.on_delete == "CASCADE":
            return "`prune` and `erase-user` delete its rows too"
        if key.on_delete.startswith("SET"):
            return "`prune` and `erase-user` reset its columns"
        return "`prune` and `erase-user` stop at a row that it refers to"

    def _in_the_way_of_dropping(self, code: str, message: str, remedy: str) -> Iterator[Finding]:
        if self.command is not Command.ROLLBACK:
            yield blocker_if(self.command is Command.DROP_LEGACY, code, message, remedy)

    def _own_views(self) -> Iterator[Finding]:
        for view in self.views():
            yield from self._in_the_way_of_dropping(
                "own-view",
                f"Your {view.name} depends on {view.table}. Once the upgrade is finished it sees nothing that the new "
                "release writes, but loses what `prune` and `erase-user` delete. `drop-legacy` refuses to run.",
                "Rewrite it for the store_ tables, or drop it.",
            )

    def _own_foreign_keys(self) -> Iterator[Finding]:
        for key in self.foreign_keys():
            named = f"Your foreign key {key.name} on {key.table} refers to {key.target}."
            if key.inbound:
                yield from self._in_the_way_of_dropping(
                    "own-foreign-key",
                    f"{named} Once the upgrade is finished, new rows are not written there, so your table rejects "
                    f"references to them. {self.effect_on_deletes(key)}. `drop-legacy` refuses to run.",
                    "Drop the constraint before the upgrade is finished.",
                )
            elif self.command is not Command.DROP_LEGACY:
                yield warning(
                    "outgoing-foreign-key",
                    f"{named} The store's tables will lack it: they take rows that the bridge and `rollback` then "
                    f"cannot write to {key.table}, and deleting from {key.target} does not reach them.",
                    "Keep to the rule in your application and delete with `erase-user`, or drop the constraint.",
                )

    def _own_triggers(self) -> Iterator[Finding]:
        for trigger in self.triggers():
            if not trigger.name.startswith(_OUR_TRIGGERS):
                yield blocker_if(
                    self.command is Command.DROP_LEGACY,
                    "own-trigger",
                    f"Your trigger {trigger.name} on {trigger.table} fires for what the bridge, `rollback`, `prune` "
                    "and `erase-user` do there, but not for the new release's writes once the upgrade is finished. "
                    "`drop-legacy` would destroy it, and refuses to run.",
                    "Rewrite it for the store_ tables if you need it, and drop this one before `drop-legacy`.",
                )


def missing_right(rights: Sequence[str], on: str, role: str) -> Finding:
    listed = ", ".join(rights)
    code = CANNOT_READ if "SELECT" in rights else "missing-right"
    return blocker(code, f"{role} lacks {listed} on {on}.", f"GRANT {listed} ON {on} TO {role};")
