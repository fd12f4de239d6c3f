"""For a team whose own 1.x session service keeps events in a table of its own.

`to_columns` and `from_columns` fill and read five more columns. All are text; all but `isolation_scope` hold JSON.
Importing this module gives Alembic `op.add_workflow_columns(table)` and `op.drop_workflow_columns(table)`. A revision
that uses those needs ADK 2.x, so docs/own-tables.md shows one that does not.
"""

from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from alembic.operations import MigrateOperation, Operations
from google.adk.events.event import Event

from session_store.errors import InvalidInputError
from session_store.events.codec import Codec
from session_store.events.flatten import flatten
from session_store.events.hydrate import build_event
from session_store.events.jsontext import dumps, loads
from session_store.storage import tables

__all__ = ["COLUMNS", "from_columns", "to_columns"]

COLUMNS = ("node_info", "output", "route", "isolation_scope", "overflow")


def to_columns(event: Event, *, stored: Collection[str] = ()) -> dict[str, str | None]:
    """The values of the five columns for one event.

    Args:
        event: The event to store.
        stored: The names of the `Event` fields that the table already keeps. All others go to `overflow`.

    Returns:
        Each column's text, or None, by its name.

    Raises:
        InvalidInputError: `stored` has a name that is not a field, or the event is not valid.
    """
    if unknown := set(stored) - Event.model_fields.keys():
        raise InvalidInputError(f"stored= takes names of Event's fields, and {sorted(unknown)} are not among them.")
    document = flatten(event)
    row = Codec().encode_document(document).row
    document["actions"].pop("route", None)
    in_columns = {"node_info", "output"} | (
        {"isolation_scope"} if row.isolation_scope == event.isolation_scope else set()
    )
    overflow = {name: value for name, value in document.items() if name not in in_columns and name not in stored}
    return {name: getattr(row, name) for name in COLUMNS} | {"overflow": dumps(overflow)}


def from_columns(columns: Mapping[str, Any], **stored: Any) -> Event:
    """Builds the event of a row.

    Args:
        columns: The five columns by name. In a row from before they were added, all five are None.
        **stored: The values of the `Event` fields that the table keeps itself.

    Returns:
        The event.

    Raises:
        ValueError: The values do not make a valid event.
    """
    document = flatten({name: value for name, value in stored.items() if value is not None})
    if columns["isolation_scope"] is not None:
        document["isolation_scope"] = columns["isolation_scope"]
    document |= {name: loads(columns[name]) for name in ("node_info", "output") if columns[name] is not None}
    document |= loads(columns["overflow"] or "{}")
    if columns["route"] is not None:
        document.setdefault("actions", {})["route"] = loads(columns["route"])
    document.setdefault("id", Event.new_id())
    return build_event(document)


@Operations.register_operation("add_workflow_columns")
@Operations.register_operation("drop_workflow_columns")
class _WorkflowColumns(MigrateOperation):
    def __init__(self, table: str, schema: str | None, add: bool) -> None:
        self.table = table
        self.schema = schema
        self.add = add

    @classmethod
    def add_workflow_columns(cls, operations: Operations, table: str, schema: str | None = None) -> None:
        """Adds the five columns, nullable and without a default, so that no row is rewritten."""
        operations.invoke(cls(table, schema, add=True))

    @classmethod
    def drop_workflow_columns(cls, operations: Operations, table: str, schema: str | None = None) -> None:
        """Drops them, and with them what a paused workflow needs to resume."""
        operations.invoke(cls(table, schema, add=False))


@Operations.implementation_for(_WorkflowColumns)
def _change_columns(operations: Operations, change: _WorkflowColumns) -> None:
    for name in COLUMNS:
        if change.add:
            operations.add_column(change.table, sa.Column(name, tables.TEXT), schema=change.schema)
        else:
            operations.drop_column(change.table, name, schema=change.schema)
