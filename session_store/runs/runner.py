"""ADK's `Runner`, with a lease on the session for each of its calls."""

import asyncio
import collections
import contextlib
import functools
import inspect
import logging
import math
import random
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, Literal, TypeVar, cast

from google.adk.agents.run_config import RunConfig
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.genai import types

from session_store import adk
from session_store.database.tasks.cancelling import mark_as_seen
from session_store.database.transaction import Row
from session_store.errors import InvalidInputError, StoreError
from session_store.events.documents import Document
from session_store.events.flatten import flatten
from session_store.events.interrupts import function_responses
from session_store.runs.resuming import needs_a_resumable_app, resumed
from session_store.runs.scheduler import Call, Emit, Scheduler, Work, ignore
from session_store.runs.streaming import EventStream
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.storage.owners import SessionKey
from session_store.storage.runs.run_rows import Kind, RunInfo, new_holder
from session_store.storage.runs.turns import RunRequest

logger = logging.getLogger("session_store")
T = TypeVar("T")
_RECOVERIES_AT_ONCE = 16
_ADK_TAKES_ABORT_SIGNAL = "abort_signal" in inspect.signature(Runner.run_async).parameters


class DurableRunner(Runner):
    """A `Runner` whose runs take turns on a session, outlive their callers, and are finished after a crash.

    Args:
        session_service: The `ColumnSessionService` itself, and not a service that wraps it.
        when_busy: What a run does while another holds its session: "wait" for its turn, or "reject" at once.
        lease_seconds: How long after its process dies a run counts as abandoned.
        wait_seconds: How long a run waits for its turn before it gets `SessionBusyError`.
        max_attempts: How often a run is started, the first time included, before it is given up.
        shutdown_seconds: How long `close` lets runs go on before it leaves them for recovery.
        recovery_run_config: The `RunConfig` of a recovered run. The original one is not stored.
        **runner_options: What `Runner` takes.

    Raises:
        InvalidInputError: The service is another kind, or an option is out of range.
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
        recovery_run_config: RunConfig | None = None,
        **runner_options: Any,
    ) -> None:
        super().__init__(session_service=session_service, **runner_options)
        self._set_up(when_busy, lease_seconds, wait_seconds, max_attempts, shutdown_seconds, recovery_run_config)

    def _set_up(
        self,
        when_busy: str,
        lease_seconds: float,
        wait_seconds: float,
        max_attempts: int,
        shutdown_seconds: float,
        recovery_run_config: RunConfig | None,
    ) -> None:
        store = unprepared_store_of(cast(ColumnSessionService, self.session_service))
        if when_busy not in ("wait", "reject"):
            raise InvalidInputError('when_busy must be "wait" or "reject".')
        if not (0 < lease_seconds < math.inf and max_attempts >= 1 and wait_seconds >= 0 and shutdown_seconds >= 0):
            raise InvalidInputError(
                "lease_seconds and max_attempts must be positive, and wait_seconds and shutdown_seconds 0 or more."
            )
        store.database.end_stalled_transactions_after(lease_seconds)
        self._may_wait = when_busy == "wait"
        self._shutdown_seconds = shutdown_seconds
        self._recovery_run_config = recovery_run_config
        self._scheduler = Scheduler(
            store, self._resume, lease_seconds=lease_seconds, wait_seconds=wait_seconds, max_attempts=max_attempts
        )
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sweeper: asyncio.Task[None] | None = None
        self._recovering: set[tuple[SessionKey, int]] = set()
        self._slots: weakref.WeakKeyDictionary[Any, _RecoverySlots] = weakref.WeakKeyDictionary()
        if needs_a_resumable_app(self.agent) and not (
            self.resumability_config and self.resumability_config.is_resumable
        ):
            logger.warning(
                "ADK cannot resume the root agent %r, so a run that is cut off will fail. Give it an App with "
                "ResumabilityConfig(is_resumable=True).",
                self.agent.name,
            )

    async def run_async(  # type: ignore[override, unused-ignore]
        self,
        *,
        user_id: str,
        session_id: str,
        invocation_id: str | None = None,
        new_message: types.Content | None = None,
        abort_signal: asyncio.Event | None = None,
        **options: Any,
    ) -> AsyncGenerator[Event, None]:
        """Runs the agent in the session's turn. The run goes on if the caller stops listening.

        Args:
            user_id: The session's user.
            session_id: The session.
            invocation_id: The invocation to resume. If a finished run has done so already, nothing happens.
            new_message: The user's message, or their reply to an interrupt.
            abort_signal: Setting it cuts the run off for good.
            **options: What `Runner.run_async` takes besides, such as `state_delta` and `run_config`.

        Returns:
            The run's events, as they happen.

        Raises:
            SessionBusyError: Another run holds the session, and this one may not wait, or not any longer.
            ReplyRefusedError: The message answers an interrupt wrongly, or a second time.
            SchemaError: The table of runs is missing, and the service may not create it.
        """
        options |= {"user_id": user_id, "session_id": session_id, "invocation_id": invocation_id}
        options |= {"abort_signal": abort_signal} if abort_signal and _ADK_TAKES_ABORT_SIGNAL else {}
        stream = EventStream()
        work = functools.partial(_pump, super().run_async(new_message=new_message, **options), stream.put)
        brings_nothing = new_message is None and not options.get("state_delta")
        request = self._request(user_id, session_id, Kind.RUN)._replace(
            resumes=invocation_id if brings_nothing else None, replies=self._replies_in(new_message)
        )
        async with contextlib.aclosing(
            stream.until_done(self._start(request, work, stream.put, abort_signal))
        ) as events:
            async for event in events:
                yield event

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
        stream, caller_left = EventStream(), asyncio.Event()
        work = functools.partial(_pump, super().run_live(**arguments), stream.put)
        task = self._start(self._request(*ids, Kind.LIVE), work, stream.put, caller_left)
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
        work = functools.partial(super().rewind_async, user_id=user_id, session_id=session_id, **options)
        await asyncio.shield(self._start(self._request(user_id, session_id, Kind.REWIND), work, ignore))

    async def cancel(self, *, user_id: str, session_id: str) -> bool:
        """Cuts off the run that holds a session, for good. On another replica that takes up to a third of a lease.

        Args:
            user_id: The session's user.
            session_id: The session.

        Returns:
            Whether there was such a run.
        """
        return await self._scheduler.cancel(self._request(user_id, session_id, Kind.RUN).key)

    async def recover(self) -> list[RunInfo]:
        """Claims this app's abandoned runs and finishes them. A run that fails is logged, and stops no other.

        Returns:
            The runs that this call claimed, as they stand afterwards.

        Raises:
            EncryptionError: This process lacks a key. The run is left for one that has it.
        """
        recovered = await asyncio.shield(asyncio.gather(*await self._start_recoveries()))
        return [run for run in recovered if run]

    def keep_recovering(self, every_seconds: float | None = None) -> None:
        """Recovers abandoned runs in the background of the running event loop, until `close`.

        Args:
            every_seconds: The pause between two looks. By default a third of a lease.
        """

        async def sweep() -> None:
            while True:
                try:
                    await self._start_recoveries()
                except StoreError as error:
                    logger.warning("Abandoned runs could not be looked for: %s", error)
                await asyncio.sleep(random.uniform(0.5, 1) * (every_seconds or self._scheduler.lease_seconds / 3))

        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.get_running_loop().create_task(sweep())

    async def close(self) -> None:
        """Lets runs go on for `shutdown_seconds`, hands the rest back for recovery, and closes as `Runner` does."""
        loop = asyncio.get_running_loop()
        if self._sweeper and self._sweeper.get_loop() is loop:
            self._sweeper.cancel()
            await asyncio.wait([self._sweeper])
        if slots := self._slots.pop(loop, None):
            slots.closed = True
        if tasks := {task for task in list(self._tasks) if task.get_loop() is loop}:
            try:
                await asyncio.wait(tasks, timeout=self._shutdown_seconds)
            finally:
                for task in tasks:
                    task.cancel()
            await asyncio.wait(tasks)
        await super().close()  # type: ignore[no-untyped-call, unused-ignore]

    def _request(self, user_id: Any, session_id: Any, kind: Kind) -> RunRequest:
        key = SessionKey(self.app_name, user_id, session_id)
        if not key.is_storable:
            raise adk.SessionNotFoundError(f"Session not found: {session_id!r} of the user {user_id!r}.")
        return RunRequest(key, new_holder(), kind, self._scheduler.lease_seconds, self._may_wait)

    def _replies_in(self, message: types.Content | None) -> list[Document]:
        store = self._scheduler.store
        parts = [part for part in (message and message.parts) or () if part.function_response]
        content = {"parts": flatten(parts, store.codec.limits)} if parts and store.guards_replies else None
        return function_responses({"content": content})

    def _start(
        self, request: RunRequest, work: Work, emit: Emit, abort_signal: asyncio.Event | None = None
    ) -> "asyncio.Task[None]":
        # ADK acts on the signal only in `run_async`, and only in newer releases.
        adk_aborts = request.kind is Kind.RUN and _ADK_TAKES_ABORT_SIGNAL
        find_session = functools.partial(self._find_session, request.key)
        return self._detached(self._scheduler.run(Call(request, work, emit, find_session, abort_signal, adk_aborts)))

    def _detached(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(mark_as_seen)
        return task

    async def _find_session(self, key: SessionKey) -> None:
        if await self.session_service.get_session(**key._asdict()):
            return
        if not self.auto_create_session:
            raise adk.SessionNotFoundError(f"Session not found: {key.session_id}")
        with contextlib.suppress(adk.AlreadyExistsError):  # Two first messages at once.
            await self.session_service.create_session(
                app_name=key.app_name, user_id=key.user_id, session_id=key.session_id
            )

    async def _start_recoveries(self) -> "list[asyncio.Task[RunInfo | None]]":
        slots = self._slots.setdefault(asyncio.get_running_loop(), _RecoverySlots())

        async def recover(run: Row) -> RunInfo | None:
            async with slots.alone if run.attempts > 1 else slots.together:
                return None if slots.closed else await self._scheduler.recover(run)

        tasks = []
        for run in await self._scheduler.abandoned(self.app_name):
            if (name := (SessionKey.of(run), run.number)) not in self._recovering:
                self._recovering.add(name)
                tasks.append(self._detached(recover(run)))
                tasks[-1].add_done_callback(lambda _, name=name: self._recovering.discard(name))  # type: ignore[misc]
        return tasks

    async def _resume(self, key: SessionKey, invocation_id: str, emit: Emit) -> None:
        if events := await resumed(self, key, invocation_id, self._recovery_run_config):
            await _pump(events, emit)


class _RecoverySlots:
    """A run that was cut off twice may be what kills its host, so it takes no other such run down with it."""

    def __init__(self) -> None:
        self.together = asyncio.Semaphore(_RECOVERIES_AT_ONCE)
        self.alone = asyncio.Semaphore(1)
        self.closed = False


async def _pump(events: AsyncGenerator[Event, None], emit: Emit) -> None:
    async with contextlib.aclosing(events):
        async for event in events:
            emit(event)
