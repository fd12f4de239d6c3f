"""The keys of sessions, users and apps, and the conditions that select by them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from session_store.events.ids import is_storable_id

# The start of a session's key: nothing, an app, an app and a user, or all three parts.
Owner = tuple[str, ...]
_PARAMETER_NAMES = ("app", "user", "session", "item")


class SessionKey(NamedTuple):
    app_name: str
    user_id: str
    session_id: str

    @classmethod
    def of(cls, row: Any) -> "SessionKey":
        """From a row that has the three columns."""
        return cls(row.app_name, row.user_id, row.session_id)

    def __str__(self) -> str:
        return f"session {self.session_id!r} (app {self.app_name!r}, user {self.user_id!r})"

    @property
    def is_storable(self) -> bool:
        return all(map(is_storable_id, self))

    @property
    def where(self) -> dict[str, Any]:
        """The parameters for `matching`."""
        return {"app": self.app_name, "user": self.user_id, "session": self.session_id}


def matching(*columns: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
    """The columns, in turn, equal the parameters `app`, `user`, `session` and `item`."""
    return sa.and_(*(column == sa.bindparam(name) for column, name in zip(columns, _PARAMETER_NAMES, strict=False)))


def where(key: Sequence[Any]) -> dict[str, Any]:
    """The parameters for `matching`."""
    return dict(zip(_PARAMETER_NAMES, key, strict=False))


def names_a_user(owner: Owner) -> bool:
    return len(owner) >= 2
