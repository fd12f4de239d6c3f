"""Packages from npm, for the tests of TypeScript and OpenAPI."""

import os
import shutil
import subprocess

import pytest

# Nothing that a test runs reports its use or looks for updates.
QUIET = {"REDOCLY_TELEMETRY": "off", "REDOCLY_SUPPRESS_UPDATE_NOTICE": "true", "NO_UPDATE_NOTIFIER": "1"}


def install(folder, *packages):
    if not (npm := shutil.which("npm")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs npm, which is not on PATH")
    options = ["--no-audit", "--no-fund", "--ignore-scripts", "--prefer-offline", "--silent"]
    subprocess.run([npm, "install", "--prefix", folder, *options, *packages], check=True)
    return folder
