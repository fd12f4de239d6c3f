import json

import pytest

from tests.support import run_command


@pytest.fixture
def run():
    def invoke(*arguments, stdin=None):
        return run_command(*arguments, input=stdin)

    return invoke


@pytest.fixture
def report(run, tmp_path):
    """The JSON report of a command on a file with this content."""

    def on_content(command, content, *options, name="input.json"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        result = run(command, path, "--json", *options)
        parsed = json.loads(result.stdout)
        assert result.exit_code == (0 if parsed["ok"] else 1)
        return parsed

    return on_content
