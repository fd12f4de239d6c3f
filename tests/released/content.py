"""Where the fixtures are, and the form in which their `expected.json` describes a session."""

import base64
import enum
from pathlib import Path

import sqlalchemy as sa
from pydantic import BaseModel

FIXTURES = Path(__file__).parent / "fixtures"
SERVER_NAMES = {"sqlite": "sqlite", "postgresql": "postgresql", "mysql": "mariadb"}
# The keys of the encrypted fixtures, the newer one first.
ENCRYPTION_KEYS = [base64.urlsafe_b64encode(bytes([number]) * 32).decode() for number in (2, 1)]


def fixture(release, name, url):
    """The folder with the dump of that name for the URL's kind of database."""
    kind = sa.make_url(url).get_backend_name().replace("mariadb", "mysql")
    return FIXTURES / release / f"{name}-{SERVER_NAMES[kind]}"


def export_of(release):
    return FIXTURES / release / "plain-sqlite" / "export.jsonl"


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
