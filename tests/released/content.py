"""Where the fixtures are, and the form in which their `expected.json` describes a session."""

import enum
from pathlib import Path

from pydantic import BaseModel

FIXTURES = Path(__file__).parent / "fixtures"
EXPORT = FIXTURES / "plain-sqlite" / "export.jsonl"
SERVER_NAMES = {"sqlite": "sqlite", "postgresql": "postgresql", "mysql": "mariadb"}


def key(session_id, user_id="alice", app_name="shop"):
    return {"app_name": app_name, "user_id": user_id, "session_id": session_id}


def plain(value):
    """As JSON data. A model's empty fields are left out, so that a field that ADK adds changes nothing."""
    if isinstance(value, BaseModel):
        fields = {name: plain(field) for name, field in sorted(value)}
        return {name: field for name, field in fields.items() if field not in (None, "", [], {})}
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    return value.value if isinstance(value, enum.Enum) else value


def described(key, state, events):
    return {"key": key, "state": plain(dict(sorted(state.items()))), "events": plain(events)}
