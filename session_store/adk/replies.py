"""What ADK would find wrong with a reply to an interrupt."""

import contextlib
import importlib
import inspect
import json
from collections.abc import Callable
from typing import Any

from google.adk.tools.tool_confirmation import ToolConfirmation
from pydantic import ValidationError

from session_store.adk.probes import Unexpected, probe
from session_store.adk.releases import RELEASE


def validates_replies_to_a_model(node_path: str | None) -> bool:
    """Whether ADK checks a reply against the schema, when a model at this node asked for the input.

    It does not outside a workflow node, nor at a root agent before ADK 2.5.
    """
    return bool(node_path) if RELEASE >= (2, 5) else "/" in (node_path or "")


@probe("how it checks a reply to an interrupt", ", or pass guard_replies=False")
def reply_validator() -> Callable[[Any, Any], None]:
    """ADK's own check of a reply against a schema. It coerces, so a JSON Schema validator would refuse too much."""
    resuming = importlib.import_module("google.adk.workflow.utils._rehydration_utils")
    unwrap, validate = resuming._unwrap_response, resuming._validate_resume_response
    # Newer releases do not parse a reply as JSON when the schema asks for text.
    expects_text = resuming._schema_expects_text if "parse_json" in inspect.signature(unwrap).parameters else None

    def validator(response: Any, schema: Any) -> None:
        options = {"parse_json": False} if expects_text and expects_text(schema) else {}
        validate(unwrap(response, **options), schema)

    validator({"result": True}, {"type": "boolean"})
    with contextlib.suppress(ValueError):
        validator({"result": [1]}, {"type": "boolean"})
        raise Unexpected("it accepts a list for a boolean")
    return validator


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
