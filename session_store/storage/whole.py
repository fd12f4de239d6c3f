"""Sessions and shared state that are read from somewhere other than our tables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from session_store.events.codec import EventRow
from session_store.events.documents import Document
from session_store.events.state import Scope
from session_store.storage.owners import Owner, SessionKey


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Which sessions to read from ADK's tables, and how."""

    app_name: str | None = None
    user_id: str | None = None
    session_id: str | None = None
    legacy_timezone: str | None = None
    force_timezone: bool = False
    # Given the name of each unreadable row, which is then left out. Without it, such a row is an error.
    on_unreadable: Callable[[str], None] | None = None


class SharedState(NamedTuple):
    """An app's or a user's state. Its keys have no prefix."""

    scope: Scope
    owner: Owner
    state: Document
    update_time: float


class WholeSession(NamedTuple):
    key: SessionKey
    create_time: float
    update_time: float
    # The session's own keys, without the app's and the user's.
    state: Document
    events: list[EventRow]
