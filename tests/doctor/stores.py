"""Seeded stores with all kinds of rows, and the ways in which SQL can damage one."""

import asyncio
import io
import random

from google.adk.events import Event, EventActions

from session_store import operations
from tests.protection.support import a_file, sends
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, asks, reply_to, said

OPTIONS = {"min_attachment_bytes": 100}
VALUES = [None, True, 1, -0.0, 1e300, float("inf"), float("nan"), "é\0\ud83d", {"b": [1], "a": {}}]


async def converse(service, chance, user, name):
    """Each session has an open and an answered question, an attachment, a route, and state of each scope."""
    key = {"app_name": "shop", "user_id": user, "session_id": name}
    session = await service.create_session(**key, state={"first": 1, "user:first": 2, "app:first": 3})
    question = asks("answered", invocation_id="asking")
    turns = [
        [question, Event(author="user", invocation_id="asking", content=reply_to(question, result=1))],
        [asks("open")],
        [sends(a_file(300, chance.random()))],
        [Event(author="w", node_path="w@1/a@1", output=chance.choice(VALUES), route="left")],
        [asks("undone", invocation_id="i0"), Event(actions=EventActions(rewind_before_invocation_id="i0"))],
        *([said("hello", state={chance.choice("abc"): chance.choice(VALUES)})] for _ in range(chance.randint(1, 4))),
    ]
    for turn in chance.sample(turns, len(turns)):
        await service.append_events(session, turn)
    return key


async def recover_a_payment(url, service, crashes=2):
    await service.create_session(**KEY)
    gate = Gate()
    runner = durable(service, payment(gate), max_attempts=9)
    turn = await held_at(gate, runner, (await asked(runner)).reply(True), request_id="click")
    await crash(url, runner, turn, gate)
    for _ in range(crashes - 1):
        runner = durable(service, payment(gate), max_attempts=9)
        await crash(url, runner, await held_at_recovery(gate, runner), gate)
    async with durable(service, payment(gate), max_attempts=9) as runner:
        assert [run.status for run in await runner.recover()] == ["finished"]


async def held_at_recovery(gate, runner):
    gate.shut()
    recovery = asyncio.ensure_future(runner.recover())
    await gate.reached.wait()
    return recovery


async def import_again(service, key):
    exported = io.BytesIO()
    await operations.export_sessions(service, exported, app_name=key["app_name"], user_id=key["user_id"])
    await service.delete_session(**key)
    await operations.import_sessions(service, io.BytesIO(exported.getvalue()))


ITS = "user_id = :user_id AND session_id = :session_id AND app_name = :app_name"
ITSELF = ITS.replace("session_id =", "id =")
AN_EVENT = f"{ITS} AND seq = :seq"
# The code that must be found, and the statement. `seq` is any event's number.
DAMAGES = [
    ("missing-events", f"DELETE FROM store_events WHERE {AN_EVENT}"),
    ("missing-events", f"DELETE FROM store_events WHERE {ITS} AND seq >= :seq"),
    ("missing-events", f"UPDATE store_sessions SET seq = seq + 1000000000000 WHERE {ITSELF}"),
    ("surplus-events", f"UPDATE store_sessions SET seq = :seq - 1 WHERE {ITSELF}"),
    ("surplus-events", f"UPDATE store_events SET seq = -seq WHERE {AN_EVENT}"),
    ("edited-events", f"UPDATE store_events SET author = 'somebody else' WHERE {AN_EVENT}"),
    ("edited-events", f"UPDATE store_events SET timestamp = timestamp + 0.001 WHERE {AN_EVENT}"),
    ("edited-events", f"UPDATE store_events SET route = '\"right\"' WHERE {ITS} AND route IS NOT NULL"),
    ("edited-events", f"UPDATE store_events SET node_path = 'w@1/b@1' WHERE {AN_EVENT}"),
    ("edited-events unreadable-events", f"UPDATE store_events SET id = 'another' WHERE {AN_EVENT}"),
    ("edited-events unreadable-events", f"UPDATE store_events SET output = '9000' WHERE {AN_EVENT}"),
    ("edited-events unreadable-events", f"UPDATE store_events SET content = '{{}}' WHERE {AN_EVENT}"),
    ("unreadable-events", f"UPDATE store_events SET content = '[1]' WHERE {AN_EVENT}"),
    ("unreadable-events", f"UPDATE store_events SET actions = '7' WHERE {AN_EVENT}"),
    ("orphaned-rows", f"DELETE FROM store_sessions WHERE {ITSELF}"),
    ("orphaned-rows", "INSERT INTO store_journal VALUES (:app_name, :user_id, :session_id, 's', :seq, 0, '', NULL)"),
    ("orphaned-rows", "INSERT INTO store_attachments VALUES (:app_name, :user_id, :session_id, 'n', 0, 'clear', 'x')"),
    ("wrong-index", f"DELETE FROM store_interrupts WHERE {ITS} AND id = 'open'"),
    ("wrong-index", f"UPDATE store_interrupts SET answered_seq = 0 WHERE {ITS}"),
    ("wrong-index", f"UPDATE store_interrupts SET asked_seq = asked_seq + :seq WHERE {ITS}"),
    ("wrong-index", f"DELETE FROM store_decisions WHERE {ITS}"),
    ("wrong-index", f"UPDATE store_decisions SET approver = 'mallory' WHERE {ITS}"),
    ("missing-attachments", f"DELETE FROM store_attachments WHERE {ITS}"),
    ("missing-attachments", f"UPDATE store_attachments SET data = '{'x' * 300}' WHERE {ITS}"),
    ("wrong-state", f"DELETE FROM store_session_states WHERE {ITS} AND name <> 'first'"),
    ("wrong-state unreadable-state", f"UPDATE store_session_states SET value = '77' WHERE {ITS} AND name <> 'first'"),
    ("unreadable-state", f"UPDATE store_session_states SET name = 'other' WHERE {ITS} AND name = 'first'"),
    ("unreadable-state", "UPDATE store_user_states SET name = 'other' WHERE user_id = :user_id"),
]


async def damaged_at_random(url, service, seed):
    """Returns the codes of which one must be found, by user. One user in three is left alone."""
    chance, expected = random.Random(seed), {}
    for number, (codes, statement) in enumerate(chance.sample(DAMAGES, len(DAMAGES))):
        if number % 2:
            await converse(service, chance, f"healthy{number}", "s")
        key = await converse(service, chance, f"user{number}", "s")
        length = len((await service.get_session(**key)).events)
        await sql(url, statement, **key, seq=chance.randint(1, length))
        expected[key["user_id"]] = codes.split(), statement
    return expected
