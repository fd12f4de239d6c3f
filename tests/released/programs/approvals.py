"""docs/approvals.md, and the inbox of docs/operations.md."""

import asyncio
import datetime
import sys

from google.adk.events import Event
from google.adk.runners import Runner

from session_store import ColumnSessionService, DurableRunner, errors
from session_store.operations import Interrupt, count_interrupts, dismiss_interrupt, get_interrupt, list_interrupts
from tests.released.programs.agents.shop.agent import help_desk, root_agent, send
from tests.released.shell import command, raises, report

URL = sys.argv[1]
ALICE = {"app_name": "shop", "user_id": "alice"}
HOUR = datetime.timedelta(hours=1)


async def listing(service):
    filters = ALICE | {"session_id": "1", "node": "ask", "kind": "input", "answered": False}
    [waiting] = (await list_interrupts(service, **filters)).items
    assert isinstance(waiting, Interrupt)
    assert (waiting.app_name, waiting.user_id, waiting.session_id, waiting.id) == ("shop", "alice", "1", "ask-1")
    assert (waiting.kind, waiting.name, waiting.node_path) == ("input", "adk_request_input", "refunds@1/ask@1")
    assert (waiting.message, waiting.payload, waiting.response_schema["required"]) == ("Refund 500?", 500, ["ok"])
    assert (waiting.status, waiting.answer, waiting.answer_time) == ("open", None, None)
    question = (await service.get_session(**ALICE, session_id="1")).events[-1]
    assert (waiting.invocation_id, waiting.timestamp) == (question.invocation_id, question.timestamp)

    assert [await count_interrupts(service, **each) for each in (filters, {}, {"older_than": HOUR})] == [1, 4, 0]
    assert (await list_interrupts(service, older_than=HOUR)).items == []
    first = await list_interrupts(service, limit=3)
    assert [each.session_id for each in (await list_interrupts(service, cursor=first.next_cursor)).items] == ["4"]

    pending = f"pending --app shop --user alice --node ask --kind input {URL}"
    first = report(f"{pending} --limit 3")
    assert [each["session_id"] for each in report(f"{pending} --cursor {first['next_cursor']}")["interrupts"]] == ["4"]
    assert "Refund 500?" in command(f"{pending} --show-credentials")
    assert (command(f"{pending} --count").strip(), report(f"{pending} --older-than 2h")["interrupts"]) == ("4", [])


async def guards(service, runner):
    [waiting] = (await list_interrupts(service, session_id="1")).items
    with raises(errors.InvalidReplyError) as invalid:
        await send(runner, "1", waiting.reply({"ok": "perhaps"}))
    assert "ok" in invalid.error.fault
    assert (await send(runner, "1", waiting.reply(response={"ok": True})))[-1].output == "refunded 500"
    with raises(errors.AlreadyAnsweredError) as repeated:
        await send(runner, "1", waiting.reply({"ok": True}))
    assert repeated.error.retry_after is None
    for error in (invalid.error, repeated.error):
        assert isinstance(error, errors.ReplyRefusedError) and isinstance(error, ValueError)
        assert error.interrupt_id == "ask-1"

    answered = await get_interrupt(service, **ALICE, session_id="1", interrupt_id="ask-1")
    assert (answered.status, answered.answer) == ("answered", {"ok": True})
    assert answered.answer_time >= answered.timestamp
    async with ColumnSessionService(URL, guard_replies=False) as unguarded:
        session = await unguarded.get_session(**ALICE, session_id="1")
        await unguarded.append_event(session, Event(author="user", content=waiting.reply({"ok": False})))


async def dismissing(service, runner):
    [waiting] = (await list_interrupts(service, session_id="2")).items
    dismissed = await dismiss_interrupt(service, **ALICE, session_id="2", interrupt_id="ask-1", reason="Too late.")
    assert (dismissed.status, dismissed.answer) == ("dismissed", {"error": "Too late."})
    with raises(errors.DismissedError) as refused:
        await send(runner, "2", waiting.reply({"ok": True}))
    assert isinstance(refused.error, errors.AlreadyAnsweredError)

    dismiss = f"dismiss --app shop --user alice --session 3 --interrupt ask-1 --reason Expired {URL}"
    assert report(f"{dismiss} --show-credentials")["answer"] == {"error": "Expired"}
    # From 0.3.0 on, the unguarded second answer in session 1 is listed too.
    listed = report(f"pending --app shop --answered {URL}")["interrupts"]
    assert {each["session_id"]: each["status"] for each in listed} == {
        "1": "answered",
        "2": "dismissed",
        "3": "dismissed",
    }


async def a_confirmation_under_a_plain_runner():
    async with ColumnSessionService(URL, reply_quiet_period=600) as service:
        desk = help_desk(require_confirmation=True)
        runner = Runner(app_name="desk", agent=desk, session_service=service, auto_create_session=True)
        await send(runner, "1", "Where is my order?")
        [waiting] = (await list_interrupts(service, kind="confirmation")).items
        assert waiting.payload["originalFunctionCall"]["name"] == "find_order"
        assert (await send(runner, "1", waiting.reply(True)))[-1].content.parts[0].text == "It is on its way."
        with raises(errors.AlreadyAnsweredError):
            await send(runner, "1", waiting.reply(True))


async def main():
    async with ColumnSessionService(URL) as service:
        runner = DurableRunner(app_name="shop", node=root_agent, session_service=service, auto_create_session=True)
        for session_id in "1234":
            await send(runner, session_id, "500")
        await listing(service)
        await guards(service, runner)
        await dismissing(service, runner)
    await a_confirmation_under_a_plain_runner()


asyncio.run(main())
