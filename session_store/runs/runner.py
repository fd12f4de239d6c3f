"""ADK's `Runner`, with a lease on the session and a journal for each of its calls."""

import asyncio
import collections
import contextlib
import contextvars
import copy
import functools
import importlib
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, Literal, cast

from google.adk.agents.run_config import RunConfig
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.genai import types

from session_store import adk
from session_store.errors import InvalidInputError
from session_store.events.interrupts import Sender
from session_store.intercept import trial
from session_store.intercept.places import here
from session_store.operations.approvals.interrupts import Interrupt, checked_sender
from session_store.run_seam import current_run, current_sender
from session_store.runs.admission import Admissions, Call
from session_store.runs.announcing import Announcer
from session_store.runs.attempts import Attempt
from session_store.runs.following.follower import Follower
from session_store.runs.journaled import FirstAttempt, JournaledAttempt
from session_store.runs.options import Deadline, RunOptions
from session_store.runs.requests import request_for
from session_store.runs.scheduler import Scheduler, Work
from session_store.runs.seam import LeasedSeam
from session_store.runs.streaming import EventStream
from session_store.runs.sweeping import Sweeper
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage.compacted.shortlist import SinceCompaction
from session_store.storage.owners import SessionKey
from session_store.storage.runs import run_rows
from session_store.storage.runs.run_rows import Kind, RunInfo

Emit = Callable[[Event], None]
_LAST = 2**62
_ADKS_RUN_ASYNC = inspect.signature(Runner.run_async)
_ADK_TAKES_ABORT_SIGNAL = "abort_signal" in _ADKS_RUN_ASYNC.parameters


class DurableRunner(Runner):
    """A `Runner` whose runs take turns on a session, outlive their callers, and are finished after a crash.

    Args:
        session_service: The `ColumnSessionService` itself, and not a service that wraps it.
        when_busy: What a run does while another holds its session: "wait" for its turn, or "reject" at once.
        lease_seconds: How long after its process dies a run counts as abandoned.
        wait_seconds: How long a run waits for its turn before it gets `SessionBusyError`.
        max_attempts: How often a run is started, the first time included, before it is given up.
        shutdown_seconds: How long `close` lets runs go on before it leaves them for recovery.
        max_run_seconds: How long one attempt at a run may take before the run fails.
        max_concurrent_runs: How many runs this runner carries out at once, recoveries included. The others wait.
        max_waiting_runs: How many runs may wait on one session. A further one gets `SessionBusyError` at once.
        keep_secrets: Whether the journal holds `temp:` values and HTTP headers, so that a recovery has them too.
        recovery_run_config: Gives a recovered run what the journal lacks: the fields of its own `RunConfig` that were
            not kept, such as HTTP headers, or the whole if it had none.
        restore_context: Called with the `RunInfo` and the `RunConfig` before an attempt that has no caller, to set
            context variables such as a tenant. It may be async.
        on_interrupt: Called with each `Interrupt` once it is committed, at least once. It may be async, and may return
            a `Deadline`.
        get_session_config: With `SinceCompaction()`, a run loads only the events that ADK reads, unless its `RunConfig`
            selects others.
        **runner_options: What `Runner` takes.

    Raises:
        InvalidInputError: The service is another kind, or an option is out of range.
        DependencyError: The installed ADK has changed how it carries out a step.
    """

    def __init__(
        self,
        *,
        session_service: ColumnSessionService,
        when_busy: Literal["wait", "reject"] = "wait",
        lease_seconds: float = 30,
        wait_seconds: float = 300,
        max_attempts: int = 5,
        shutdown_seconds: float = 10,
        max_run_seconds: float | None = None,
        max_concurrent_runs: int | None = None,
        max_waiting_runs: int = 1000,
        keep_secrets: bool = False,
        recovery_run_config: RunConfig | None = None,
        restore_context: Callable[[RunInfo, RunConfig | None], object] | None = None,
        on_interrupt: Callable[[Interrupt], Awaitable[Deadline | None] | Deadline | None] | None = None,
        get_session_config: SinceCompaction | None = None,
        **runner_options: Any,
    ) -> None:
        super().__init__(session_service=session_service, **runner_options)
        self._set_up(
            RunOptions(
                when_busy=when_busy,
                lease_seconds=lease_seconds,
                wait_seconds=wait_seconds,
                max_attempts=max_attempts,
                shutdown_seconds=shutdown_seconds,
                max_run_seconds=max_run_seconds,
                max_concurrent_runs=max_concurrent_runs,
                max_waiting_runs=max_waiting_runs,
                keep_secrets=keep_secrets,
                recovery_run_config=recovery_run_config,
                restore_context=restore_context,
                on_interrupt=on_interrupt,
                get_session_config=get_session_config,
            )
        )

    def _set_up(self, options: RunOptions) -> None:
        self._store = unprepared_store_of(cast(ColumnSessionService, self.session_service))
        self._store.database.end_stalled_transactions_after(options.lease_seconds)
        trial.install_and_try()
        self._request = functools.partial(request_for, self._store, options)
        self._scheduler = Scheduler(self._store, options, self._journaled(None, _ignore))
        self._admissions = Admissions(self._scheduler)
        self._sweeper = Sweeper(self._scheduler, self.app_name)
        self._announcer = Announcer(self._scheduler, self.app_name, self._send_for_a_deadline)
        self._scheduler.on_asked = self._announcer.announce if options.on_interrupt else None

    async def run_async(  # type: ignore[override, unused-ignore]
        self,
        *,
        user_id: str,
        session_id: str,
        invocation_id: str | None = None,
        new_message: types.Content | None = None,
        abort_signal: asyncio.Event | None = None,
        request_id: str | None = None,
        answered_by: str | None = None,
        **options: Any,
    ) -> AsyncGenerator[Event, None]:
        """Runs the agent in the session's turn. The run goes on if the caller stops listening.

        Args:
            user_id: The session's user.
            session_id: The session.
            invocation_id: The invocation to resume. The call joins a run of it that is under way. If a finished run has
                taken it as far as it goes, nothing happens.
            new_message: The user's message, or their reply to an interrupt.
            abort_signal: Setting it cuts the run off for good.
            request_id: A repeat with the same id joins the first call's run, and gets its events.
            answered_by: Who gives the replies in the message, for the record of decisions.
            **options: What `Runner.run_async` takes besides, such as `state_delta` and `run_config`.

        Returns:
            The run's events, as they happen.

        Raises:
            SessionBusyError: Another run holds the session, and this one may not wait, or not any longer.
            ReplyRefusedError: The message answers an interrupt wrongly, or a second time.
            InvalidInputError: The request id has been used for another message.
            RunFailedError: The run took too long, or a run that this call has joined failed elsewhere.
            SchemaError: The table of runs is missing, and the service may not create it.
        """
        arguments: dict[str, Any] = options | {"invocation_id": invocation_id, "new_message": new_message}
        _ADKS_RUN_ASYNC.bind(self, user_id=user_id, session_id=session_id, **arguments)
        sender = _as_argument(checked_sender(answered_by))
        stream, key = EventStream(), self._key(user_id, session_id)
        signal: dict[str, Any] = {"abort_signal": abort_signal} if abort_signal and _ADK_TAKES_ABORT_SIGNAL else {}

        def work(journal_rows: int) -> Work:
            if _runs_live(arguments):
                run = functools.partial(Runner.run_async, self, user_id=user_id, session_id=session_id)
                return _leased(lambda: _pump(run(**arguments, **signal), stream.put), checked_sender(answered_by))
            return self._journaled(
                FirstAttempt(arguments | sender, journal_rows, is_attended=True), stream.put, **signal
            )

        def on_joined_event(event: Event) -> None:
            if event.author != "user" or event.node_info.path or options.get("yield_user_message"):
                stream.put(event)

        request = self._request(key, Kind.LIVE if _runs_live(arguments) else Kind.RUN, arguments | sender, request_id)
        call = Call(request, work, self._finder(key), on_joined_event, abort_signal, _ADK_TAKES_ABORT_SIGNAL)
        async with contextlib.aclosing(stream.until_done(self._run(call))) as events:
            async for event in events:
                yield event
        await self._announcer.until_announced(key)

    async def start(
        self,
        *,
        user_id: str,
        session_id: str,
        request_id: str | None = None,
        answered_by: str | None = None,
        **arguments: Any,
    ) -> RunInfo:
        """Stores a request, and returns. It is carried out in its turn: here, or by any replica if this one dies.

        Args:
            user_id: The session's user.
            session_id: The session.
            request_id: A repeat with the same id returns the first call's run.
            answered_by: Who gives the replies in the message, for the record of decisions.
            **arguments: What `run_async` takes besides, but for `abort_signal`.

        Returns:
            The run, whose `number` is for `follow` and `cancel`.

        Raises:
            SessionBusyError: Too many runs are waiting, or the session is busy and `when_busy` is "reject".
            ReplyRefusedError: The message answers an interrupt wrongly, or a second time.
            InvalidInputError: The request id has been used for another message.
        """
        _ADKS_RUN_ASYNC.bind(self, user_id=user_id, session_id=session_id, **arguments)
        return await self._start(user_id, session_id, request_id, arguments | _as_argument(checked_sender(answered_by)))

    async def _start(
        self,
        user_id: str,
        session_id: str,
        request_id: str | None,
        arguments: dict[str, Any],
        enter: Callable[[], Awaitable[None]] | None = None,
    ) -> RunInfo:
        if arguments.get("abort_signal") or _runs_live(arguments):
            raise InvalidInputError("start takes no abort_signal and no support_cfc. Use cancel, or run_async.")
        key = self._key(user_id, session_id)
        arguments["new_message"] = copy.deepcopy(arguments.get("new_message"))
        arguments["state_delta"] = copy.copy(arguments.get("state_delta"))

        def work(journal_rows: int) -> Work:
            journaled = self._journaled(FirstAttempt(arguments, journal_rows, is_attended=bool(enter)), _ignore)

            async def entered(attempt: Attempt) -> None:
                if enter:
                    await enter()
                await journaled(attempt)

            return entered

        call = Call(self._request(key, Kind.STARTED, arguments, request_id), work, self._finder(key))
        return await asyncio.shield(self._scheduler.detached(self._admissions.start(call)))

    async def _send_for_a_deadline(
        self, key: SessionKey, message: types.Content, sender: Sender, request_id: str, encoded: dict[str, Any]
    ) -> RunInfo:
        """It always waits its turn, and is judged only then: it must never count as the repeat of a human's reply."""
        arguments = {"new_message": message} | _as_argument(sender)
        request = self._request(key, Kind.STARTED, arguments, request_id, encoded)._replace(replies=(), may_wait=True)

        async def require_session() -> None:
            raise InvalidInputError(f"The {key} has been deleted.")

        return await self._admissions.start(Call(request, lambda _: self._scheduler.from_the_journal, require_session))

    async def follow(
        self, *, user_id: str, session_id: str, run: int | None = None, after: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Gives stored events, and then new ones as they are stored or streamed, whichever replica has the run.

        Args:
            user_id: The session's user.
            session_id: The session.
            run: A run's number. It then begins with that run's message, and ends with that run. Otherwise it follows
                the whole session, until that is deleted.
            after: The id of the last event that the caller has got, partial or not.

        Returns:
            Each stored event once, in order. Between them, the partial events of messages that are not whole yet.

        Raises:
            SessionNotFoundError: There is no such session. This is ADK's own class.
            RunNotFoundError: There is no such run.
            InvalidInputError: The session has no such event.
        """
        follower = await follower_of(self, user_id, session_id, run, after)
        async with contextlib.aclosing(follower.events()) as events:
            async for event in events:
                yield event

    async def get_run(self, *, user_id: str, session_id: str, run: int | None = None) -> RunInfo | None:
        """Says how a run stands.

        Args:
            user_id: The session's user.
            session_id: The session.
            run: The run's number. By default the session's last.

        Returns:
            The run, or None if there is no such run.
        """
        key, before = self._key(user_id, session_id), _LAST if run is None else max(0, min(run + 1, _LAST))
        await self._store.prepare()
        rows = await self._store.database.query(run_rows.BEFORE, key.where | {"item": before})
        return next((run_rows.to_info(row) for row in rows if run in (None, row.number)), None)

    async def retry(self, *, user_id: str, session_id: str, run: int | None = None) -> RunInfo:
        """Lets the session's last run go on from the step at which it failed, or was given up.

        Args:
            user_id: The session's user.
            session_id: The session.
            run: The number that the last run must have.

        Returns:
            The run, as `start` does.

        Raises:
            InvalidInputError: The last run has not failed, or has no journal.
        """
        key = self._key(user_id, session_id)
        return await asyncio.shield(self._scheduler.detached(self._admissions.retry(key, run)))

    def run(self, **arguments: Any) -> Generator[Event, None, None]:  # type: ignore[override, unused-ignore]
        """The blocking form of `run_async`. If the caller stops early, closing it waits for the run's end.

        Args:
            **arguments: What `Runner.run` takes.

        Returns:
            The run's events, as they happen.
        """
        events = super().run(**arguments)
        try:
            # Not `yield from`, which would close ADK's generator, and with it the loop that the run is on.
            for event in events:  # noqa: UP028
                yield event
        finally:
            collections.deque(events, maxlen=0)

    async def run_live(self, **arguments: Any) -> AsyncGenerator[Event, None]:  # type: ignore[override, unused-ignore]
        """Runs the agent live in the session's turn. A live run ends with its caller, and is not recovered.

        Args:
            **arguments: What `Runner.run_live` takes.

        Returns:
            The run's events, as they happen.

        Raises:
            SessionBusyError: Another run holds the session, and this one may not wait, or not any longer.
        """
        session = arguments.get("session")
        ids = (session.user_id, session.id) if session else (arguments.get("user_id"), arguments.get("session_id"))
        key, stream, caller_left = self._key(*ids), EventStream(), asyncio.Event()
        work = _leased(functools.partial(_pump, super().run_live(**arguments), stream.put))
        call = Call(self._request(key, Kind.LIVE), lambda _: work, self._finder(key), abort_signal=caller_left)
        task = self._run(call)
        try:
            async with contextlib.aclosing(stream.until_done(task)) as events:
                async for event in events:
                    yield event
        finally:
            caller_left.set()
            await asyncio.wait([task])

    async def rewind_async(self, *, user_id: str, session_id: str, **options: Any) -> None:  # type: ignore[override, unused-ignore]
        """Rewinds the session in its turn.

        Args:
            user_id: The session's user.
            session_id: The session.
            **options: What `Runner.rewind_async` takes besides.

        Raises:
            SessionBusyError: Another run holds the session, and this one may not wait, or not any longer.
        """
        key = self._key(user_id, session_id)
        work = _leased(functools.partial(super().rewind_async, user_id=user_id, session_id=session_id, **options))
        await asyncio.shield(self._run(Call(self._request(key, Kind.REWIND), lambda _: work, self._finder(key))))

    async def cancel(self, *, user_id: str, session_id: str, run: int | None = None) -> bool:
        """Cuts off a run for good. Its session is free within a lease, whatever its nodes do.

        Args:
            user_id: The session's user.
            session_id: The session.
            run: The number of a running or a waiting run. By default the first that has not ended.

        Returns:
            Whether there was such a run.
        """
        return await self._scheduler.cancel(self._key(user_id, session_id), run)

    async def recover(self) -> list[RunInfo]:
        """Claims this app's abandoned runs and finishes them. A run that fails is logged, and stops no other.

        It also makes the announcements that are owed, and stores the answers of the deadlines that have passed.

        Returns:
            The runs that this call claimed, as they stand afterwards.

        Raises:
            EncryptionError: This process lacks a key. The run is left for one that has it.
        """
        recovered = await self._sweeper.recover()
        await asyncio.gather(*(await self._announcer.sweep())[0])
        return recovered

    def keep_recovering(self, every_seconds: float | None = None) -> None:
        """Recovers abandoned runs and keeps deadlines, in the background of the running event loop, until `close`.

        Args:
            every_seconds: The pause between two looks. By default a third of a lease.
        """
        self._sweeper.keep_recovering(every_seconds)
        self._announcer.keep_looking(every_seconds)

    async def close(self) -> None:
        """Lets runs go on for `shutdown_seconds`, hands the rest back for recovery, and closes as `Runner` does."""
        await self._sweeper.close()
        async with self._announcer.closing():
            await self._scheduler.close()
        await super().close()  # type: ignore[no-untyped-call, unused-ignore]

    def _key(self, user_id: Any, session_id: Any) -> SessionKey:
        key = SessionKey(self.app_name, user_id, session_id)
        if not key.is_storable:
            raise adk.SessionNotFoundError(f"Session not found: {session_id!r} of the user {user_id!r}.")
        return key

    def _run(self, call: Call) -> "asyncio.Task[None]":
        return self._scheduler.detached(self._admissions.run(call))

    def _journaled(self, first: FirstAttempt | None, emit: Emit, **more: Any) -> Work:
        run_async = super().run_async
        return lambda attempt: JournaledAttempt(self, run_async, attempt).run(first, emit, **more)

    def _finder(self, key: SessionKey) -> Callable[[], Awaitable[None]]:
        return functools.partial(self._find_session, key)

    async def _find_session(self, key: SessionKey) -> None:
        if await self.session_service.get_session(**key._asdict()):
            return
        if not self.auto_create_session:
            raise adk.SessionNotFoundError(f"Session not found: {key.session_id}")
        with contextlib.suppress(adk.AlreadyExistsError):  # Two first messages at once.
            await self.session_service.create_session(
                app_name=key.app_name, user_id=key.user_id, session_id=key.session_id
            )


async def follower_of(
    runner: DurableRunner, user_id: str, session_id: str, run: int | None, after: str | None
) -> Follower:
    """For a route, which must know of an error, or that nothing will come, before it begins its response."""
    if not (after is None or isinstance(after, str)):
        raise InvalidInputError("after must be an event's id.")
    return await Follower(runner._store, runner._key(user_id, session_id), run).begin(after)


async def start_for_a_caller(
    runner: DurableRunner, may_begin: asyncio.Event, *, user_id: str, session_id: str, request_id: str, **arguments: Any
) -> RunInfo:
    """As `start`, but a first attempt in this process waits for `may_begin`, and sees the caller's context."""
    context = contextvars.copy_context()

    async def enter() -> None:
        await may_begin.wait()
        for variable, value in context.items():
            variable.set(value)

    return await runner._start(user_id, session_id, request_id, arguments, enter)


def _ignore(event: Event) -> None:
    """For the events of a run that has no caller."""


def _runs_live(arguments: dict[str, Any]) -> bool:
    """With `support_cfc`, ADK talks to the model over a live connection, which cannot be taken up again."""
    return bool(getattr(arguments.get("run_config"), "support_cfc", False))


def _as_argument(sender: Sender | None) -> dict[str, Any]:
    """It travels with ADK's arguments, so that the journal has it for a recovery."""
    return {"sender": list(sender)} if sender else {}


def _leased(work: Callable[[], Awaitable[None]], sender: Sender | None = None) -> Work:
    async def under_its_lease(attempt: Attempt) -> None:
        current_sender.set(sender and (attempt.lease.key, sender))
        current_run.set(LeasedSeam(attempt))
        here.set(None)
        await work()

    return under_its_lease


async def _pump(events: AsyncGenerator[Event, None], emit: Emit) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            emit(event)


# ADK's `to_a2a` tells its runner nothing, so we must be in place before it is called.
adk.on_a2a_import(lambda: importlib.import_module("session_store.serving.a2a.hook").install())
