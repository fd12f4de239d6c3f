"""The scopes of state, and a state key as it is stored."""

import enum
from typing import Any, NamedTuple

from google.adk.events.event import Event

from session_store.errors import InvalidInputError

_TEMP_PREFIX = "temp:"


class Scope(enum.StrEnum):
    """Who owns a state key. Writers lock the scopes in this order, and a merged state lists them in it."""

    SESSION = "session"
    APP = "app"
    USER = "user"

    @property
    def prefix(self) -> str:
        return "" if self is Scope.SESSION else f"{self.value}:"


_SHARED_SCOPES = {scope.value: scope for scope in (Scope.APP, Scope.USER)}
_SCOPES = tuple(Scope)


class StateEntry(NamedTuple):
    """One key and its value, as the columns of a state table hold them."""

    name_hash: str
    # Without the scope's prefix.
    name: str
    # The name as a JSON string, if a text column cannot hold it.
    exact_name: str | None
    value: str
    # Its position among the keys that were set together.
    place: int


# Only the scopes that change, in the order of `Scope`.
StateChanges = dict[Scope, list[StateEntry]]


def without_temp(state: dict[str, Any]) -> dict[str, Any]:
    if not all(isinstance(key, str) for key in state):
        raise InvalidInputError("A state key is not text. Convert it with str().")
    return {key: value for key, value in state.items() if not key.startswith(_TEMP_PREFIX)}


def only_changes_state(event: Event) -> bool:
    """As the event of ADK's `PATCH` does. It may also note a saved artifact."""
    if event.content or event.output is not None or event.error_code or event.long_running_tool_ids:
        return False
    actions = {name for name, value in event.actions if value is not None and value != {}}
    return not event.node_info.path and actions <= {"state_delta", "artifact_delta"}


def split_state(state: dict[str, Any]) -> dict[Scope, dict[str, Any]]:
    """Each scope's keys without their prefix. Empty scopes and `temp:` keys are left out."""
    scopes: dict[Scope, dict[str, Any]] = {scope: {} for scope in _SCOPES}
    for key, value in state.items():
        prefix, colon, name = key.partition(":")
        if colon and prefix in _SHARED_SCOPES:
            scopes[_SHARED_SCOPES[prefix]][name] = value
        elif not key.startswith(_TEMP_PREFIX):
            scopes[Scope.SESSION][key] = value
    return {scope: values for scope, values in scopes.items() if values}
