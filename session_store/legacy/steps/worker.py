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
from session_store.events.encryption import Keyring
from session_store.legacy.adk_tables.layouts import Layout, find_layout
from session_store.legacy.steps.changes import Watch
from session_store.legacy.steps.copy import Copier
from session_store.legacy.steps.verify import Verifier
from session_store.legacy.steps.workers import GREETING, Outcome, Request
from session_store.legacy.sync.ledger import UpgradeContext

Send = Callable[[str, Any], None]


class _ToTheCommand(logging.Handler):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send("log", (record.levelno, record.getMessage()))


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


async def _work(database: Database, context: UpgradeContext, watch: Watch, request: Request) -> Outcome | set[int]:
    if request.task == "look":
        return await watch.look_at_ours()
    if request.task == "verify":
        return await Verifier(database, context, settled=False).batch(request)
    return await Copier(database, context, set_aside=request.set_aside).batch(request)


async def _serve(inbox: "queue.SimpleQueue[Any]", send: Send) -> None:
    try:
        url, schema = inbox.get()
        database, codec = open_database(url, schema=schema), Codec(keyring=Keyring.parse(None))
        database.on_blocked = lambda holders: send("blocked", holders)
        await _layout(database)
        send("done", None)
        request, record, codec.keyring.accept_clear = await asyncio.to_thread(inbox.get)
        # The layout is read again, because the command has indexed the events meanwhile.
        context = UpgradeContext(await _layout(database), record, codec)
        watch = Watch(database, context)
        while True:
            send("done", await _work(database, context, watch, request))
            request, _, codec.keyring.accept_clear = await asyncio.to_thread(inbox.get)
    except StoreError as error:
        send("error", error)


def main() -> None:
    gc.freeze()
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
