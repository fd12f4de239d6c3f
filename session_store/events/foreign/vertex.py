"""An event as the REST API of Vertex AI's sessions gives it: a resource that holds the event, or its parts."""

from session_store.events.foreign.spelling import JsonObject, get, own_copy, put, rename, take

# The fields that hold parts of the event.
ENVELOPES = ("raw_event", "event_metadata")


def is_resource(event: JsonObject) -> bool:
    return _id_in_name(event) is not None or any(isinstance(get(event, name), dict) for name in ENVELOPES)


def _id_in_name(event: JsonObject) -> str | None:
    name = event.get("name")
    return name.rpartition("/")[2] if isinstance(name, str) and "/events/" in name else None


def unwrapped(resource: JsonObject) -> JsonObject:
    """As ADK's own `VertexAiSessionService` reads it, so that both give an event the same id and time."""
    if isinstance(raw := get(resource, "raw_event"), dict) and raw:
        event = dict(raw)
        for name in "invocation_id", "author", "timestamp":
            put(event, name, get(resource, name))
    else:
        event = _from_parts(dict(resource))
    if not event.get("id"):
        put(event, "id", _id_in_name(resource))
    return event


def _from_parts(event: JsonObject) -> JsonObject:
    if _id_in_name(event) is not None:
        del event["name"]
    take(event, "raw_event")
    if isinstance(get(event, "event_metadata"), dict | None):
        event |= take(event, "event_metadata") or {}
    actions = own_copy(event, "actions")
    rename(actions, "transfer_agent", "transfer_to_agent")
    if isinstance(get(event, "custom_metadata"), dict):
        _unpack_metadata(event, actions)
    return event


def _unpack_metadata(event: JsonObject, actions: JsonObject) -> None:
    """Python and TypeScript put the fields that the API lacks into the metadata."""
    metadata = own_copy(event, "custom_metadata")
    put(event, "usage_metadata", metadata.pop("_usage_metadata", None))
    if get(compaction := metadata.pop("_compaction", None), "start_time") is not None:
        event |= {"is_compacted": True, **compaction}
    else:
        put(actions, "compaction", compaction)
    if isinstance(metadata.get("_workflow"), dict):
        workflow = dict(metadata.pop("_workflow"))
        for name in "agent_state", "end_of_agent":
            put(actions, name, take(workflow, name))
        event |= workflow
    if not metadata:
        take(event, "custom_metadata")
