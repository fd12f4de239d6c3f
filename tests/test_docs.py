"""The manual's examples run, and its links and commands exist."""

import re
import shlex
import subprocess
import sys

import click
import pytest

from session_store.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}


def blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{number}")
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
        if page.name != "front-ends.md"  # Its examples are servers, which tests/front_ends starts.
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_example_runs(code, tmp_path):
    is_test = code.startswith("# test_")
    file = tmp_path / (code.split()[1] if is_test else "example.py")
    file.write_text(code, "utf-8")
    # The whole suite runs in tests/kit, so an example of it runs one check of each kind.
    run = ["-m", "pytest", "-k", "output_for or routed_approval or not TestMyService"] if is_test else []
    done = subprocess.run([sys.executable, *run, file.name], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def parse(line):
    _, name, *arguments = shlex.split(re.split(r" [|>#]", line)[0])
    known = {option for parameter in COMMANDS[name].get_params(click.Context(main)) for option in parameter.opts}
    assert {argument.split("=")[0] for argument in arguments if argument.startswith("--")} <= known, line
    return name


def test_every_command_is_documented_with_options_that_exist():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    lines = re.findall(r"(?:^|^[$] |`|bin/)(session-store [a-z][^`\n]*)", text, re.M)
    assert set(map(parse, lines)) == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example(name):
    [example, *_] = re.findall(r"Example:.*?(session-store .*)", COMMANDS[name].help, re.S)
    assert parse(example.splitlines()[0]) == name


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_ci_calls_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert command.endswith("tox")
    assert command in (ROOT / "README.md").read_text("utf-8").splitlines()
