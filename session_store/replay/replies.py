"""Makes up a reply that fits the schema which was stored with an interrupt."""

from typing import Any

from google.genai import types

from session_store import adk

_DEEPEST = 20
_TEXT_BY_FORMAT = {
    "date": "2030-01-01",
    "date-time": "2030-01-01T00:00:00Z",
    "time": "12:00:00",
    "email": "someone@example.com",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


class NoReply(Exception):
    pass


def reply_to(call: types.FunctionCall) -> types.Content:
    schema = (call.args or {}).get("response_schema")
    if call.name == "adk_request_credential":
        raise NoReply("it waits for a credential, which ADK would send to its provider")
    response: Any
    if call.name == "adk_request_confirmation" or (call.id or "").startswith("wf_tool_confirmation:"):
        response = {"confirmed": True}
    else:
        try:
            response = _fitting(schema, schema, 0) if schema else "yes"
        except (LookupError, TypeError, AttributeError, RecursionError):
            raise NoReply("no reply could be made up for its schema") from None
        response = response if isinstance(response, dict) else {"result": response}
        if call.name == "adk_request_input" and adk.input_reply_fault(response, schema):
            raise NoReply("no reply could be made up for its schema")
    answer = types.FunctionResponse(id=call.id, name=call.name, response=response)
    return types.UserContent(types.Part(function_response=answer))


def _fitting(schema: dict[str, Any], root: dict[str, Any], depth: int) -> Any:
    """The least that the schema allows, so that a field which has become required is missing. Booleans are true."""
    if depth > _DEEPEST:
        raise RecursionError

    def inner(each: Any) -> Any:
        return _fitting(each if isinstance(each, dict) else {}, root, depth + 1)

    if "$ref" in schema:
        return inner(root["$defs"][schema["$ref"].rpartition("/")[2]])
    if given := [schema["const"]] if "const" in schema else schema.get("enum"):
        return given[0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return inner(options[0])
    kind = schema.get("type") or ("object" if "properties" in schema else "string")
    match (kind[0] if isinstance(kind, list) else kind).lower():
        case "object":
            return {name: inner(schema.get("properties", {}).get(name)) for name in schema.get("required", ())}
        case "array":
            return [inner(schema.get("items"))] * min(schema.get("minItems", 0), 100)
        case "boolean":
            return True
        case "integer" | "number":
            lowest = schema["exclusiveMinimum"] + 1 if "exclusiveMinimum" in schema else schema.get("minimum", 1)
            return min(lowest, schema.get("maximum", lowest))
        case "null":
            return None
    text = "yes".ljust(min(schema.get("minLength", 0), 10_000), "s")[: schema.get("maxLength")]
    return _TEXT_BY_FORMAT.get(schema.get("format", ""), text)
