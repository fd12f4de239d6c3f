"""What differs between ADK releases, and the checks of the private ADK names that we use."""

import contextlib
import functools
import importlib
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, cast

import google.adk.errors
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.sessions.session import Session
from google.adk.tools.tool_confirmation import ToolConfirmation
from pydantic import ValidationError

from session_store.errors import DependencyError

__all__ = ["AlreadyExistsError", "SessionNotFoundError", "StaleSessionError"]

RELEASE = tuple(map(int, google.adk.__version__.split(".")[:2]))
# Earlier releases ignore the invocation id, and run a workflow from its start.
FIRST_TO_RESUME_WORKFLOWS = (2, 2)
# Given an old answer beside a new one, 2.0 and 2.11 run the old answer's tool again. 2.17 does not.
PASSES_OVER_OLD_ANSWERS = RELEASE >= (2, 17)

# Before 2.7 a stale append raises a plain ValueError.
StaleSessionError: type[ValueError] = getattr(google.adk.errors, "StaleSessionError", ValueError)

# The error code of the events with which ADK closes a run that was aborted.
ABORTED = "INVOCATION_ABORTED"
# In the `custom_metadata` of events that `adk run --resume` and evaluations store again, in newer releases.
RESTORED_EVENT_KEY = "__adk_internal_restored_event"
_SERVER_MODULE = "google.adk.cli.api_server"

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


def _changed(what: str, other_remedy: str = "") -> DependencyError:
    return DependencyError(
        f"ADK {google.adk.__version__} has changed {what}. "
        f"Upgrade adk-session-store, or install an earlier ADK{other_remedy}."
    )


@functools.cache
def require_marker() -> None:
    """Without ADK's marker field, a copy of a handle would not know which revision it is at."""
    if "_storage_update_marker" not in Session.__private_attributes__:
        raise _changed("Session._storage_update_marker, by which the store detects a stale writer")


def marker_of(session: Session) -> str | None:
    return session._storage_update_marker


def set_marker(session: Session, marker: str) -> None:
    session._storage_update_marker = marker


def is_stale(error: BaseException) -> bool:
    """Before ADK 2.7 only its message tells a stale session from any other ValueError."""
    if StaleSessionError is not ValueError:
        return isinstance(error, StaleSessionError)
    return type(error) is ValueError and str(error).startswith(("The session has been modified", "This run no longer"))


def server_is_imported() -> bool:
    return _SERVER_MODULE in sys.modules


def on_server_app(extend: Callable[[Any, Any], None]) -> None:
    """From now on, ADK's server calls `extend(server, app)` with each FastAPI app that it builds."""
    server_class, build_app = _server()

    @functools.wraps(build_app)
    def build_and_extend(server: Any, *arguments: Any, **options: Any) -> Any:
        app = build_app(server, *arguments, **options)
        extend(server, app)
        return app

    server_class.get_fast_api_app = build_and_extend


def on_server_runner(server: Any, replace: Callable[[Any, Any], Any]) -> None:
    """From now on, this server uses `replace(runner, app)` in place of each runner that it makes for an `App`."""
    create = server._create_runner
    server._create_runner = lambda agentic_app, *rest, **named: replace(
        create(agentic_app, *rest, **named), agentic_app
    )


@functools.cache
def _server() -> tuple[Any, Callable[..., Any]]:
    """The class behind `adk api_server` and `adk web`, and its own `get_fast_api_app`. It has no public hook."""
    try:
        server_class = importlib.import_module(_SERVER_MODULE).ApiServer
        if (
            list(inspect.signature(server_class._create_runner).parameters)[1:2] == ["agentic_app"]
            and "_create_runner" in inspect.unwrap(server_class.get_runner_async).__code__.co_names
            and {"agent_loader", "session_service"} <= inspect.signature(server_class).parameters.keys()
        ):
            return server_class, server_class.get_fast_api_app
        reason = "ApiServer._create_runner is used differently"
    except (ImportError, AttributeError) as error:
        reason = str(error)
    raise _changed(f"how its server makes runners ({reason})")


def class_that_orders_resumed_nodes() -> type:
    """For a replay. Raises, before any code runs, if this release lacks a place where one of its stand-ins goes."""
    from google.adk.tools.function_tool import FunctionTool
    from google.adk.workflow import FunctionNode

    with contextlib.suppress(ImportError, AttributeError):
        barrier: Any = importlib.import_module("google.adk.workflow.utils._replay_sequence_barrier")
        if (
            hasattr(FunctionTool, "_invoke_callable")
            and "_func" in FunctionNode._run_impl.__code__.co_names
            and "events" in inspect.unwrap(barrier.ReplaySequenceBarrier.wait).__code__.co_names
        ):
            return cast(type, barrier.ReplaySequenceBarrier)
    raise _changed("how it calls tools and nodes, so that a replay could run the real ones")


def validates_replies_to_a_model(node_path: str | None) -> bool:
    """Whether ADK checks a reply against the schema, when a model at this node asked for the input.

    It does not outside a workflow node, nor at a root agent before ADK 2.5.
    """
    return bool(node_path) if RELEASE >= (2, 5) else "/" in (node_path or "")


@functools.cache
def reply_validator() -> Callable[[Any, Any], None]:
    """ADK's own check of a reply against a schema. It coerces, so a JSON Schema validator would refuse too much.

    It is tried once on a good and a bad reply, so that a change in ADK cannot turn the guard off unnoticed.
    """
    try:
        resuming = importlib.import_module("google.adk.workflow.utils._rehydration_utils")
        unwrap, validate = resuming._unwrap_response, resuming._validate_resume_response
        # Newer releases do not parse a reply as JSON when the schema asks for text.
        expects_text = resuming._schema_expects_text if "parse_json" in inspect.signature(unwrap).parameters else None

        def validator(response: Any, schema: Any) -> None:
            options = {"parse_json": False} if expects_text and expects_text(schema) else {}
            validate(unwrap(response, **options), schema)

        validator({"result": True}, {"type": "boolean"})
        try:
            validator({"result": [1]}, {"type": "boolean"})
        except ValueError:
            return validator
        reason = "it accepts a list for a boolean"
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        reason = str(error)
    raise _changed(f"how it checks a reply to an interrupt ({reason})", ", or pass guard_replies=False")


def input_reply_fault(response: Any, schema: Any) -> str | None:
    """What ADK would find wrong with a reply to an input request, if anything."""
    try:
        if schema:
            reply_validator()(response, schema)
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
    """Names the wrong fields but not their values, which may be private."""
    cause = error.__cause__ or error
    if not isinstance(cause, ValidationError):
        return "it is not the JSON that was asked for"
    return "; ".join(f"{'.'.join(map(str, f['loc'])) or 'reply'}: {f['msg']}" for f in cause.errors()[:3])
