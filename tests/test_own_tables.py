"""The worked example for a team's own table."""

import runpy

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from google.adk.events import Event

from session_store import own_tables
from session_store.cli import demo_workflow
from session_store.errors import InvalidInputError
from tests.support import KEY, ROOT, approval_runner, reply_to, run_command, run_turn, said

example = runpy.run_path(ROOT / "examples/own_service.py")


async def approve_across_a_restart(service_class, engine, key, capsys):
    await service_class(engine).create_session(**key)
    question = (await run_turn(approval_runner(service_class(engine)), key, "1200"))[-1]
    await run_turn(approval_runner(service_class(engine)), key, reply_to(question, approved=True))
    return capsys.readouterr().out.split()[1::2]


def migrate(engine, step):
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)):
        example[step]()
    return [column["name"] for column in sa.inspect(engine).get_columns("chat_events")]


async def test_a_1x_service_resumes_a_workflow_only_with_the_new_columns(sqlite_url, capsys):
    engine = sa.create_engine(sqlite_url)
    before, after = example["ChatSessionService"], example["WorkflowSessionService"]
    for table in example["TABLES"]:
        before(engine).run(table)
    assert await approve_across_a_restart(before, engine, KEY, capsys) != demo_workflow.EXPECTED_NODES
    old_events = (await before(engine).get_session(**KEY)).events

    columns = migrate(engine, "upgrade")
    assert (
        await approve_across_a_restart(after, engine, KEY | {"session_id": "s2"}, capsys)
        == demo_workflow.EXPECTED_NODES
    )
    reread = (await after(engine).get_session(**KEY)).events
    assert [(e.id, e.content, e.actions) for e in reread] == [(e.id, e.content, e.actions) for e in old_events]
    assert migrate(engine, "downgrade") == columns[: -len(own_tables.COLUMNS)]
    engine.dispose()


def open_example(url):
    return example["WorkflowSessionService"](sa.create_engine(url, poolclass=sa.NullPool))


def test_the_example_passes_the_checks_that_the_manual_names(sqlite_url):
    service = open_example(sqlite_url)
    for table in example["TABLES"]:
        service.run(table)
    migrate(service.engine, "upgrade")
    done = run_command("check", f"{__name__}:open_example", sqlite_url, "--only=resume", "--only=fields")
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize("stored", [(), ("content", "author"), ("actions", "id", "timestamp")])
def test_the_columns_and_the_stored_fields_give_the_event_back(stored):
    event = said("hi", output=False, route=[1], node_path="w@1", isolation_scope="a\0", state={"k": None}, branch="b")
    columns = own_tables.to_columns(event, stored=stored)
    assert (columns["output"], columns["route"]) == ("false", "[1]")
    assert own_tables.from_columns(columns, **{name: getattr(event, name) for name in stored}) == event


def test_a_mistyped_field_is_refused():
    with pytest.raises(InvalidInputError, match="contnet"):
        own_tables.to_columns(Event(), stored={"contnet"})


def test_a_revision_with_our_operations_adds_the_same_columns(sqlite_url):
    engine = sa.create_engine(sqlite_url, poolclass=sa.NullPool)
    example["ChatSessionService"](engine).run(example["TABLES"][1])
    with engine.begin() as connection, Operations.context(MigrationContext.configure(connection)) as operations:
        operations.add_workflow_columns("chat_events")
    assert migrate(engine, "downgrade")[-1] == "state_delta"


@pytest.mark.parametrize("command", [["export", "-"], ["pending"], ["replay", "--app", "shop"]])
def test_a_command_on_a_teams_own_tables_names_the_way_on(sqlite_url, command):
    service = open_example(sqlite_url)
    for table in example["TABLES"]:
        service.run(table)
    agent = [str(ROOT / "examples/purchase_approval")] if command[0] == "replay" else []
    done = run_command(command[0], *agent, sqlite_url, *command[1:])
    assert (done.exit_code, "chat_events, chats" in done.output, "export --service" in done.output) == (1, True, True)
    assert "upgrade" not in done.output
