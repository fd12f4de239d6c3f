"""What differs between ADK releases, and every use of a private ADK name."""

import google.adk.errors
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session

__all__ = ["AlreadyExistsError", "SessionNotFoundError", "StaleSessionError"]

# Before 2.7 a stale append raises a plain ValueError.
StaleSessionError: type[ValueError] = getattr(google.adk.errors, "StaleSessionError", ValueError)

# Hooks of ADK's and genai's models that leave a snake_case document of the right types as it is.
INERT_MODEL_HOOKS = frozenset(
    {
        "Event._accept_convenience_kwargs",
        "Event.model_post_init",
        "EventActions._parse_auth_configs",
        "BaseModel._check_field_type_mismatches",
        "Part.__init__",
    }
)


def marker_of(session: Session) -> str | None:
    return session._storage_update_marker


def set_marker(session: Session, marker: str) -> None:
    session._storage_update_marker = marker


def move_temp_state(service: BaseSessionService, session: Session, event: Event) -> None:
    """Takes `temp:` keys out of the event and into the handle, without appending the event."""
    service._apply_temp_state(session, event)
    service._trim_temp_delta_state(event)
