"""The program that a worker process runs. `workers` starts it."""

import asyncio
import gc
import logging
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from session_store.database.base import Database
from session_store.database.connect import open_database
from session_store.errors import StoreError, UpgradeError
from session_store.events.codec import Codec
from session_store.events.encryption import Keys
from session_store.legacy.adk_tables.layouts import Layout, find_layout
from session_store.legacy.steps.copy import Copier
from session_store.legacy.steps.verify import Verifier
from session_store.legacy.steps.workers import GREETING, Outcome, Request
from session_store.legacy.sync.ledger import Problem, UpgradeContext

Send = Callable[[str, Any], None]


class _ToTheCommand(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", (record.levelno, record.getMessage()))


class _Collecting(Copier):
    """Keeps every problem of its batch, where a report names only the first, so that the command can count them."""

    found: list[Problem]

    def _note(self, problems: list[Problem]) -> None:
        self.found += problems


def _listen(inbox: "queue.SimpleQueue[Any]") -> None:
    """The pipe closes however the command ends, and the worker then ends at once, even in mid-batch."""
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


async def _layout(database: Database) -> Layout:
    if layout := await find_layout(database):
        return layout
    raise UpgradeError(f"A worker process finds none of ADK's tables in {database.name}. Repeat with --jobs 1.")


async def _work(database: Database, context: UpgradeContext, request: Request) -> Outcome:
    context.codec.keys.accept_clear = request.accept_clear
    if request.task == "verify":
        return await Verifier(database, context, settled=False).compare(request.keys)
    copier = _Collecting(database, context, set_aside=request.task == "copy and set aside")
    copier.found = []
    await copier.some(request.keys)
    return Outcome(copier.events, copier.found)


async def _serve(inbox: "queue.SimpleQueue[Any]", send: Send) -> None:
    try:
        url, schema = inbox.get()
        database, codec, context = open_database(url, schema=schema), Codec(keys=Keys.parse(None)), None
        database.on_blocked = lambda holders: send("blocked", holders)
        await _layout(database)
        send("done", None)
        while True:
            request: Request = await asyncio.to_thread(inbox.get)
            # The layout is read again, because the command has indexed the events meanwhile.
            context = context or UpgradeContext(await _layout(database), request.record, codec)
            send("done", await _work(database, context, request))
    except StoreError as error:
        send("error", error)


def main() -> None:
    gc.freeze()
    gc.set_threshold(50_000)
    pipe, guard = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)

    def send(kind: str, value: Any) -> None:
        with guard:
            pipe.write(pickle.dumps((kind, value)))
            pipe.flush()

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()
    logging.getLogger("session_store").addHandler(_ToTheCommand(send))
    try:
        pipe.write(GREETING)
        pipe.flush()
        asyncio.run(_serve(inbox, send))
    except BrokenPipeError:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)  # A driver's thread would keep the process alive.


if __name__ == "__main__":
    main()
