"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UV = [sys.executable, "-m", "uv"]


def built_wheel(folder):
    subprocess.run([*UV, "build", "--quiet", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the files as they are now, committed or not."""
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        subprocess.run(["git", *step], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_demo_and_the_schema_work_from_an_installation(source, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([*UV, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    install = ["pip", "install", "--quiet", "--compile-bytecode", "--python", environment]
    subprocess.run([*UV, *install, source(tmp_path / "source")], check=True)
    command = environment / ("Scripts" if os.name == "nt" else "bin") / "session-store"
    assert "every node ran once" in subprocess.check_output([command, "demo"], cwd=tmp_path, text=True)
    assert "nodeInfo" in subprocess.check_output([command, "schema"], cwd=tmp_path, text=True)
