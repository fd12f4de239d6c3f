"""What differs between ADK releases, and every private name of ADK that we use.

Before a private name is used, a probe checks that it still behaves as we expect. If it does not, the feature that
needs it raises `DependencyError`, and never goes on without it.
"""

from session_store.adk.a2a import a2a_executor_with, a2a_runner_given_to, a2a_runner_of, on_a2a_import
from session_store.adk.releases import (
    ABORTED,
    INERT_MODEL_HOOKS,
    PASSES_OVER_OLD_ANSWERS,
    RELEASE,
    RESTORED_EVENT_KEY,
    STAMPS_KEY,
    AlreadyExistsError,
    SessionNotFoundError,
    StaleSessionError,
    is_stale,
)
from session_store.adk.replies import (
    confirmation_reply_fault,
    input_reply_fault,
    reply_validator,
    validates_replies_to_a_model,
)
from session_store.adk.server import on_server_app, on_server_runner, server_is_imported
from session_store.adk.sessions import marker_of, require_marker, set_marker
from session_store.adk.triggers import TriggerTry, on_trigger, trigger_sources
from session_store.adk.wire import client_view
