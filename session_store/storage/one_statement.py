"""The parts of PostgreSQL statements that do a whole write in one round trip.

Such a statement begins with a step named `head`, which writes the session's row if all is as expected. Every other
step depends on it. If `head` is empty, nothing is written, and the caller finds out why in a transaction.
"""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from session_store.events.codec import Codec
from session_store.events.encryption import Key, Keys
from session_store.events.state import Scope
from session_store.storage import tables
from session_store.storage.phases import SETTLED_PHASES
from session_store.storage.state import STATE_TABLES, Delta, changed_rows

# The type of each column that `arrays_of` sends.
Columns = Mapping[str, str]
_STATE: Columns = {
    **dict.fromkeys(("name_hash", "name", "exact_name"), "text"),
    "value": "json",
    "ordinal": "bigint",
    "update_time": "float8",
}
_OWNER = ("$app", "$user", "$session")
# Stands for the schema until the parameters are numbered, because its name may hold a dollar sign.
SCHEMA = "{schema}"


class Sql:
    """A statement that was written with `$name` for its parameters."""

    def __init__(self, text: str, prefix: str) -> None:
        names = list(dict.fromkeys(re.findall(r"\$(\w+)", text)))
        self.text = re.sub(r"\$(\w+)", lambda found: f"${names.index(found[1]) + 1}", text).replace(SCHEMA, prefix)
        self.arguments = operator.itemgetter(*names)


def may_write(keys: Keys, key: Key | None) -> str:
    """The condition that no upgrade is under way, and that the store takes values under this key, or in clear text."""
    if key:
        return f"{_IS_SETTLED} AND EXISTS (SELECT FROM {SCHEMA}store_keys WHERE id = '{key.id}' AND retired = 0)"
    return _TAKES_CLEAR_TEXT if keys.are_listed else _HAS_NO_LIST_OF_KEYS


_IS_SETTLED = f"""NOT EXISTS (
    SELECT FROM {SCHEMA}store_upgrade WHERE phase NOT IN ({", ".join(f"'{phase}'" for phase in SETTLED_PHASES)}))"""
_TAKES_CLEAR_TEXT = f"{_IS_SETTLED} AND NOT EXISTS (SELECT FROM {SCHEMA}store_keys)"
_HAS_NO_LIST_OF_KEYS = f"""{_IS_SETTLED} AND NOT EXISTS (
    SELECT FROM {SCHEMA}{tables.VERSION_TABLE} WHERE version_num >= '{tables.EXTENDED_REVISION}')"""


def arrays_of(name: str, columns: Columns, rows: Sequence[Mapping[str, Any]]) -> dict[str, list[str | None]]:
    """The parameters for `insert_from_arrays`. All are text: for any other array, asyncpg first asks the server."""
    return {
        f"{name}_{column}": [row[column] if kind in ("text", "json") else repr(row[column]) for row in rows]
        for column, kind in columns.items()
    }


def insert_from_arrays(table: str, owner: Sequence[str], name: str, columns: Columns, after: str = "head") -> str:
    """Counting the rows of the step `after` makes that step finish first, so all writers lock in the same order."""
    names = ", ".join(f'"{column}"' for column in columns)
    values = ", ".join(f'entry."{column}"::{kind}' for column, kind in columns.items())
    arrays = ", ".join(f"${name}_{column}::text[]" for column in columns)
    return f"""INSERT INTO {SCHEMA}{table} ({", ".join(owner)}, {names})
        SELECT {", ".join(_OWNER[: len(owner)])}, {values} FROM unnest({arrays}) AS entry ({names})
        WHERE (SELECT count(*) FROM {after}) > 0"""


def add_state(
    parameters: dict[str, Any], codec: Codec, key: Key | None, session: Sequence[str], deltas: Sequence[Delta]
) -> tuple[Scope, ...]:
    """Adds the parameters for `state_steps`, and returns the scopes that change."""
    by_scope = changed_rows(session, deltas)
    for scope, rows in by_scope.items():
        parameters |= arrays_of(scope, _STATE, STATE_TABLES[scope].encrypted(codec, key, rows))
    return tuple(by_scope)


def state_steps(scopes: Iterable[Scope]) -> list[str]:
    steps, previous = [], "head"
    for scope in scopes:
        table, owner = STATE_TABLES[scope].table.name, STATE_TABLES[scope].owner_names
        steps.append(
            f"""{scope}_state AS ({insert_from_arrays(table, owner, scope, _STATE, previous)}
            ON CONFLICT ({", ".join(owner)}, name_hash)
            DO UPDATE SET value = excluded.value, update_time = excluded.update_time RETURNING 1)"""
        )
        previous = f"{scope}_state"
    return steps
