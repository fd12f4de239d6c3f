"""The field in which a handle carries the version of its session."""

import copy

from google.adk.sessions.session import Session

from session_store.adk.probes import expect, probe


def marker_of(session: Session) -> str | None:
    return session._storage_update_marker


def set_marker(session: Session, marker: str) -> None:
    session._storage_update_marker = marker


@probe("Session._storage_update_marker, by which the store detects a stale writer")
def require_marker() -> None:
    expect("_storage_update_marker" in Session.__private_attributes__, "it is gone")
    session = Session(id="probe", app_name="probe", user_id="probe")
    expect(marker_of(session) is None, "a new handle has one")
    set_marker(session, "marked")
    copies = (session.model_copy(), copy.deepcopy(session))
    expect(all(marker_of(each) == "marked" for each in copies), "a copy of a handle loses it")
