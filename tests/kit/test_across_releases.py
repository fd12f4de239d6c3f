"""Sessions written under one ADK 2.x release open, and resume, under the others."""

import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.old_releases

HERE = Path(__file__).parent
RELEASES = {"2.0.0": "google-adk==2.0.0", "2.11.0": "google-adk==2.11.0", "newest": "google-adk>2.11.0,<3"}


@pytest.fixture(scope="module")
def python_for(tmp_path_factory):
    @functools.cache
    def build(release):
        venv = tmp_path_factory.mktemp(f"adk-{release}")
        python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        uv = sys.executable, "-m", "uv", "--quiet"
        subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
        packages = RELEASES[release], "--reinstall-package=adk-session-store", f"{HERE.parents[1]}[mysql]"
        subprocess.run([*uv, "pip", "install", "--compile-bytecode", "--python", python, *packages], check=True)
        return python

    return build


@pytest.mark.parametrize(("writer", "reader"), list(itertools.permutations(RELEASES, 2)))
def test_sessions_open_and_resume_under_another_release(python_for, url, tmp_path, writer, reader):
    folder = tmp_path / "across_releases"
    folder.mkdir()

    def under(release, step):
        command = [python_for(release), HERE / "across_releases.py", step, folder]
        done = subprocess.run(command, env={**os.environ, "SESSION_STORE_URL": url}, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    under(writer, "write")
    found = under(reader, "read")
    print(f"{len(found['resumed'])} scenarios resumed")
    assert found["lost"] == []
    assert found["failed"] == {}
    assert {"routed_approval", "dynamic_chain"} <= set(found["resumed"])
    # What the reader did not know is still there for the writer.
    assert under(writer, "read-again") == []
