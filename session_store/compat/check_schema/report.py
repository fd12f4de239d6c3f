"""Runs a user's schema against recorded ADK 2.x events, and edits it to accept them."""

import collections
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from session_store.compat.check_schema.diagnosis import Cause, Diagnosis
from session_store.compat.check_schema.user_schema import UserSchema
from session_store.compat.schema.overlay import Schema

SAMPLES = Path(__file__).parent / "samples"
# An edit can uncover an error one level deeper, so checking and editing repeat. No sample is nearly this deep.
_MAX_ROUNDS = 20


@dataclass(frozen=True)
class Rejection:
    field: str
    reason: str
    schema_pointer: str
    events: int
    fixable: bool


@dataclass(frozen=True)
class SchemaReport:
    casings: list[str]
    nulls: bool
    events: int
    rejected_events: int
    rejections: list[Rejection]
    # Rules on the application's own data, such as agent names, which the samples cannot meet.
    application_rules: list[Rejection]
    fixed_schema: Schema


@dataclass(frozen=True, order=True)
class _Conflict:
    """A field of the events, and the rule of the user's schema that rejects it."""

    field: str
    schema_pointer: str


@dataclass
class _Occurrences:
    causes: list[Cause] = dataclasses.field(default_factory=list)
    event_indexes: set[int] = dataclasses.field(default_factory=set)


def _samples(casings: list[str], *prefixes: str, nulls: bool) -> list[Any]:
    paths = [path for p in prefixes for casing in casings for path in sorted(SAMPLES.glob(f"{p}-*-{casing}.jsonl"))]
    lines = (line for path in paths if ("nulls" in path.name) == nulls for line in path.read_bytes().splitlines())
    return [json.loads(line) for line in lines]


def _takes_nulls(user_schema: UserSchema, events_with_nulls: list[Any]) -> bool:
    """Whether the schema was written for dumps in which every unset field is null."""
    diagnosis = Diagnosis(user_schema, nulls=True)
    return user_schema.mentions_null() and not any(
        cause.is_about_null and not cause.about_application
        for event in events_with_nulls
        for cause in diagnosis.causes(event)
    )


def check_schema(
    user_schema: UserSchema, *, casing: str | None = None, nulls: bool | None = None, typescript: bool = False
) -> SchemaReport:
    """Reports what the schema rejects, and fixes it in place. By default `casing` and `nulls` follow the schema."""
    casings = [casing] if casing else user_schema.casings()
    events = _samples(casings, "py", *(["ts"] if typescript else []), nulls=False)
    events_with_nulls = _samples(casings, "py", nulls=True)
    if nulls is None:
        nulls = _takes_nulls(user_schema, events_with_nulls)
    if nulls:
        events += events_with_nulls

    diagnosis = Diagnosis(user_schema, nulls)
    found: dict[_Conflict, _Occurrences] = collections.defaultdict(_Occurrences)
    for _ in range(_MAX_ROUNDS):
        causes = [(index, cause) for index, event in enumerate(events) for cause in diagnosis.causes(event)]
        before = json.dumps(user_schema.document)
        for index, cause in causes:
            occurrences = found[_Conflict(cause.field, cause.schema_pointer)]
            occurrences.causes.append(cause)
            occurrences.event_indexes.add(index)
            if cause.edit and not cause.about_application:
                cause.edit()
        if json.dumps(user_schema.document) == before:
            break
        user_schema.reindex()
    remaining = {_Conflict(cause.field, cause.schema_pointer) for _, cause in causes}

    rejections: list[Rejection] = []
    application_rules: list[Rejection] = []
    rejected: set[int] = set()
    for conflict in sorted(found):
        causes_here, indexes = found[conflict].causes, found[conflict].event_indexes
        about_adk = [cause for cause in causes_here if not cause.about_application]
        reason = "; ".join(list(dict.fromkeys(cause.reason for cause in about_adk or causes_here))[:3])
        pointer = f"#{conflict.schema_pointer}"
        rejection = Rejection(conflict.field, reason, pointer, len(indexes), fixable=conflict not in remaining)
        (rejections if about_adk else application_rules).append(rejection)
        rejected |= indexes if about_adk else set()
    return SchemaReport(
        casings, nulls, len(events), len(rejected), rejections, application_rules, user_schema.finished()
    )
