"""docs/moving-in.md and docs/own-tables.md, followed by a team whose application runs on a real ADK 1.x."""

import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from session_store import ColumnSessionService
from tests import releases
from tests.support import KEY, ROOT, texts

pytestmark = pytest.mark.old_releases
MODELS = """
import sqlalchemy as sa

metadata = sa.MetaData()
users = sa.Table("users", metadata, sa.Column("id", sa.Text, primary_key=True), sa.Column("state", sa.JSON))
chats = sa.Table(
    "chats", metadata, sa.Column("id", sa.Text, primary_key=True), sa.Column("tenant", sa.Text, nullable=False),
    sa.Column("app_name", sa.Text), sa.Column("user_id", sa.ForeignKey("users.id")), sa.Column("state", sa.JSON),
)
chat_events = sa.Table(
    "chat_events", metadata, sa.Column("place", sa.Integer, primary_key=True), sa.Column("content", sa.JSON),
    sa.Column("chat_id", sa.ForeignKey("chats.id", ondelete="CASCADE")),
    *(sa.Column(name, sa.Text) for name in ("id", "invocation_id", "author")),
)
"""
FIRST = """
from alembic import op
from models import metadata

revision, down_revision = "first", None

def upgrade():
    metadata.create_all(op.get_bind())
"""
ENV = """
import os
import sqlalchemy as sa
from alembic import context
from models import metadata

with sa.create_engine(os.environ["OLD"]).begin() as connection:
    context.configure(connection=connection, target_metadata=metadata)
    context.run_migrations()
"""


def blocks(page, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)
    return list(map(textwrap.dedent, found))


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    return releases.install("1.16.0", Path(os.environ.get("TEST_RELEASES_FOLDER") or tmp_path_factory.mktemp("adk")))


class Team:
    def __init__(self, folder, old_python, url):
        self.folder, self.old_python, self.url = folder, old_python, url
        (folder / "migrations/versions").mkdir(parents=True)
        (folder / "migrations/env.py").write_text(ENV)
        (folder / "alembic.ini").write_text("[alembic]\nscript_location = migrations\nprepend_sys_path = .\n")
        (folder / "models.py").write_text(MODELS)
        shutil.copy(Path(__file__).with_name("team_service.py"), folder / "my_store.py")
        (folder / "migrations/versions/first.py").write_text(FIRST)
        self.on_1x("-m alembic upgrade head")

    def _run(self, line, status=0, **environment):
        environment = os.environ | {"NEW": self.url} | environment
        done = subprocess.run(["sh", "-ec", line], cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def on_1x(self, arguments):
        """This package is not installed there."""
        return self._run(f"{self.old_python} {arguments}", PYTHONPATH="", OLD=self.url.replace(":", "+psycopg2:", 1))

    def turn(self, user, session, text):
        return json.loads(self.on_1x(f'my_store.py "$OLD" {user} {session} {text}'))

    def on_2x(self, lines, status=0):
        lines = lines.replace("session-store ", f"{sys.executable} -m session_store ")
        return self._run(lines, status, PYTHONPATH=str(ROOT), OLD=self.url.replace(":", "+psycopg:", 1))


@pytest.fixture
def team(tmp_path, old_python, postgresql_url):
    return Team(tmp_path, old_python, postgresql_url)


async def test_the_move(team):
    copy, rest, compare = (
        lines.replace("--app shop", "--app shop --user alice --user bob") for lines in blocks("moving-in.md", "sh")
    )
    team.turn("alice", "s1", "one")
    team.turn("bob", "s2", "gone")
    team.on_2x(copy)
    last_seen = team.turn("alice", "s1", "two")
    team.on_1x(
        """-c 'import os, my_store as m; m.ChatService(os.environ["OLD"]).run(m.chats.delete().filter_by(id="s2"))'"""
    )
    team.on_2x(rest)
    assert "only in the store: session 's2', user 'bob'" in team.on_2x(compare, status=1)
    team.on_2x('session-store erase-user "$NEW" --user bob --app shop --keep-files --yes')
    team.on_2x(rest.splitlines()[-1])
    assert team.on_2x(compare) == "1 sessions are the same. Differences: 0.\n"
    async with ColumnSessionService(team.url) as service:
        session = await service.get_session(**KEY)
    assert (
        [texts(session), session.state]
        == last_seen
        == [["one", "ONE", "two", "TWO"], {"last": "two", "user:last": "two"}]
    )


def test_keeping_the_tables(team):
    revision, model = blocks("own-tables.md", "py")
    team.turn("alice", "s1", "one")
    (team.folder / "migrations/versions/second.py").write_text(
        f"{revision}\nrevision, down_revision = 'second', 'first'"
    )
    (team.folder / "models.py").write_text(MODELS + model)
    team.on_1x("-m alembic upgrade head")
    assert "No new upgrade operations" in team.on_1x("-m alembic check")
    assert team.turn("alice", "s1", "two")[0] == ["one", "ONE", "two", "TWO"]

    [check] = blocks("own-tables.md", "sh")
    check = check.strip().replace("sqlite:///scratch.db", '"$OLD"') + " --only restart.routed_approval"
    assert "--create-user" in team.on_2x(check, status=1)
    check += " --create-user my_store:create_user"
    assert "FAIL  restart.routed_approval" in team.on_2x(check, status=1)
    team.on_2x(check.replace("open_service", "WorkflowService"))
    team.on_1x("-m alembic downgrade first")
