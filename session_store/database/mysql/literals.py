"""Keeps values as data under every `sql_mode`. The MySQL drivers write them into the statement's text.

aiomysql escapes bytes with backslashes even under NO_BACKSLASH_ESCAPES, where a quote then ends the literal, and
MariaDB's EMPTY_STRING_IS_NULL reads '' as NULL. A hexadecimal literal means the same in every mode.
"""

from typing import Any

import sqlalchemy as sa

from session_store.errors import DependencyError

# A flag of the status that the server sends with each answer.
_NO_BACKSLASH_ESCAPES = 512


class _Hexadecimal:
    def __init__(self, value: bytes) -> None:
        self.literal = f"_binary X'{value.hex()}'"


def send_values_as_data(connection: sa.Connection) -> None:
    """Lasts as long as this `Connection`, so other users of the engine see no change."""
    as_bytes: Any = bytes
    if connection.dialect.driver == "aiomysql":
        from pymysql.converters import encoders  # type: ignore[import-untyped]

        encoders.setdefault(_Hexadecimal, lambda value, mapping: value.literal)
        as_bytes = _Hexadecimal
    else:
        _require_safe_bytes(connection.connection.driver_connection)

    def safe(value: Any) -> Any:
        if isinstance(value, bytes | bytearray | memoryview):
            return as_bytes(value)
        return as_bytes(b"") if value == "" else value

    def safe_row(row: Any) -> Any:
        return {name: safe(value) for name, value in row.items()} if isinstance(row, dict) else tuple(map(safe, row))

    def rewrite(_: object, cursor: object, statement: str, parameters: Any, *rest: object) -> tuple[str, Any]:
        return statement, list(map(safe_row, parameters)) if isinstance(parameters, list) else safe_row(parameters)

    sa.event.listen(connection, "before_cursor_execute", rewrite, retval=True)


def _require_safe_bytes(asyncmy: Any) -> None:
    """asyncmy 0.3 writes bytes in hexadecimal by itself. Older releases have aiomysql's fault."""
    if "\\" in asyncmy.escape(b"'") and asyncmy.server_status & _NO_BACKSLASH_ESCAPES:
        raise DependencyError("This asyncmy is unsafe under sql_mode NO_BACKSLASH_ESCAPES. Install asyncmy>=0.3.")
