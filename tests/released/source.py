"""The source of our releases, from the repository's history, to run in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

COMMITS = {"0.1.0": "bd45234e86139ae53997cbb9aba1e992defeaa95", "0.2.0": "17f078bcff6ee222baa3f275b9d28476550feb7b"}
LAST_RELEASE = "0.2.0"
WORKING_TREE = "working tree"
ROOT = Path(__file__).parents[2]
# Without -P, the package in the working directory would come before the one on PYTHONPATH.
PYTHON = [sys.executable, "-P"]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


class NoHistory(Exception):
    pass


def extract(folder, release=LAST_RELEASE):
    """Puts a release's package, its manual and the files that it ships with in `folder`, and returns the folder."""
    shipped = ["session_store", "alembic", "alembic.ini", "schemas", "examples", "docs"]
    archive = subprocess.run(["git", "archive", COMMITS[release], *shipped], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise NoHistory(
            f"git cannot read the release {release} ({archive.stderr.decode().strip()}). "
            "Use a full clone, or run `git fetch --unshallow`."
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Path(folder)


def environment(folder):
    """For `PYTHON`: `session_store` comes from `folder`, and `tests` and `benchmarks` from the working tree."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])}


def start(folder, *arguments):
    """Starts Python with these arguments on the source in `folder`, with pipes to its input and output."""
    return subprocess.Popen([*PYTHON, *arguments], env=environment(folder), **PIPES)


def run(folder, *arguments):
    """Runs Python with these arguments on the source in `folder`, and returns what it printed."""
    command = [*PYTHON, *arguments]
    return subprocess.run(command, env=environment(folder), check=True, stdout=subprocess.PIPE, text=True).stdout
