"""What the programs in `programs/` use in place of a shell, and of pytest."""

import contextlib
import json
import os
import shlex
import sqlite3
import types
from pathlib import Path

from tests.released.forking import run_forked

AGENTS = Path(__file__).parent / "programs" / "agents"


def release():
    """The folder with the release's `docs` and `examples`."""
    return Path(os.environ["RELEASE_FOLDER"])


def python(line, status=0, **options):
    """Runs `python LINE`, checks its exit status, and returns what it printed. It takes what `run_forked` takes."""
    ended = run_forked(shlex.split(line), **options)
    assert ended.status == status, f"{line} exited with {ended.status}:\n{ended.stdout}{ended.stderr}"
    return ended.stdout


def command(line, status=0, **options):
    """Runs `session-store LINE`."""
    return python(f"-m session_store {line}", status, **options)


def report(line, status=0, **options):
    """Runs `session-store LINE --json`."""
    return json.loads(command(f"{line} --json", status, **options))


@contextlib.contextmanager
def raises(kind):
    caught = types.SimpleNamespace()
    try:
        yield caught
    except kind as error:
        caught.error = error
    else:
        raise AssertionError(f"No {kind.__name__} was raised.")


def sqlite(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement).fetchall()


def database_of_1x(file):
    """Restores a SQLite file that ADK 1.14 wrote in UTC. Returns its URL, and the sessions that it holds."""
    fixture = Path(__file__).parents[1] / "legacy" / "fixtures" / "1.14.0-sqlite"
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript((fixture / "dump.sql").read_bytes().decode())
    return f"sqlite:///{file}", json.loads((fixture / "expected.json").read_bytes())["sessions"]
