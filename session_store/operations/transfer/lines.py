"""Writes the lines of an export. docs/operations.md describes the format."""

from typing import IO, Any

from session_store.events.jsontext import dumps
from session_store.events.state import Scope
from session_store.operations.transfer.session_files import FORMAT, RECORD
from session_store.storage.owners import Owner, SessionKey
from session_store.storage.sessions.state import STATE_TABLES


def state_fields(state: dict[str, Any], key_times: list[float]) -> dict[str, Any]:
    # The empty `events` makes `session-store validate` read the line as a session.
    return {"state": state, "key_times": key_times, "events": []}


def owner_fields(scope: Scope, owner: Owner) -> dict[str, Any]:
    return {RECORD: f"{scope}_state", **dict(zip(STATE_TABLES[scope].owner_names, owner, strict=True))}


def session_fields(key: SessionKey, created: float, updated: float, events: int) -> dict[str, Any]:
    record = {RECORD: "session", "app_name": key.app_name, "user_id": key.user_id, "id": key.session_id}
    return {**record, "create_time": created, "last_update_time": updated, "event_lines": events}


def write(output: IO[bytes], record: dict[str, Any]) -> None:
    output.write(dumps(record).encode() + b"\n")


def write_end(output: IO[bytes], counts: dict[str, int]) -> None:
    write(output, {RECORD: "end", "format": FORMAT, "state": {}, "events": [], "counts": counts})
