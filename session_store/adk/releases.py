"""The installed release of ADK, and the names and behaviour that depend on it."""

import google.adk.errors
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError

__all__ = ["AlreadyExistsError", "SessionNotFoundError", "StaleSessionError"]

RELEASE = tuple(map(int, google.adk.__version__.split(".")[:2]))
# Given an old answer beside a new one, 2.0 and 2.11 run the old answer's tool again. 2.17 does not.
PASSES_OVER_OLD_ANSWERS = RELEASE >= (2, 17)

# Before 2.7 a stale append raises a plain ValueError.
StaleSessionError: type[ValueError] = getattr(google.adk.errors, "StaleSessionError", ValueError)

# The error code of the events with which ADK closes a run that was aborted.
ABORTED = "INVOCATION_ABORTED"
# In the `custom_metadata` of events that `adk run --resume` and evaluations store again, in newer releases.
RESTORED_EVENT_KEY = "__adk_internal_restored_event"
# In the `custom_metadata` of a function call that `ToolCallIntegrityPlugin` has signed.
STAMPS_KEY = "__adk_internal_fc_hmac"

# Hooks of ADK's and genai's models that leave a snake_case document of the right types as it is.
# `events.hydrate` compares its result with Pydantic's before it relies on that.
INERT_MODEL_HOOKS = frozenset(
    {
        "Event._accept_convenience_kwargs",
        "Event.model_post_init",
        "EventActions._parse_auth_configs",
        "BaseModel._check_field_type_mismatches",
        "Part.__init__",
    }
)


def is_stale(error: BaseException) -> bool:
    """Before ADK 2.7 only its message tells a stale session from any other ValueError."""
    if StaleSessionError is not ValueError:
        return isinstance(error, StaleSessionError)
    return type(error) is ValueError and str(error).startswith(("The session has been modified", "This run no longer"))
