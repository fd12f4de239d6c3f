"""The field in which a handle carries the version of its session."""

import copy

from google.adk.sessions.session import Session

from session_store.adk.probes import expect, probe

_MARKER = "_storage_update_marker"


def marker_of(session: Session) -> str | None:
    return _private_fields(session).get(_MARKER)


def set_marker(session: Session, marker: str) -> None:
    _private_fields(session)[_MARKER] = marker


def _private_fields(session: Session) -> dict[str, str]:
    """Pydantic's own way to a private field goes through a failed lookup, several times for each append."""
    return session.__pydantic_private__  # type: ignore[return-value]


@probe("Session._storage_update_marker, by which the store detects a stale writer")
def require_marker() -> None:
    expect(_MARKER in Session.__private_attributes__, "it is gone")
    session = Session(id="probe", app_name="probe", user_id="probe")
    expect(marker_of(session) is None, "a new handle has one")
    set_marker(session, "marked")
    copies = (session.model_copy(), copy.deepcopy(session))
    expect(all(getattr(each, _MARKER) == "marked" for each in copies), "a copy of a handle loses it")
