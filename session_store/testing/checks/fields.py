"""Checks that every event field is stored. The fields come from the installed ADK, so new ones are checked too."""

import datetime
import enum
import itertools
import types
import typing
from typing import Any

from fastapi.openapi.models import APIKey
from google.adk.auth import AuthConfig, AuthCredential, AuthCredentialTypes
from google.adk.events import Event
from pydantic import BaseModel

from session_store.testing.support.check import CheckGroup
from session_store.testing.support.comparing import as_plain, differences, join_problems
from session_store.testing.support.events import BASE_TIMESTAMP
from session_store.testing.support.expectations import CheckFailed, expect
from session_store.testing.support.probe import Probe

# Each variant takes another member of every union, and the other value of every boolean.
VARIANTS = 4

fields = CheckGroup("fields")


def api_key_request() -> AuthConfig:
    return AuthConfig(
        auth_scheme=APIKey.model_validate({"in": "header", "name": "X-Key", "description": "The ledger"}),
        raw_auth_credential=AuthCredential(auth_type=AuthCredentialTypes.API_KEY, api_key="placeholder"),
        credential_key="ledger",
    )


class EventSampler:
    """Builds an event in which every field, at every depth, has a value of its own."""

    def __init__(self, variant: int) -> None:
        self.variant = variant
        self.numbers = itertools.count(1)
        self.unknown_types: set[str] = set()

    def event(self) -> Event:
        event: Event = self._model(Event, ())
        # A partial event is never stored.
        event.partial = False
        event.timestamp = BASE_TIMESTAMP + self.variant
        event.id = f"variant-{self.variant}"
        return event

    def _model(self, model: type[BaseModel], parents: tuple[type, ...]) -> Any:
        if model in parents:
            return None
        values = {}
        for name, field in model.model_fields.items():
            if name == "requested_auth_configs":
                # A fixed sample: later ADK releases annotate it as Any, and one value cannot fill every auth scheme.
                values[name] = {"call": api_key_request()}
            elif (value := self._value(field.annotation, name, (*parents, model))) is not None:
                values[name] = value
        # Not validated: some models refuse to have all their fields set by name.
        return model.model_construct(None, **values)

    def _value(self, annotation: Any, name: str, parents: tuple[type, ...]) -> Any:
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        number = next(self.numbers)
        if origin is typing.Annotated:
            return self._value(arguments[0], name, parents)
        if origin in (typing.Union, types.UnionType):
            members = [member for member in arguments if member is not type(None)]
            return self._value(members[self.variant % len(members)], name, parents)
        if origin is typing.Literal:
            return arguments[self.variant % len(arguments)]
        if origin in (list, set, dict):
            item = self._value(arguments[-1], name, parents)
            if item is None:
                return None
            return {f"key_{number}": item} if origin is dict else origin([item])
        if annotation in (Any, object, dict):
            return {"snake_key": [number, 0.5, True, None], "camelKey": {"text": name, "nothing": None}}
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            return self._model(annotation, parents)
        if isinstance(annotation, type) and issubclass(annotation, enum.Enum):
            return list(annotation)[-1 - self.variant % len(annotation)]
        simple = {
            str: f"{name}-{number}",
            int: number,
            float: number + 0.5,
            bool: self.variant % 2 == 0,
            bytes: b"\xff\xfe\x00" + name.encode(),
            datetime.datetime: datetime.datetime(2025, 6, 1, 12, 30, tzinfo=datetime.UTC),
        }
        if annotation not in simple:
            self.unknown_types.add(f"{parents[-1].__name__}.{name}: {annotation}")
        return simple.get(annotation)


@fields.required("every_event_field", "whatever uses that field finds it empty after a restart, with no error")
async def every_event_field(probe: Probe) -> None:
    events = [EventSampler(variant).event() for variant in range(VARIANTS)]
    sent = as_plain(events)
    loaded = as_plain((await probe.stored(*events)).events)
    expect("the number of events", len(loaded), len(sent))
    problems = {
        problem.partition(" ")[0]: problem
        for pair in zip(sent, loaded, strict=True)
        for problem in differences(*pair, "event")
        # ADK's own model reads an auth scheme back from JSON as another scheme class, which has more fields.
        if not (".auth_scheme." in problem and problem.endswith("should not be there"))
    }
    if problems:
        raise CheckFailed(join_problems(list(problems.values()), limit=20))


@fields.required("unset_fields", "events gain values that nobody set")
async def unset_fields(probe: Probe) -> None:
    await probe.expect_round_trip(Event(author="agent", invocation_id="invocation", timestamp=BASE_TIMESTAMP))
