"""The example for users' CI. No test here starts its container."""

import os
import runpy
import shutil
import subprocess
import sys
from unittest import mock

import pytest

from tests.servers import sql, with_driver
from tests.support import ROOT

EXAMPLE = ROOT / "examples/test_on_postgresql.py"


async def test_it_runs_on_the_url_from_the_environment(postgresql_url, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-k", "first_steps or output_for", EXAMPLE.name],
        cwd=tmp_path,
        env={**os.environ, "TEST_DATABASE_URL": with_driver(postgresql_url), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
    assert await sql(postgresql_url, "SELECT count(*) FROM store_sessions") == [(0,)]


@pytest.mark.filterwarnings("error:testcontainers:DeprecationWarning")
def test_without_a_url_it_calls_testcontainers_as_its_signatures_allow(monkeypatch):
    monkeypatch.delenv("TEST_DATABASE_URL", raising=False)
    monkeypatch.setattr(pytest, "fixture", lambda function=None, **_: function or (lambda function: function))
    with mock.patch("testcontainers.community.postgres.PostgresContainer", autospec=True) as container_class:
        container = container_class.return_value
        container.__enter__.return_value = container
        assert list(runpy.run_path(EXAMPLE)["database_url"]()) == [container.get_connection_url.return_value]
    container.__exit__.assert_called_once()


@pytest.mark.parametrize("name", [EXAMPLE.name, "github_actions.yml"])
def test_the_manual_shows_the_file_as_it_is(name):
    assert (ROOT / "examples" / name).read_text("utf-8") in (ROOT / "docs/testing-kit.md").read_text("utf-8")
