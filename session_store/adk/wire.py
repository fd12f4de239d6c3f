"""An event as ADK's server shows it to a client."""

import importlib
from collections.abc import Callable
from typing import Any

from google.adk.events.event import Event

from session_store.adk.probes import expect, probe
from session_store.adk.releases import RELEASE, STAMPS_KEY


def _unchanged(value: Any) -> Any:
    return value


@probe("what its server keeps from clients")
def client_view() -> Callable[[Event], dict[str, Any]]:
    """ADK leaves out its own metadata from 2.11 on, and the secrets of credentials from 2.12 on."""
    without_metadata: Callable[[Event], Event] = _unchanged
    without_secrets: Callable[[dict[str, Any]], dict[str, Any]] = _unchanged
    if RELEASE >= (2, 11):
        without_metadata = importlib.import_module("google.adk.events._internal_metadata").public_event
        shown = without_metadata(Event(custom_metadata={STAMPS_KEY: 1, "own": 2}))
        expect(shown.custom_metadata == {"own": 2}, "its own metadata stays in an event")
    if RELEASE >= (2, 12):
        without_secrets = importlib.import_module("google.adk.auth.auth_credential")._redact_credential_secrets
        left = str(without_secrets({"output": {"authType": "oauth2", "oauth2": {"clientSecret": "hidden"}}}))
        expect("oauth2" in left and "hidden" not in left, "a client's secret stays in an event")
    return lambda event: without_secrets(
        without_metadata(event).model_dump(mode="json", by_alias=True, exclude_none=True)
    )
