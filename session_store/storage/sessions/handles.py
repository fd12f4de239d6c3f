"""Builds ADK's `Session` and `Event` objects from stored rows. Nothing in them is shared with another caller."""

from google.adk.events.event import Event
from google.adk.sessions.session import Session

from session_store import adk
from session_store.database.tasks.large import building
from session_store.errors import UnreadableEventError
from session_store.events.codec import Codec, EventRow
from session_store.storage.owners import SessionKey
from session_store.storage.sessions.records import SessionVersion, StoredSession, Unmarked


def to_event(codec: Codec, key: SessionKey, seq: int, row: EventRow) -> Event:
    try:
        return codec.to_event(row)
    except (ValueError, TypeError) as error:
        raise UnreadableEventError(
            f"Event {seq} of {key} cannot be loaded: {error}. "
            "Use the ADK release that wrote it, or repair its row in store_events."
        ) from None


def to_session(codec: Codec, stored: StoredSession) -> Session:
    key = stored.key
    session = Session(
        id=key.session_id, app_name=key.app_name, user_id=key.user_id, last_update_time=stored.update_time
    )
    session.state = stored.state
    session.events = building(len(stored.events), lambda: [to_event(codec, key, *each) for each in stored.events])
    adk.set_marker(session, stored.version.marker())
    return session


def version_of(session: Session) -> SessionVersion | Unmarked:
    return SessionVersion.from_marker(adk.marker_of(session)) or Unmarked(
        frozenset(event.id for event in session.events), session.last_update_time
    )
