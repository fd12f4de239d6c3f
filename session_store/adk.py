"""What differs between ADK releases, and every use of a private ADK name."""

import importlib
import json
from typing import Any

import google.adk.errors
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events.event import Event
from google.adk.sessions.base_session_service import BaseSessionService
from google.adk.sessions.session import Session
from google.adk.tools.tool_confirmation import ToolConfirmation
from pydantic import ValidationError

__all__ = ["AlreadyExistsError", "SessionNotFoundError", "StaleSessionError"]

RELEASE = tuple(map(int, google.adk.__version__.split(".")[:2]))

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


def checks_a_models_question(node_path: str | None) -> bool:
    """Outside any node ADK takes a reply as it comes, and before 2.5 at a root agent too."""
    return bool(node_path) if RELEASE >= (2, 5) else "/" in (node_path or "")


def input_reply_fault(response: Any, schema: Any) -> str | None:
    """ADK's own check, which coerces: a JSON Schema validator would refuse replies that ADK takes."""
    resuming = importlib.import_module("google.adk.workflow.utils._rehydration_utils")
    if not schema or not hasattr(resuming, "_validate_resume_response"):
        return None
    try:
        keeps_text = hasattr(resuming, "_schema_expects_text") and resuming._schema_expects_text(schema)
        value = resuming._unwrap_response(response, **{"parse_json": False} if keeps_text else {})
        resuming._validate_resume_response(value, schema)
    except ValueError as error:
        return _fault_in(error)
    return None


def confirmation_reply_fault(response: Any) -> str | None:
    try:
        if response is None:
            return None
        if hasattr(ToolConfirmation, "from_response_dict"):
            ToolConfirmation.from_response_dict(response)
        else:
            wrapped = response.keys() == {"response"}
            ToolConfirmation.model_validate(json.loads(response["response"]) if wrapped else response)
    except (ValueError, TypeError) as error:
        return _fault_in(error)
    return None


def _fault_in(error: BaseException) -> str:
    """Names fields, and none of the reply's values."""
    cause = error.__cause__ or error
    if not isinstance(cause, ValidationError):
        return "it is not the JSON that was asked for"
    return "; ".join(f"{'.'.join(map(str, f['loc'])) or 'reply'}: {f['msg']}" for f in cause.errors()[:3])
