"""Carries out a request under its journal. A first attempt, a recovery and a retry all take this path."""

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, NamedTuple

from google.adk.events.event import Event
from google.adk.runners import Runner

from session_store.database.base import Mode
from session_store.database.transaction import Row, Transaction
from session_store.errors import AlreadyAnsweredError, ReplyRefusedError
from session_store.events.encryption import Altered
from session_store.events.interrupts import DEADLINE, Sender
from session_store.intercept.places import Place, PlaceKind, here
from session_store.run_seam import current_run, current_sender
from session_store.runs.attempts import Attempt, LastWrite, Stop
from session_store.runs.following.partials import Sharing
from session_store.runs.recovery import values
from session_store.runs.recovery.invocation_memory import awaits_a_reply
from session_store.runs.recovery.journal import Journal
from session_store.runs.recovery.outline import Outline
from session_store.runs.recovery.records import LineKind, Recorded, to_page
from session_store.runs.seam import OF_THE_STORE, JournaledSeam
from session_store.storage.runs import dead_ends, journal_rows, run_rows
from session_store.storage.runs.journal_rows import CLOSING, STEPS, JournalPage
from session_store.storage.sessions.loading import Selection
from session_store.storage.sessions.writing import lock_head
from session_store.telemetry import tracing

logger = logging.getLogger("session_store")
# ADK's own `run_async` of a runner.
RunAsync = Callable[..., AsyncGenerator[Event, None]]
_LEAST_PATIENCE_SECONDS = 3.0


class FirstAttempt(NamedTuple):
    """What the process that has stored a request need not read again."""

    arguments: dict[str, Any]
    journal_rows: int
    # Whether it runs in its caller's context.
    is_attended: bool


class JournaledAttempt:
    """It is the host of its journal."""

    def __init__(self, runner: Runner, run_async: RunAsync, attempt: Attempt) -> None:
        self._runner, self._run_async, self._attempt = runner, run_async, attempt
        self._store, self._key, self._number = attempt.store, attempt.lease.key, attempt.lease.number
        self._recorded = Recorded()
        # The database's time when the journal was read.
        self._now = 0.0

    async def run(self, first: FirstAttempt | None, emit: Callable[[Event], None], **more: Any) -> None:
        attempt, row = self._attempt, None
        if not (first and first.is_attended):
            row, self._recorded = await self._store.database.read(self._read)
            if not self._recorded.rows:
                raise self.stop_for_good("Its journal was altered, or a part of it is missing")
        elif first:
            self._recorded.rows = first.journal_rows
        outline = Outline(self._runner.agent)
        self._journal = journal = Journal(
            self, self._runner, self._number, self._recorded, outline, keep_secrets=attempt.options.keep_secrets
        )
        self._seam = JournaledSeam(attempt, journal)
        attempt.last_write = self._last_write
        request = self._recorded.last(LineKind.REQUEST)
        arguments = first.arguments if first else self._completed(journal.decode(request and request[0]))
        arguments = dict(arguments)
        journal.resumes = None if arguments.get("new_message") else arguments.get("invocation_id")
        self._seam.select = functools.partial(self._select, arguments)
        sender = Sender(*arguments.pop("sender", ()))
        if sender.name == DEADLINE:
            attempt.quiet_refusals = (AlreadyAnsweredError,)
        elif row and row.kind == run_rows.Kind.RUN:  # Its caller is gone, and was never told the run's number.
            attempt.quiet_refusals = (ReplyRefusedError,)
        if attempt.lease.announces and (config := arguments.get("run_config")):
            encoder = values.Encoder(keep_secrets=attempt.options.keep_secrets)
            attempt.lease.arguments_to_keep = encoder.whole({"run_config": config})
        with contextlib.ExitStack() as stack:
            if row and request:
                await self._restore_context(row, arguments)
                found = self._recorded.last(LineKind.FOUND)
                stack.enter_context(tracing.run_span(run_rows.to_info(row), (found and found[3]) or request[1]))
                stack.callback(asyncio.ensure_future(self._stop_if_stuck()).cancel)
            current_run.set(self._seam)
            current_sender.set((self._key, sender) if any(sender) else None)
            here.set(journal.root)
            await self._pump(emit, **arguments | more)

    def _read(self, tx: Transaction) -> tuple[Row, Recorded]:
        row = tx.first(run_rows.FIND_HELD, self._attempt.lease.where)
        if row is None:
            raise run_rows.lost(self._key)
        recorded = Recorded()
        with contextlib.suppress(Altered):
            recorded = Recorded.parse(journal_rows.read_steps(tx, self._store.codec, row))
        if not recorded.rows:
            return row, recorded
        [[self._attempt.lease.arrived_at_seq]] = recorded.others[LineKind.ARRIVED]
        self._now = row.lease_until - row.seconds_left
        return row, recorded

    def _completed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        own, spare = arguments.get("run_config"), self._attempt.options.recovery_run_config
        if spare is None:
            return arguments
        lost = [name for name, value in vars(own).items() if values.digest(value)[1] is not None] if own else []
        given = {name: getattr(spare, name) for name in lost if name in spare.model_fields_set}
        return arguments | {"run_config": own.model_copy(update=given) if own else spare}

    def _select(self, arguments: dict[str, Any], asked: Selection) -> Selection:
        if asked == Selection() and (default := self._attempt.options.get_session_config):
            asked = Selection(overlap_size=default.overlap_size)
        if asked.overlap_size is None:
            return asked
        if arguments.get("invocation_id"):  # It may name any invocation, however old.
            return Selection()
        compaction = self._runner.app and self._runner.app.events_compaction_config
        return asked._replace(overlap_size=max(asked.overlap_size, (compaction and compaction.overlap_size) or 0))

    async def _restore_context(self, row: Row, arguments: dict[str, Any]) -> None:
        if restore := self._attempt.options.restore_context:
            try:
                if inspect.isawaitable(result := restore(run_rows.to_info(row), arguments.get("run_config"))):
                    await result
            except Exception as error:
                logger.exception("restore_context has failed for run %d of the %s.", self._number, self._key)
                raise self.stop_as_unfit(f"restore_context raises {type(error).__name__}") from error

    async def _stop_if_stuck(self) -> None:
        patience = max(self._attempt.options.renewal_seconds, _LEAST_PATIENCE_SECONDS)
        if address := await self._journal.order.until_stuck(patience):
            self._journal.not_reached(address)

    async def _pump(self, emit: Callable[[Event], None], **arguments: Any) -> None:
        journal, key = self._journal, self._key
        sharing = Sharing(self._attempt)
        try:
            events = self._run_async(user_id=key.user_id, session_id=key.session_id, **arguments)
            with contextlib.closing(sharing):
                async with contextlib.aclosing(events):
                    async for event in events:
                        sharing.see(event, journal.history.seq if event.partial else 0)
                        emit(event)
        except Exception as error:
            if not (self.is_stopped or isinstance(error, OF_THE_STORE)):
                journal.require_all_passed(error)
                await self._store_held_back()
                journal.note_failure(error)
            raise
        if not self.is_stopped:
            journal.require_all_passed()
            stuck = (dead_ends.sentence(path, route) for path, route, has_edges in journal.root.last_nodes if has_edges)
            self._attempt.dead_end = min(stuck, default=None)
            await self._store_held_back()

    async def _store_held_back(self) -> None:
        if self._journal.history.held_back:
            await self._seam.flush()

    async def _last_write(self) -> LastWrite | None:
        attempt, journal, codec, key = self._attempt, self._journal, self._store.codec, self._key
        journal.is_closed = attempt.is_over
        async with self._seam.writing:
            page = self._last_page()
        invocation, session = journal.invocation_id, journal.history.session
        if journal.is_closed:
            journal.history.let_go()
        memory = None
        if invocation and session and attempt.stopped in (None, Stop.FAILED, Stop.CANCELLED):
            may_be_resumed = attempt.stopped is not None or awaits_a_reply(session, invocation)
            memory = await journal.memory.text_to_keep() if may_be_resumed else None
        has_old_memory = attempt.stopped is None and journal.memory.is_inherited

        def write(tx: Transaction) -> None:
            # An append that was cancelled may have been stored all the same. Its page names its events, and must stay.
            if page.pieces and not journal_rows.exists(tx, key, STEPS, self._number, page.position):
                journal_rows.write(tx, codec, key, STEPS, self._number, page)
            if invocation and (memory or has_old_memory):
                part = journal_rows.of_invocation(invocation)
                journal_rows.delete(tx, key, part, self._number)
                journal_rows.write(tx, codec, key, part, self._number, JournalPage.of(memory or ""))

        return write if page.pieces or memory or has_old_memory else None

    def _last_page(self) -> JournalPage:
        if self._attempt.stopped is Stop.UNFIT and self._unfit_since is None:
            return to_page([[LineKind.UNFIT.value, self._now, len(self._recorded.ordered)]], self._journal.pending.rows)
        is_continued = self._attempt.stopped in (Stop.SHUTDOWN, Stop.FAILED) and self._journal.order.is_passed
        return self._journal.pending.page()[0] if is_continued else JournalPage(0, [])

    @property
    def _unfit_since(self) -> float | None:
        """None also if the run has got further since."""
        unfit = self._recorded.last(LineKind.UNFIT)
        return unfit[0] if unfit and unfit[1] == len(self._recorded.ordered) else None

    # What the journal asks for

    @property
    def is_stopped(self) -> bool:
        return self._attempt.is_stopped

    def stop_as_unfit(self, reason: str) -> BaseException:
        since = self._unfit_since
        has_waited = since is not None and self._now - since >= self._attempt.options.unfit_seconds
        return self._attempt.stop(Stop.FAILED if has_waited else Stop.UNFIT, reason)

    def stop_for_good(self, reason: str) -> BaseException:
        return self._attempt.stop(Stop.FAILED, reason)

    async def store(self) -> None:
        with self._stopping_at_errors():
            await self._seam.flush()

    async def before_work(self, place: Place) -> None:
        self._seam.require_not_overtaken()
        is_the_runs_own = place.parent is self._journal.root
        if self._attempt.may_have_lost_its_lease:
            with self._stopping_at_errors():
                await self._attempt.renew()
        if is_the_runs_own and place.kind is PlaceKind.SUMMARY and self._attempt.options.when_busy == "reject":
            with self._stopping_at_errors():
                await self._store.database.write(self._mark_as_closing)
        tidies_up = is_the_runs_own and place.kind is PlaceKind.CALLBACK and self._attempt.stopped is Stop.CANCELLED
        if self.is_stopped and not tidies_up:
            raise asyncio.CancelledError

    def _mark_as_closing(self, tx: Transaction) -> None:
        if lock_head(tx, self._key):
            journal_rows.write(tx, self._store.codec, self._key, CLOSING, self._number, JournalPage.of("true"))

    async def read_memory(self, invocation_id: str) -> str | None:
        codec, part = self._store.codec, journal_rows.of_invocation(invocation_id)
        with self._stopping_at_errors():
            found = await self._store.database.run(
                lambda tx: journal_rows.find(tx, codec, self._key, part), Mode.STATEMENT
            )
        return found[1] if found else None

    @contextlib.contextmanager
    def _stopping_at_errors(self) -> Iterator[None]:
        """A step must not take an error of ours for its own outcome."""
        try:
            yield
        except Exception as error:
            if self._attempt.is_over:
                raise
            raise self._attempt.stop_after(error) from error
