"""What the listings share: pages, cursors and filters. A cursor holds the sort key of a page's last item."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from session_store.errors import InvalidInputError
from session_store.events.ids import check_id, is_storable_id
from session_store.events.jsontext import for_text_column

T = TypeVar("T")
DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 10_000


@dataclass(frozen=True)
class Page(Generic[T]):
    """One page of a listing.

    Attributes:
        items: What the page holds.
        next_cursor: Pass it as `cursor`, with the same filters, for the next page. None on the last.
    """

    items: list[T]
    next_cursor: str | None


def read_cursor(cursor: str | None, limit: int, *kinds: type) -> list[Any] | None:
    """Checks `limit`, and returns the position in the cursor, whose values must be of these types."""
    if not 1 <= limit <= MAX_PAGE_SIZE:
        raise InvalidInputError(f"limit must be from 1 to {MAX_PAGE_SIZE:,}. Follow next_cursor for more.")
    if cursor is None:
        return None
    try:
        values = json.loads(base64.urlsafe_b64decode(cursor))
        if tuple(map(type, values)) == kinds and all(is_storable_id(str(value)) for value in values):
            return list(values)
    except (ValueError, TypeError, RecursionError):
        pass
    raise InvalidInputError("That is not a cursor of this listing. Pass the next_cursor of the page before.")


def next_cursor(positions: Sequence[Sequence[Any]], limit: int) -> str | None:
    """`positions` are the sort keys of the rows that were read. More than `limit` means that another page follows."""
    if len(positions) <= limit:
        return None
    return base64.urlsafe_b64encode(json.dumps(list(positions[limit - 1])).encode()).decode()


def check_ids(**ids: str | None) -> None:
    for field, value in ids.items():
        if value is not None:
            check_id(field, value)


def at_node(column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
    """Whether the path equals `node`, or passes through a node of that name. Not LIKE: SQLite's ignores case."""
    path = sa.literal("/").concat(column)
    step = sa.bindparam("node_step", type_=sa.Text)
    return sa.or_(column == sa.bindparam("node"), sa.func.replace(path, step, "") != path)


def node_parameters(node: str | None) -> dict[str, str]:
    return {"node": for_text_column(node or ""), "node_step": for_text_column(f"/{node}@")}
