"""JSON Schemas for ADK events and sessions, and validation against them. Importing this loads no ADK."""

from session_store.compat.schema.published import load_schema
from session_store.compat.validate.values import Violation, validate_event, validate_session

__all__ = ["Violation", "load_schema", "validate_event", "validate_session"]
