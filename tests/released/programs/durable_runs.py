"""docs/runs.md: turns, what ends a run, recovery and idempotency keys."""

import asyncio
import datetime
import multiprocessing
import os
import signal
import sys

from google.adk import Workflow
from google.adk.agents import LiveRequestQueue

from session_store import ColumnSessionService, DurableRunner, RunInfo, idempotency_key, operations
from session_store.errors import InvalidInputError, SessionBusyError
from tests.released.programs.agents.shop.agent import message, send
from tests.released.shell import command, raises, report

URL = sys.argv[1]


class Shop:
    """A payment goes through at once, unless the order says `hold`, `fail` or `die`."""

    def __init__(self, service, holds=True, **options):
        self.keys, self.is_paying = [], asyncio.Event()

        def take_order(node_input: str):
            return node_input

        async def pay(ctx, node_input: str):
            self.keys.append((idempotency_key(ctx), idempotency_key(context=ctx, effect="fee")))
            self.is_paying.set()
            if node_input == "fail":
                raise LookupError("No such card.")
            if node_input == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if node_input == "hold" and holds:
                await asyncio.Event().wait()
            return "paid"

        options |= {"node": Workflow(name="checkout", edges=[("START", take_order, pay)]), "auto_create_session": True}
        self.runner = DurableRunner(app_name="shop", session_service=service, **options)

    async def hold(self, session_id, **options):
        self.is_paying.clear()
        turn = asyncio.ensure_future(send(self.runner, session_id, "hold", **options))
        await self.is_paying.wait()
        return turn


async def last_run(service, session_id):
    return (await operations.list_runs(service, app_name="shop", user_id="alice", session_id=session_id)).items[0]


async def ordinary_turns(service):
    shop = Shop(service)
    events = await send(shop.runner, "42", "buy", state_delta={"cart": 1})
    run = await last_run(service, "42")
    assert isinstance(run, RunInfo) and operations.RunInfo is RunInfo
    assert (run.app_name, run.user_id, run.session_id, run.number) == ("shop", "alice", "42", 1)
    assert (run.kind, run.status, run.attempts, run.error) == ("run", "finished", 1, None)
    assert (run.invocation_id, run.start_seq, run.end_seq) == (events[0].invocation_id, 0, 3)
    assert run.create_time <= run.end_time
    assert await send(shop.runner, "42", None, invocation_id=run.invocation_id) == []

    blocking = shop.runner.run(user_id="alice", session_id="42", new_message=message("buy"))
    assert (await asyncio.to_thread(list, blocking))[-1].output == "paid"
    keys = {key for pair in shop.keys for key in pair}
    assert [len(bytes.fromhex(key)) for key in keys] == [16] * 4

    await shop.runner.rewind_async(user_id="alice", session_id="42", rewind_before_invocation_id=run.invocation_id)
    assert (await last_run(service, "42")).kind == "rewind"
    with raises(LookupError):
        await send(shop.runner, "failed", "fail")
    run = await last_run(service, "failed")
    assert (run.status, run.error) == ("failed", "LookupError")
    with raises(InvalidInputError):
        Shop(service, when_busy="queue")


async def a_busy_session(service):
    shop = Shop(service)
    turn = await shop.hold("busy")
    for options in ({"when_busy": "reject"}, {"when_busy": "wait", "wait_seconds": 0.1}):
        with raises(SessionBusyError) as refused:
            await send(Shop(service, **options).runner, "busy", "buy")
        assert refused.error.retry_after > 0
    with raises(SessionBusyError):
        live = {"user_id": "alice", "session_id": "busy", "live_request_queue": LiveRequestQueue()}
        await anext(Shop(service, when_busy="reject").runner.run_live(**live))
    assert await shop.runner.cancel(user_id="alice", session_id="busy")
    await turn
    assert not await shop.runner.cancel(user_id="alice", session_id="busy")

    turn = await shop.hold("aborted", abort_signal=(abort := asyncio.Event()))
    abort.set()
    await turn
    assert [(await last_run(service, name)).status for name in ("busy", "aborted")] == ["cancelled"] * 2


async def recovery(service):
    for session_id in ("recovered at once", "recovered in the background"):
        first, second = Shop(service, shutdown_seconds=0), Shop(service, holds=False)
        turn = await first.hold(session_id)
        await first.runner.close()
        await asyncio.gather(turn, return_exceptions=True)
        async with second.runner, asyncio.timeout(60):
            if session_id == "recovered at once":
                assert [(run.session_id, run.status) for run in await second.runner.recover()] == [
                    (session_id, "finished")
                ]
            else:
                second.runner.keep_recovering(every_seconds=0.05)
                while (await last_run(service, session_id)).status != "finished":
                    await asyncio.sleep(0.05)
        assert second.keys == first.keys


async def die():
    await send(Shop(ColumnSessionService(URL), lease_seconds=0.5).runner, "killed", "die")


async def giving_up(service):
    async with asyncio.timeout(60):
        while not (await operations.list_runs(service, status="abandoned")).items:
            await asyncio.sleep(0.05)
    assert [run["session_id"] for run in report(f"runs --status abandoned {URL}")["runs"]] == ["killed"]
    assert "CUT OFF" in command(f"show --app shop --user alice --session killed {URL}")
    assert len(report(f"show --app shop --user alice --session killed {URL}")["cut_off_runs"]) == 1
    await Shop(service, max_attempts=1).runner.recover()
    assert (await last_run(service, "killed")).status == "given_up"


async def listing(service):
    hour = datetime.timedelta(hours=1)
    assert (await operations.list_runs(service, older_than=hour)).items == []
    first = await operations.list_runs(service, newer_than=hour, status="cancelled", limit=1)
    second = await operations.list_runs(service, newer_than=hour, status="cancelled", cursor=first.next_cursor)
    assert [run.session_id for run in first.items + second.items] == ["aborted", "busy"]

    runs = f"runs --app shop --user alice --session 42 --newer-than 1h {URL}"
    first = report(f"{runs} --limit 1")
    rest = report(f"{runs} --cursor {first['next_cursor']}")
    assert (first["runs"][0]["kind"], rest["runs"][-1]["number"]) == ("rewind", 1)
    assert report(f"runs --older-than 2h {URL}")["runs"] == []


async def main():
    async with ColumnSessionService(URL) as service:
        for part in (giving_up, ordinary_turns, a_busy_session, recovery, listing):
            await part(service)


killed = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(die()))
killed.start()
killed.join()
asyncio.run(main())
