"""One message of a task. ADK's own executor turns the events of its run into those of the task, on any replica."""

import asyncio
import contextlib
import copy
import logging
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from a2a.server.agent_execution import RequestContext
from a2a.server.context import ServerCallContext
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import Task, TaskArtifactUpdateEvent, TaskStatusUpdateEvent
from google.adk.events.event import Event

from session_store import adk
from session_store.errors import (
    DatabaseError,
    InvalidInputError,
    ReplyRefusedError,
    RunFailedError,
    SessionBusyError,
    StoreError,
)
from session_store.runs.runner import DurableRunner, start_for_a_caller
from session_store.serving.a2a import notes, sdk, ties
from session_store.serving.a2a.ties import Tie
from session_store.storage.runs.run_rows import RunInfo, Status

logger = logging.getLogger("session_store")
_UNFINISHED = (Status.WAITING, Status.RUNNING, Status.ABANDONED)


class _Leave(BaseException):
    """Gets past ADK's executor, which would mark the task as failed. Its cause, if it has one, is for the client."""


class TaskTurn:
    """It is the executor's event queue. `tell` gets each event after the task's store has."""

    def __init__(
        self, runner: DurableRunner, options: dict[str, Any], call_context: Any, tell: Callable[[Any], None]
    ) -> None:
        self._runner, self._call_context, self._tell = runner, call_context or ServerCallContext(), tell
        self._executor, self._store = options["agent_executor"], options["task_store"]
        self._push_sender = options.get("push_sender")
        # Events wait here until it is known that the message is taken.
        self._held: list[Any] | None = []
        self._saves_progress = False
        self._ended: RunInfo | None = None

    async def take(self, context: Any, request_id: str, stored: Any) -> None:
        """Starts the message's run, or joins the one that it has, and returns when the task has that run's end."""
        earlier = Tie.of(stored)
        is_repeat = earlier is not None and request_id in earlier.request_ids
        before = None if is_repeat else stored

        async def run_async(*, abort_signal: object = None, **arguments: Any) -> AsyncGenerator[Event, None]:
            # The signal is also set when the server stops, and that must not cancel the run.
            try:
                if earlier and earlier.ids != {name: arguments[name] for name in earlier.ids}:
                    raise InvalidInputError("The task belongs to another user or session.")
                if is_repeat:
                    raise _Leave
                tie = await self._start(context, request_id, before, arguments)
            except Exception as error:
                raise _Leave from error
            async for event in self._events_of(tie):
                yield event

        context.current_task = copy.deepcopy(before)
        await self._begin(context.task_id, before)
        # A repeat comes this far too, so that the user's interceptors can turn it down.
        if await self._execute(context, run_async):
            await self._release()  # ADK has answered without a run, if anything is still held.
        else:
            await self.rejoin(await ties.load(self._store, context.task_id, self._call_context))

    async def rejoin(self, task: Any) -> None:
        """Tells the task, and then what its run adds, from the run's start to its end."""
        tie, self._held = Tie.of(task), None
        if not (tie and ties.awaits_its_run(task)):
            return self._tell(task)
        task = tie.beginning_of(task)
        await self._begin(task.id, task)
        self._tell(copy.deepcopy(task))
        if await run_of(self._runner, tie) is None:  # ADK's executor would create the session again.
            return await self._add(sdk.last_update(task, sdk.FAILED, "The task's session has been deleted."))
        context = RequestContext(
            call_context=self._call_context.model_copy(update={"requested_extensions": set(tie.extensions)}),
            request=sdk.request_with(copy.deepcopy(task.history[-1])),
            task_id=task.id,
            context_id=task.context_id,
            task=task,
        )
        await self._execute(context, lambda **_: self._events_of(tie), tie.ids)

    async def _execute(self, context: Any, run_async: Any, ids: dict[str, str] | None = None) -> bool:
        """False if the message has a run already."""
        runner = copy.copy(self._runner)
        runner.session_service = _for_the_executor(runner.session_service)
        try:
            await adk.a2a_executor_with(self._executor, runner, run_async, ids).execute(context, self)
        except _Leave as leave:
            if leave.__cause__:
                raise _for_the_client(leave.__cause__) from leave.__cause__
            return False
        return True

    async def _begin(self, task_id: str, task: Any) -> None:
        self._draft = ties.manager(InMemoryTaskStore(), task_id, self._call_context)
        if task:
            await self._draft.save_task_event(copy.deepcopy(task))

    async def _start(self, context: Any, request_id: str, before: Any, arguments: dict[str, Any]) -> Tie:
        """The run does no work until its task is stored, so that a crash in a tool finds that."""
        may_begin, earlier = asyncio.Event(), Tie.of(before)
        history = [*(before.history or ()), *sdk.status_message(before)] if before else []
        draft = Task(
            id=context.task_id,
            context_id=context.context_id,
            status=sdk.status(sdk.WORKING),
            history=[*history, context.message],
            artifacts=before and before.artifacts,
            metadata=before and before.metadata,
        )
        try:
            run = await start_for_a_caller(self._runner, may_begin, request_id=request_id, **arguments)
            tie = Tie(
                *(run.app_name, run.user_id, run.session_id, run.number, run.create_time),
                request_ids=[*(earlier.request_ids if earlier else ()), request_id],
                history=len(draft.history),
                artifacts=len(draft.artifacts or ()),
                extensions=sorted(self._call_context.requested_extensions),
            )
            task = tie.beginning_of(draft)
            await notes.write(self._runner, run, task.id, self._call_context)
            if not await ties.save(self._store, task, self._call_context):
                raise _Leave  # The same message, on another replica, has got further.
        finally:
            may_begin.set()
        await self._begin(task.id, task)
        self._saves_progress = True
        # The task has its first message already, and is past being submitted.
        for event in self._held or ():
            if isinstance(event, Task) or event.status.state != sdk.WORKING:
                self._tell(event)
            else:
                await self._add(event)
        self._held = None
        return tie

    async def _release(self) -> None:
        held, self._held = self._held, None
        for event in held or ():
            await self._add(event)

    async def _events_of(self, tie: Tie) -> AsyncGenerator[Event, None]:
        """Those that `run_async` would have given. Then it raises if the run has failed."""
        last = None
        try:
            while True:
                async with contextlib.aclosing(self._runner.follow(**tie.ids, run=tie.run, after=last)) as events:
                    async for event in events:
                        last = event.id
                        if event.author != "user" or event.node_info.path:
                            yield event
                run = await run_of(self._runner, tie)
                if run is None or run.status not in _UNFINISHED:  # Or else it has been retried just now.
                    break
        except Exception as error:
            raise _Leave from error
        self._ended = run
        if run is None:
            raise RunFailedError("The task's session has been deleted.")
        if run.status in (Status.FAILED, Status.GIVEN_UP):
            raise RunFailedError(f"Run {run.number} is {run.status}: {run.error}.")

    async def enqueue_event(self, event: Any) -> None:
        if self._held is not None:
            return self._held.append(event)
        if self._ended and self._ended.status == Status.CANCELLED:
            if isinstance(event, TaskArtifactUpdateEvent):
                return  # ADK takes what was said last for the result.
            event = sdk.last_update(await self._draft.get_task(), sdk.CANCELED)
        elif self._ended and isinstance(event, TaskStatusUpdateEvent) and event.status.state in sdk.UNDER_WAY:
            event.status.state = sdk.COMPLETED  # Early releases of ADK leave a task so if its run has said nothing.
        try:
            await self._add(event)
        except Exception as error:
            raise _Leave from error

    async def _add(self, event: Any) -> None:
        await self._draft.process(copy.deepcopy(event))
        task = await self._draft.get_task()
        if self._saves_progress or task.status.state not in sdk.UNDER_WAY:
            is_saved = await ties.save(self._store, task, self._call_context)
            if is_saved and self._push_sender:
                await self._push(task, event)
        self._tell(event)

    async def _push(self, task: Any, event: Any) -> None:
        try:
            await sdk.push(self._push_sender, task, event)
        except Exception:
            logger.exception("A push notification for the task %s has failed.", task.id)


def _for_the_executor(service: Any) -> Any:
    """A task must not fail because the database is away, or because its message has come to two replicas at once."""

    async def get_session(**arguments: Any) -> Any:
        try:
            return await service.get_session(**arguments)
        except DatabaseError as error:
            raise _Leave from error

    async def create_session(*, state: Any = None, **ids: Any) -> Any:
        try:
            return await service.create_session(state=state, **ids)
        except adk.AlreadyExistsError:
            return await get_session(**ids)
        except DatabaseError as error:
            raise _Leave from error

    patient = copy.copy(service)
    patient.get_session, patient.create_session = get_session, create_session
    return patient


async def run_of(runner: DurableRunner, tie: Tie) -> RunInfo | None:
    with errors_for_the_client():
        run = await runner.get_run(**tie.ids, run=tie.run)
    return run if run and run.create_time == tie.run_time else None


async def has_ended(runner: DurableRunner, tie: Tie) -> bool:
    run = await run_of(runner, tie)
    return run is None or run.status not in _UNFINISHED


@contextlib.contextmanager
def errors_for_the_client() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise _for_the_client(error) from error


def _for_the_client(error: BaseException) -> Exception:
    """The SDK would send the text of any error, with the database's host in it."""
    if isinstance(error, InvalidInputError | ReplyRefusedError):
        return sdk.error("InvalidParamsError", str(error))
    if isinstance(error, SessionBusyError):
        return sdk.error("InternalError", str(error))
    logger.error("An A2A request has failed.", exc_info=error)
    return sdk.error("InternalError", "The task could not be read or stored. Send the same request again.")
