"""Programs that follow the last release's manual pass on that release, and on the working tree.

Each runs in an empty folder, with the URL of an empty database as its argument. Change one only for a break that
CHANGELOG.md announces, and then run `pytest -m slow` on this file, which tries them on the release.
"""

from pathlib import Path

import pytest

from tests.conftest import DATABASES
from tests.released import source

PROGRAMS = Path(__file__).with_name("programs")
NOT_ONLY_ON_SQLITE = {
    "on_postgresql": ["postgresql"],
    "on_mysql": ["mysql"],
    "sql_reports": ["sqlite", "postgresql", "mysql"],
}
CASES = [
    (program.stem, database)
    for program in sorted(PROGRAMS.glob("*.py"))
    for database in NOT_ONLY_ON_SQLITE.get(program.stem, ["sqlite"])
    if database in DATABASES
]


@pytest.mark.parametrize(("program", "database"), CASES)
@pytest.mark.parametrize("code", [source.WORKING_TREE, pytest.param(source.LAST_RELEASE, marks=pytest.mark.slow)])
def test_a_program_passes(code, program, database, python_on, released_source, tmp_path, request):
    url = request.getfixturevalue(f"{database}_url")
    variables = {"RELEASE_FOLDER": str(released_source)}
    python_on(code).run(PROGRAMS / f"{program}.py", url, folder=tmp_path, variables=variables)
