"""The source of our last release, from the repository's history, to run in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

COMMIT = "bd45234e86139ae53997cbb9aba1e992defeaa95"
ROOT = Path(__file__).parents[2]
# Without -P, the package in the working directory would come before the one on PYTHONPATH.
PYTHON = [sys.executable, "-P"]


class NoHistory(Exception):
    pass


def extract(folder):
    """Puts the release's package and the files that it ships with in `folder`, and returns the folder."""
    shipped = ["session_store", "alembic", "alembic.ini", "schemas", "examples"]
    archive = subprocess.run(["git", "archive", COMMIT, *shipped], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise NoHistory(
            f"git cannot read the release {COMMIT[:7]} ({archive.stderr.decode().strip()}). "
            "Use a full clone, or run `git fetch --unshallow`."
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)


def environment(folder):
    """For `PYTHON`: `session_store` comes from `folder`, and `tests` and `benchmarks` from the working tree."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def run(folder, *arguments):
    """Runs Python with these arguments on the source in `folder`, and returns what it printed."""
    command = [*PYTHON, *arguments]
    return subprocess.run(command, env=environment(folder), check=True, stdout=subprocess.PIPE, text=True).stdout
