"""Additions to what ADK's Python models declare: the fields and formats of the other SDKs and of `adk run`."""

from typing import Any

Schema = dict[str, Any]

BASE64 = r"^[A-Za-z0-9+/_\r\n-]*={0,2}[\r\n]*$"
DIGITS = r"^-?[0-9]+$"
# Not `format: date-time`: Ajv's strict mode refuses that without a plug-in, and other validators ignore it.
RFC_3339 = (
    r"^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])[Tt ]([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)"
    r"(\.[0-9]+)?([Zz]|[+-][0-9]{2}:[0-9]{2})$"
)

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_NUMBER = {"type": "number"}
_TEXTS = {"type": "array", "items": _TEXT}
_TIME = {"anyOf": [_NUMBER, {"type": "string", "pattern": RFC_3339}]}
_ROUTES = [_FLAG, _NUMBER, _TEXT]

# Fields to add to a model, or to put in place of ADK's. The generator adds null and the other casing.
FIELDS: dict[str, dict[str, Schema]] = {
    "Session": {"last_update_time": _TIME},
    "Event": {
        "timestamp": _TIME,
        "custom_metadata": {"anyOf": [{"type": "object"}, {"type": "array", "items": {"type": "object"}}]},
        "route": {"anyOf": [*_ROUTES, {"type": "array", "items": {"anyOf": _ROUTES}}]},
        "is_compacted": _FLAG,
        "start_time": _NUMBER,
        "end_time": _NUMBER,
        "compacted_content": _TEXT,
        "is_scratchpad": _FLAG,
        "is_node_error": _FLAG,
        "error_type": _TEXT,
        "attempt_count": {"type": "integer"},
        "routes": _TEXTS,
        "requested_input": {"$ref": "#/$defs/RequestedInput"},
        "session_resumption_handle": _TEXT,
        "session_id": _TEXT,
        "node_path": _TEXT,
    },
    "EventActions": {"deleted_artifact_ids": _TEXTS},
    # TypeScript passes this 64-bit number on as the API sent it, which is as text.
    "LiveServerSessionResumptionUpdate": {
        "last_consumed_client_message_index": {"anyOf": [{"type": "integer"}, {"type": "string", "pattern": DIGITS}]}
    },
    "RequestedInput": {"interrupt_id": _TEXT, "message": _TEXT, "response_schema": {}, "payload": {}},
}

# Only these schemes have their keys checked: an application's own scheme may use the same keys for other things.
STANDARD_AUTH_SCHEMES = ["apiKey", "http", "oauth2", "openIdConnect"]
