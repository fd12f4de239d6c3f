"""Tells the user's hook of each new question, and answers those whose deadline has passed."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import logging
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from google.genai import types

from session_store.database.lookups import KeyScan
from session_store.database.transaction import Transaction
from session_store.errors import InvalidInputError, StoreError
from session_store.events.flatten import flatten
from session_store.events.ids import hash_of
from session_store.events.interrupts import DEADLINE, Sender
from session_store.operations.approvals.interrupts import Interrupt, read_interrupt
from session_store.runs.options import Deadline
from session_store.runs.recovery import values
from session_store.runs.scheduler import Scheduler
from session_store.storage.interrupts import announcements
from session_store.storage.interrupts.announcements import Announcement, OfARun
from session_store.storage.interrupts.replies import fault_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import RunInfo
from session_store.storage.sessions.reading import event_at
from session_store.storage.sessions.writing import lock_head

logger = logging.getLogger("session_store")
# Stores a run with this message and request id, and with these further arguments in the journal's form.
Send = Callable[[SessionKey, types.Content, Sender, str, dict[str, Any]], Awaitable[RunInfo]]
_AT_ONCE = 32
_PAUSE_GROWTH = 8
_LONGEST_PAUSE_SECONDS = 3600
_LEASES_FOR_A_HOOK = 10
_is_in_a_hook = contextvars.ContextVar("session_store_in_a_hook", default=False)


class _Claim(NamedTuple):
    key: SessionKey
    stored: OfARun
    interrupt: Interrupt
    asking_run: RunInfo | None


class Announcer:
    """A replica claims a question by moving its due time a lease ahead. If it dies, the question is due again."""

    def __init__(self, scheduler: Scheduler, app_name: str, send: Send) -> None:
        self._scheduler, self._store, self._options = scheduler, scheduler.store, scheduler.options
        self._app_name, self._send = app_name, send
        self._scan = KeyScan(announcements.COMING, announcements.DUE_ORDER, self._store.database.dialect.name)
        self._at_work: dict[tuple[SessionKey, str], asyncio.Task[None]] = {}
        self._looking: asyncio.Task[None] | None = None
        self._every_seconds = self._options.renewal_seconds
        self._has_news = asyncio.Event()
        self._is_closing = False

    def announce(self, key: SessionKey, interrupt_ids: Iterable[str]) -> None:
        """For questions that have just been committed."""
        for id in interrupt_ids:
            self._begin(key, announcements.part_of(id), is_new=True)

    async def until_announced(self, key: SessionKey) -> None:
        """A script may end as soon as its run has. A slow hook goes on without it."""
        loop = asyncio.get_running_loop()
        tasks = [task for (own, _), task in list(self._at_work.items()) if own == key and task.get_loop() is loop]
        if tasks and not _is_in_a_hook.get():  # A hook that answers its question would wait for itself.
            await asyncio.wait(tasks, timeout=self._options.renewal_seconds)

    def keep_looking(self, every_seconds: float | None = None) -> None:
        self._every_seconds = every_seconds or self._every_seconds
        if not self._is_closing and (self._looking is None or self._looking.done()):
            self._has_news = asyncio.Event()
            self._looking = asyncio.get_running_loop().create_task(self._look(), context=contextvars.Context())
        elif self._looking:
            self._looking.get_loop().call_soon_threadsafe(self._has_news.set)

    @contextlib.asynccontextmanager
    async def closing(self) -> AsyncIterator[None]:
        self._is_closing = True
        try:
            if self._looking and self._looking.get_loop() is asyncio.get_running_loop():
                self._looking.cancel()
                await asyncio.wait([self._looking])
                self._looking = None
            yield
        finally:
            self._is_closing = False

    async def _look(self) -> None:
        while True:
            self._has_news.clear()
            pause = random.uniform(0.5, 1) * self._every_seconds
            try:
                pause = min(pause, (await self.sweep())[1])
            except StoreError as error:
                logger.warning("Deadlines could not be looked for: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_news.wait()

    async def sweep(self) -> tuple[set["asyncio.Task[None]"], float]:
        """Begins on all that is due. Returns the tasks that may still run, and the seconds until more is due."""
        await self._store.prepare()
        tasks: set[asyncio.Task[None]] = set()
        async for page in self._store.database.pages(self._scan, _AT_ONCE, {"app": self._app_name}):
            for row in page:
                if row.seconds_left > 0:
                    return tasks, row.seconds_left
                if len(tasks) >= _AT_ONCE:
                    _, tasks = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                tasks.add(self._begin(SessionKey.of(row), row.part, is_new=False))
        return tasks, math.inf

    def _begin(self, key: SessionKey, part: str, *, is_new: bool) -> "asyncio.Task[None]":
        name = key, part
        task = self._at_work.get(name)
        if is_new or task is None or task.get_loop() is not asyncio.get_running_loop():
            task = self._at_work[name] = self._scheduler.detached(self._see_to(key, part), contextvars.Context())
            task.add_done_callback(lambda done: self._at_work.get(name) is done and self._at_work.pop(name))
        return task

    async def _see_to(self, key: SessionKey, part: str) -> None:
        try:
            if claim := await self._store.database.write(functools.partial(self._claim, key, part)):
                await (self._call_hook if claim.stored.announcement.deadline is None else self._answer)(claim)
        except StoreError as error:
            logger.warning("A question of the %s is left for later: %s", key, error)
            if self._looking is None:
                self.keep_looking()

    def _claim(self, key: SessionKey, part: str, tx: Transaction) -> _Claim | None:
        codec = self._store.codec
        stored = announcements.if_open(tx, codec, key, part) if lock_head(tx, key) else None
        if stored is None:
            announcements.forget(tx, key, part)
            return None
        own, now = stored.announcement, announcements.clock(tx)
        is_due = own.due is not None and own.due <= now
        if is_due and own.deadline is None:
            if self._options.on_interrupt is None:
                return None
            if is_due := own.tries < self._options.max_attempts:
                own.tries += 1
            else:
                own.due, own.error = None, f"on_interrupt was cut off, and is given up after {own.tries} tries"
        own.due = now + self._options.lease_seconds if is_due else own.due
        announcements.save(tx, codec, key, stored)
        if not (is_due and (interrupt := read_interrupt(tx, codec, key, own.interrupt_id))):
            return None
        asking_run = run_rows.find(tx, key, stored.run)
        return _Claim(key, stored, interrupt, run_rows.to_info(asking_run) if asking_run else None)

    async def _change(self, claim: _Claim, change: Callable[[Announcement, float], None]) -> None:
        """Unless the question is closed, or another replica has got further. `change` gets the database's time."""
        codec, key, claimed = self._store.codec, claim.key, claim.stored.announcement

        def write(tx: Transaction) -> None:
            part = announcements.part_of(claimed.interrupt_id)
            stored = announcements.if_open(tx, codec, key, part) if lock_head(tx, key) else None
            if stored and _stage(stored.announcement) == _stage(claimed):
                change(stored.announcement, announcements.clock(tx))
                announcements.save(tx, codec, key, stored)

        await self._store.database.write(write)

    async def _call_hook(self, claim: _Claim) -> None:
        options, calling = self._options, asyncio.ensure_future(self._deadline_from_hook(claim))

        def renew(own: Announcement, now: float) -> None:
            own.due = now + options.lease_seconds

        try:
            while not (await asyncio.wait([calling], timeout=options.renewal_seconds))[0]:
                with contextlib.suppress(StoreError):
                    await self._change(claim, renew)
        finally:
            calling.cancel()
        if error := asyncio.CancelledError() if calling.cancelled() else calling.exception():
            logger.error("on_interrupt has failed for a question of the %s.", claim.key, exc_info=error)
            cause = str(error) if isinstance(error, _BadDeadline) else f"on_interrupt raised {type(error).__name__}"
            return await self._try_again(claim, cause, claim.stored.announcement.tries)
        seconds, response = calling.result()

        def note_as_told(own: Announcement, now: float) -> None:
            own.due = own.deadline = None if seconds is None else own.ask_time + seconds
            own.response, own.tries, own.error = response, 0, None

        await self._change(claim, note_as_told)
        if seconds is not None:
            self.keep_looking()

    async def _deadline_from_hook(self, claim: _Claim) -> tuple[float | None, Any]:
        """The deadline's seconds, and its answer as a function response holds it."""
        options, codec, own = self._options, self._store.codec, claim.stored.announcement
        assert options.on_interrupt
        _is_in_a_hook.set(True)
        async with asyncio.timeout(_LEASES_FOR_A_HOOK * options.lease_seconds):
            if options.restore_context and claim.asking_run:
                run_config = values.Decoder(InvalidInputError, lambda *_: True).decode(own.arguments).get("run_config")
                await _awaited(options.restore_context(claim.asking_run, run_config))
            deadline = await _awaited(options.on_interrupt(claim.interrupt))
        if not isinstance(deadline, Deadline):  # A hook that only notifies may return what its client gives it.
            return None, None
        [part] = claim.interrupt.reply(deadline.answer).parts or []
        reply = flatten(part.function_response, codec.limits)
        question = await self._store.database.read(lambda tx: event_at(tx, codec, claim.key, own.asked_seq))
        if fault := fault_of(claim.interrupt.kind, codec.to_document(question), reply):
            raise _BadDeadline(f"The answer of its Deadline does not fit its schema ({fault})")
        return deadline.seconds, reply.get("response") or {}

    async def _answer(self, claim: _Claim) -> None:
        """The reply's own append removes the question. Until then it stays due, and a repeat joins the same run."""
        own = claim.stored.announcement
        assert own.deadline is not None
        sender = Sender(DEADLINE, f"No answer came within {round(own.deadline - own.ask_time, 3):.12g} seconds.")
        message = claim.interrupt.reply(own.response)
        request_id = f"{DEADLINE} {hash_of(own.interrupt_id)} {hash_of(claim.interrupt.event_id or '')} {own.tries}"
        run = await self._send(claim.key, message, sender, request_id, own.arguments)
        if run.end_time is not None or run.status == "cancelled":
            await self._try_again(
                claim, f"Run {run.number}, with its deadline's answer, is {run.status}", own.tries + 1
            )

    async def _try_again(self, claim: _Claim, cause: str, tries: int) -> None:
        options = self._options
        pause = min(options.renewal_seconds / 10 * _PAUSE_GROWTH ** min(tries - 1, 10), _LONGEST_PAUSE_SECONDS)

        def note(own: Announcement, now: float) -> None:
            own.tries, own.error = tries, f"{cause} (try {tries} of {options.max_attempts})"
            own.due = now + pause if tries < options.max_attempts else None

        await self._change(claim, note)
        self.keep_looking()


class _BadDeadline(InvalidInputError):
    """Its message holds no value of the user's, so it may be stored."""


def _stage(own: Announcement) -> tuple[object, ...]:
    return own.asked_seq, own.tries, own.deadline


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result
