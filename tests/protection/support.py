"""Keyring, files, and a search of everything that a database holds."""

import base64
import random
import subprocess
from pathlib import Path

import sqlalchemy as sa
from google.adk.events import Event
from google.genai import types

from session_store import ColumnSessionService
from session_store.events.encryption import Keyring
from tests.servers import find_binary

OLD, NEW, OTHER = (base64.urlsafe_b64encode(bytes([number]) * 32).decode() for number in (1, 2, 3))
SECRET = "4111-1111-secret"


def id_of(key):
    return Keyring.parse([key]).first.id


def with_keys(url, *keys, **options):
    return ColumnSessionService(url, encryption_keys=list(keys), **options)


def in_env(*keys):
    return {"env": {"SESSION_STORE_KEYS": ",".join(keys)}}


def a_file(size, seed=0):
    return random.Random(seed).randbytes(size)


def sends(*files, **fields):
    parts = [types.Part.from_bytes(data=data, mime_type="application/pdf") for data in files]
    return Event(author="user", content=types.Content(role="user", parts=parts), **fields)


def files_in(session):
    return [part.inline_data.data for e in session.events for part in e.content.parts if part.inline_data]


def dump(url):
    """What the database's own tool writes. For SQLite, its files."""
    url = sa.make_url(url)
    if url.get_backend_name() == "sqlite":
        return b"".join(path.read_bytes() for path in Path(url.database).parent.glob(f"{Path(url.database).name}*"))
    if url.get_backend_name() == "postgresql":
        command = [find_binary("pg_dump"), url.render_as_string(hide_password=False)]
    else:
        login = [f"--host={url.host}", f"--port={url.port}", f"--user={url.username}"]
        command = [find_binary("mysqldump"), *login, *[f"--password={url.password}"] * bool(url.password), url.database]
    return subprocess.run(command, check=True, capture_output=True).stdout


def shows(data, text):
    """Whether the text is in the data: plain, in hexadecimal, or in base64 at any offset."""
    raw = text.encode() if isinstance(text, str) else text
    encoders = (base64.b64encode, base64.urlsafe_b64encode)
    in_base64 = [encode(bytes(shift) + raw)[4:-4] for shift in range(3) for encode in encoders]
    return any(form in data for form in [raw, raw.hex().encode(), *in_base64])
