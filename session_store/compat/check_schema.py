"""Runs a team's own schema against real ADK 2.x events, and mends it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from session_store.compat.overlay import Schema
from session_store.compat.rejections import Cause, Diagnosis
from session_store.compat.their_schema import TheirSchema

SAMPLES = Path(__file__).parent / "samples"
# One edit can uncover another error beneath it, but no sample is nested nearly this deep.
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


def _samples(casings: list[str], *prefixes: str, nulls: bool) -> list[Any]:
    paths = [path for p in prefixes for casing in casings for path in sorted(SAMPLES.glob(f"{p}-*-{casing}.jsonl"))]
    lines = (line for path in paths if ("nulls" in path.name) == nulls for line in path.read_bytes().splitlines())
    return [json.loads(line) for line in lines]


def _takes_nulls(theirs: TheirSchema, events_with_nulls: list[Any]) -> bool:
    """Whether the schema was written for dumps in which every unset field is null."""
    diagnosis = Diagnosis(theirs, nulls=True)
    return theirs.mentions_null() and not any(
        cause.is_about_null and not cause.about_application
        for event in events_with_nulls
        for cause in diagnosis.causes(event)
    )


def check_schema(
    theirs: TheirSchema, *, casing: str | None = None, nulls: bool | None = None, typescript: bool = False
) -> SchemaReport:
    """Edits `theirs` as it goes. `casing` and `nulls` follow the schema unless they are given."""
    casings = [casing] if casing else theirs.casings()
    events = _samples(casings, "py", *(["ts"] if typescript else []), nulls=False)
    events_with_nulls = _samples(casings, "py", nulls=True)
    if nulls is None:
        nulls = _takes_nulls(theirs, events_with_nulls)
    if nulls:
        events += events_with_nulls

    diagnosis = Diagnosis(theirs, nulls)
    found: dict[tuple[str, str], tuple[list[Cause], set[int]]] = {}
    for _ in range(_MAX_ROUNDS):
        causes = [(index, cause) for index, event in enumerate(events) for cause in diagnosis.causes(event)]
        before = json.dumps(theirs.document)
        for index, cause in causes:
            alike, indexes = found.setdefault((cause.field, cause.schema_pointer), ([], set()))
            alike.append(cause)
            indexes.add(index)
            if cause.edit and not cause.about_application:
                cause.edit()
        if json.dumps(theirs.document) == before:
            break
        theirs.reindex()
    remaining = {(cause.field, cause.schema_pointer) for _, cause in causes}

    rejections: list[Rejection] = []
    application_rules: list[Rejection] = []
    rejected: set[int] = set()
    for (field, pointer), (alike, indexes) in sorted(found.items()):
        about_adk = [cause for cause in alike if not cause.about_application]
        reason = "; ".join(list(dict.fromkeys(cause.reason for cause in about_adk or alike))[:3])
        rejection = Rejection(field, reason, f"#{pointer}", len(indexes), (field, pointer) not in remaining)
        (rejections if about_adk else application_rules).append(rejection)
        rejected |= indexes if about_adk else set()
    return SchemaReport(casings, nulls, len(events), len(rejected), rejections, application_rules, theirs.finished())
