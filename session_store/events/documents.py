"""A *document* is an event as plain JSON data in snake_case: the form between an `Event` and its row."""

import math
from typing import Any

from google.adk.events.event_actions import EventActions

from session_store.errors import InvalidInputError
from session_store.events.hydrate import build_event
from session_store.events.ids import check_id

Document = dict[str, Any]
_EMPTY_BY_DEFAULT = {name for name, field in EventActions.model_fields.items() if field.default_factory is dict}
_SCHEME_ALIASES = {"type_": "type", "in_": "in"}


def check_document(document: Document) -> None:
    """Refuses what could not be loaded again. ADK itself does not validate a field that is assigned later."""
    check_id("The event's id", document.get("id"))
    timestamp = document.get("timestamp")
    if not document["id"] or not isinstance(timestamp, int | float) or not math.isfinite(timestamp):
        raise InvalidInputError("An event needs an id, and a finite number of seconds as its timestamp.")
    try:
        build_event(document)
    except ValueError as error:
        raise InvalidInputError(f"Event {document['id']} is not a valid ADK event: {error}") from None


def without_defaults(actions: Document) -> Document:
    """Drops the actions that are unset. An empty `agent_state` is not a default, and stays."""
    return {
        name: value
        for name, value in actions.items()
        if value is not None and not (name in _EMPTY_BY_DEFAULT and value == {})
    }


def to_actions(dumped: Document) -> Document:
    """Turns actions that other code has dumped into the form that `flatten` writes."""
    actions = without_defaults(dumped)
    if isinstance(configs := actions.get("requested_auth_configs"), dict):
        actions["requested_auth_configs"] = {call: _with_scheme_aliases(config) for call, config in configs.items()}
    return actions


def _with_scheme_aliases(config: Any) -> Any:
    """ADK recognises an API key scheme by `type` and `in`. With `type_` and `in_` it loads as another kind."""
    if not isinstance(config, dict) or not isinstance(scheme := config.get("auth_scheme"), dict):
        return config
    return config | {"auth_scheme": {_SCHEME_ALIASES.get(name, name): value for name, value in scheme.items()}}
