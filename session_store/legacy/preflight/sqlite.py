"""The preflight on SQLite."""

import re
from collections.abc import Iterator

import sqlalchemy as sa

from session_store.legacy.preflight.base import ADK_TABLES, DependentObject, ForeignKey, PreflightChecks

_FOREIGN_KEYS = """SELECT DISTINCT m.name AS source, k.id, k."table" AS target, k.on_delete
    FROM sqlite_master m, pragma_foreign_key_list(m.name) k WHERE m.type = 'table' ORDER BY 1, 2"""


class SqliteChecks(PreflightChecks):
    def views(self) -> Iterator[DependentObject]:
        """SQLite records no dependencies, but a view's query plan names the root page of each table that it reads."""
        objects = self.rows("SELECT type, name, lower(tbl_name) AS of_table, rootpage FROM sqlite_master ORDER BY name")
        table_at = {row.rootpage: row.of_table for row in objects if row.rootpage and row.of_table in ADK_TABLES}
        quoted = self.connection.dialect.identifier_preparer.quote_identifier
        for view in (row.name for row in objects if row.type == "view"):
            try:
                plan = self.connection.exec_driver_sql(f"EXPLAIN SELECT * FROM {quoted(view)}").all()
            except sa.exc.OperationalError:
                # It is broken, or calls a function that only its application defines. Search its SQL instead.
                [found] = self.rows("SELECT lower(sql) AS text FROM sqlite_master WHERE name = :name", name=view)
                read = set(re.findall(r"\w+", found.text)) & set(ADK_TABLES)
            else:
                read = {table_at[step.p2] for step in plan if step.opcode == "OpenRead" and step.p2 in table_at}
            if read:
                yield DependentObject(f"view {view}", ", ".join(sorted(read)))

    def foreign_keys(self) -> Iterator[ForeignKey]:
        for row in self.rows(_FOREIGN_KEYS):
            inbound = row.target.lower() in ADK_TABLES
            if inbound != (row.source.lower() in ADK_TABLES):
                yield ForeignKey(f"number {row.id}", row.source, row.target, inbound, row.on_delete)

    def effect_on_deletes(self, key: ForeignKey) -> str:
        return "`prune` and `erase-user` do not enforce it, and leave its rows behind"

    def triggers(self) -> list[DependentObject]:
        rows = self.rows("SELECT name, lower(tbl_name) AS of_table FROM sqlite_master WHERE type = 'trigger'")
        return [DependentObject(f"trigger {row.name}", row.of_table) for row in rows if row.of_table in ADK_TABLES]
