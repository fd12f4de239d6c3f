"""Who answered what, when, and what came of it."""

import asyncio
import csv
import datetime
import io

import pytest
from google.adk import Event
from google.adk.agents.run_config import RunConfig
from google.adk.events import EventActions
from hypothesis import given, settings
from hypothesis import strategies as st

from session_store import ColumnSessionService, adk
from session_store.errors import InvalidInputError
from session_store.events.encryption import new_key
from session_store.events.ids import hash_of
from session_store.operations import (
    count_interrupts,
    dismiss_interrupt,
    export_sessions,
    import_sessions,
    list_interrupts,
    prune,
    rekey,
)
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from tests.approvals.support import invoices, record, waiting
from tests.runs.support import WHERE, Gate, asked, crash, durable, held_at, payment, until_statuses
from tests.servers import sql
from tests.support import KEY, asks, cli, cli_json, reply_to, run_turn


def at(epoch):
    return datetime.datetime.fromtimestamp(epoch, datetime.UTC)


async def two_rounds(service):
    runner = durable(service, invoices([]))
    await run_turn(runner, KEY, (await asked(runner)).reply(True), answered_by="kim")
    await run_turn(runner, KEY, (await waiting(service))[0].reply(False), answered_by="lee")
    return runner


async def test_every_round_of_a_loop_is_listed_and_stays_after_a_rewind(url, service, session):
    runner = await two_rounds(service)
    assert await record(service, "message", "payload", "answer", "answered_by", "outcome", "run") == [
        ("Pay 20?", 20, {"result": True}, "kim", "finished", 2),
        ("Pay 9000?", 9000, {"result": False}, "lee", "finished", 3),
    ]
    first, second = await record(service)
    between = at((first.answer_time + second.answer_time) / 2)
    for filters, expected in [
        ({"since": between}, [second]),
        ({"until": between, "app_name": "shop"}, [first]),
        ({"answered_by": "kim", "node": "ask"}, [first]),
        ({"answered_by": "Kim"}, []),
        ({"answered_by": "lee", **KEY}, [second]),
        ({"node": "pay"}, []),
        ({"app_name": "other"}, []),
    ]:
        assert await record(service, **filters) == expected
        assert await count_interrupts(service, answered=True, **filters) == len(expected)
    page = await list_interrupts(service, answered=True, limit=1)
    assert page.items + await record(service, cursor=page.next_cursor) == [first, second]
    shown = await cli_json("decisions", url, "--by", "lee", "--since", between.isoformat())
    assert [each["message"] for each in shown["interrupts"]] == ["Pay 9000?"]

    await runner.rewind_async(**WHERE, rewind_before_invocation_id=first.invocation_id)
    assert await record(service, "answered_by", "outcome") == [("kim", "rewound"), ("lee", "rewound")]
    assert (await prune(service, older_than=datetime.timedelta(), dry_run=True))["decisions"] == 2
    assert "2 decisions" in (await cli("prune", url, "--older-than", "0s")).stdout
    assert await sql(url, "SELECT 1 FROM store_decisions") == []


@pytest.mark.parametrize("then", ["retry", "resume after another turn", "correct"])
async def test_an_approval_whose_run_failed_is_listed_until_it_is_carried_out(url, service, session, then):
    if then.startswith("resume") and adk.RELEASE < (2, 2):
        pytest.skip("ADK starts a workflow over when it is resumed by its id")
    runner = durable(service, invoices(paid := [], [20, 30], [RuntimeError("The bank is down.")]))
    question = await asked(runner)
    with pytest.raises(RuntimeError):
        await run_turn(runner, KEY, question.reply(True), answered_by="kim")
    assert await record(service, "answered_by", "outcome", "run", failed=True) == [("kim", "failed", 2)]
    if then == "retry":
        await runner.retry(**WHERE, run=2)
        await until_statuses(url, "finished", "finished")
    elif then == "correct":
        await run_turn(runner, KEY, question.reply(False), answered_by="lee")
    else:
        await run_turn(durable(service, payment(Gate())), KEY, "something else")
        await run_turn(runner, KEY, None, invocation_id=question.invocation_id)
    expected = [("kim", "failed"), ("lee", "finished")] if then == "correct" else [("kim", "finished")]
    assert (await record(service, "answered_by", "outcome"), paid) == (expected, [20] * (then != "correct"))
    assert len(await record(service, failed=True)) == (then == "correct")


async def test_the_approver_survives_a_crash_before_the_reply_is_stored(url, service, session):
    gate = Gate()
    runner = durable(service, payment(gate))
    first, second = await asked(runner), await asked(runner)
    turn = await held_at(gate, runner, first.reply(True), answered_by="kim")
    await runner.start(**WHERE, new_message=second.reply(False), answered_by="lee")
    await crash(url, runner, turn, gate)
    await durable(service, payment(gate)).recover()
    assert await record(service, "answered_by", "outcome") == [("kim", "finished"), ("lee", "finished")]


@pytest.mark.parametrize("login", [None, "kim"])
async def test_a_client_cannot_name_the_approver_in_its_metadata(service, session, login):
    runner, forged = durable(service, invoices([])), {"session_store_sender": {"name": "director"}}
    message = (await asked(runner)).reply(True)
    await run_turn(runner, KEY, message, answered_by=login, run_config=RunConfig(custom_metadata=forged))
    assert (await record(service, "answered_by"), await record(service, answered_by="director")) == ([(login,)], [])


async def test_a_dismissal_has_its_actor_and_its_reason(url, service, session):
    await asked(durable(service, invoices([])))
    ids = "--app", "shop", "--user", "alice", "--session", "s1", "--interrupt", "approve"
    await cli("dismiss", url, *ids, "--by", "ops", "--reason", "Ordered twice.")
    shown = await record(service, "status", "answered_by", "reason", "outcome", answered_by="ops")
    assert shown == [("dismissed", "ops", "Ordered twice.", None)]


async def test_bad_names_and_filters_are_refused(service, session):
    runner = durable(service, invoices([]))
    question = await asked(runner)
    for name in ("", "deadline", 7, "a\0b", "x" * 513):
        with pytest.raises(InvalidInputError, match="answered_by"):
            await run_turn(runner, KEY, question.reply(True), answered_by=name)
        with pytest.raises(InvalidInputError, match="answered_by"):
            await dismiss_interrupt(service, **KEY, interrupt_id="approve", answered_by=name)
    with pytest.raises(InvalidInputError, match="time zone"):
        await record(service, since=datetime.datetime(2026, 1, 1))
    with pytest.raises(InvalidInputError, match="answered=True"):
        await waiting(service, answered_by="kim")
    assert await waiting(service) == [question]


async def test_the_record_is_encrypted_rekeyed_exported_and_imported(url, service, session, tmp_path):
    await two_rounds(service)
    expected, keys = await record(service), []
    for _ in range(2):
        keys.insert(0, new_key())
        async with ColumnSessionService(url, encryption_keys=keys) as rotating:
            assert await record(rotating, answered_by="kim") == expected[:1]
            await rekey(rotating)
    stored = str([await sql(url, f"SELECT * FROM store_{table}") for table in ("decisions", "events", "journal")])
    assert ('"kim"' in stored, hash_of("kim") in stored) == (False, False)
    async with ColumnSessionService(url, encryption_keys=keys[:1]) as rekeyed:
        assert await record(rekeyed, answered_by="kim") == expected[:1]
        await export_sessions(rekeyed, tmp_path / "export.jsonl")
    async with ColumnSessionService("sqlite://", encryption_keys=[new_key()]) as other:
        await import_sessions(other, tmp_path / "export.jsonl")
        assert (await record(other), await record(other, answered_by="lee")) == (expected, expected[1:])


async def test_the_csv_has_every_decision_and_users_text_stays_text(sqlite_url):
    texts = ["=1+1", "+SUM(A1)", "-2", "@cmd", " =x", "007", "1e5", "3/4", "true", "'quoted"]
    plain = ['Zoë, "the boss"', "two\nlines"]
    async with ColumnSessionService(sqlite_url) as service:
        session = await service.create_session(**KEY)
        for n, text in enumerate([*texts, *plain, "\x1b[2J", *["more"] * 100]):
            await service.append_event(session, question := asks(f"q{n}"))
            await dismiss_interrupt(service, **KEY, interrupt_id=f"q{n}", answered_by=text, reason=text)
            session = await service.get_session(**KEY)
    printed = (await cli("decisions", sqlite_url, "--csv")).stdout_bytes
    assert printed.startswith(b"\xef\xbb\xbfanswered_utc,")
    rows = list(csv.DictReader(io.StringIO(printed.decode("utf-8-sig"), newline="")))
    for column in ("answered_by", "reason"):
        assert [row[column] for row in rows] == [*(f"'{text}" for text in texts), *plain, "\\x1b[2J", *["more"] * 100]
    assert rows[-1]["asked_utc"] == f"{at(question.timestamp):%Y-%m-%d %H:%M:%S}"
    assert (await cli("decisions", sqlite_url, "--csv", "--limit", 5)).exit_code == 2


STEP = st.tuples(st.sampled_from(["ask", "answer", "answer", "rewind"]), st.sampled_from("ab"), st.integers(0, 30))


def decisions_among(events):
    """The oracle: for each answer, what ADK shows of the events before it decides whether it is one."""

    def shown(events):
        if not events:
            return []
        if not (target := events[-1].actions.rewind_before_invocation_id):
            return [*shown(events[:-1]), events[-1]]
        return shown(events[: [event.invocation_id for event in events].index(target)])

    found = []
    for place, event in enumerate(events):
        for reply in event.get_function_responses():
            own = [
                e
                for e in shown(events[:place])
                for c in e.get_function_calls() + e.get_function_responses()
                if c.id == reply.id
            ]
            questions = [e for e in own if e.get_function_calls()]
            if questions and [r.response for r in own[-1].get_function_responses()] != [reply.response]:
                found.append((questions[-1].id, reply.response, None if event in shown(events) else "rewound"))
    return found


@settings(max_examples=40)
@given(st.lists(STEP, min_size=4, max_size=16), st.integers(1, 6))
def test_the_record_agrees_with_the_events_however_they_are_stored(steps, batch):
    events = []
    for n, (what, id, number) in enumerate(steps):
        fields = {"invocation_id": f"i{n}", "timestamp": 1.0 + n}
        if what == "rewind" and events:
            events.append(
                Event(author="user", actions=EventActions(rewind_before_invocation_id=f"i{number % n}"), **fields)
            )
        elif what == "answer":
            events.append(Event(author="user", content=reply_to(asks(id), result=number % 2), **fields))
        else:
            events.append(asks(id, **fields))

    async def check():
        async with (
            ColumnSessionService("sqlite://", guard_replies=False) as service,
            ColumnSessionService("sqlite://") as copy,
        ):
            session, file = await service.create_session(**KEY), io.BytesIO()
            for first in range(0, len(events), batch):
                await service.append_events(session, events[first : first + batch])
            await export_sessions(service, file)
            await import_sessions(copy, io.BytesIO(file.getvalue()))
            for each in (service, copy):
                assert await record(each, "event_id", "answer", "outcome") == decisions_among(events)
            store = service._store
            assert not await store.write(lambda tx: index.rebuild(tx, store.codec, SessionKey(**KEY), len(events)))

    asyncio.run(check())
