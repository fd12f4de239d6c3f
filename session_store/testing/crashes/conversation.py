"""What one process of the sweep does: it recovers what the one before it left, and goes on with the conversation."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.run_config import RunConfig
from google.adk.apps import App

from session_store import ColumnSessionService, DurableRunner
from session_store.errors import StoreError
from session_store.events.hydrate import build_event
from session_store.operations import RunInfo, list_runs
from session_store.testing.crashes.steering import Course
from session_store.testing.crashes.trail import CrashPoint, Stored, TurnFailed, TurnSent
from session_store.testing.crashes.watching import Watcher, end_leases
from session_store.testing.processes.notes import write_note
from session_store.testing.restarts.legs import Message, Reply, ReplyValue, message_for, open_interrupts
from session_store.testing.support.comparing import as_plain
from session_store.testing.support.probe import USER, SessionIds
from session_store.testing.support.services import KitUsageError, OpenService, describe_error, opened_service

_SESSION = "session"
_MOST_ANSWERS = 200
# No lease is waited for. But code that does not fit its journal is given a third of one to reach the next step.
_LEASE_SECONDS = 15


@dataclasses.dataclass(frozen=True)
class Conversation:
    open_service: OpenService
    # Returns an App, or its root agent.
    build: Callable[[], Any]
    actions: Sequence[Message]
    answer: ReplyValue | None = None
    state: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    run_config: RunConfig | None = None
    runner_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@functools.cache
def warm_up() -> None:
    """Before a fork. A first runner tries out ADK, which would cost each process as much as its whole conversation."""
    with contextlib.suppress(StoreError):  # Each process then reports it.
        service = ColumnSessionService("sqlite://", encryption_keys=[])
        DurableRunner(app_name="warm_up", agent=BaseAgent(name="agent"), session_service=service)
        build_event({"author": "agent"})


async def converse(
    conversation: Conversation, app: str, sent: list[TurnSent], fatal: CrashPoint | None, course: Course | None
) -> None:
    """`sent` has the turns of earlier processes. Each is stored as a run before its first crash point."""
    Watcher(app, fatal, course)
    root = conversation.build()
    async with opened_service(conversation.open_service) as service:
        if not isinstance(service, ColumnSessionService):
            raise KitUsageError(f"only a ColumnSessionService recovers runs, and this is a {type(service).__name__}")
        runner = DurableRunner(
            app=root.model_copy(update={"name": app}) if isinstance(root, App) else App(name=app, root_agent=root),
            session_service=service,
            **{"lease_seconds": _LEASE_SECONDS, "max_attempts": 100, **conversation.runner_options},
        )
        key: SessionIds = {"app_name": app, "user_id": USER, "session_id": _SESSION}
        stop_reason = None
        if sent:
            await end_leases(service, **key)
            stop_reason = next((run.error for run in await runner.recover() if _was_stopped(run)), None)
        else:
            await service.create_session(**key, state=dict(conversation.state))
        listed = list(conversation.actions[sum(turn.is_listed for turn in sent) :])
        for _ in range(len(listed) + _MOST_ANSWERS):
            session = await service.get_session(**key)
            assert session
            events = as_plain(session.events)
            is_asked = conversation.answer is not None and bool(open_interrupts(events))
            if stop_reason or not (listed or is_asked):
                break
            action = Reply(conversation.answer or {}) if is_asked else listed.pop(0)
            turn = {"new_message": message_for(action, events), "run_config": conversation.run_config}
            write_note(TurnSent(is_listed=not is_asked))
            await _take_turn(runner, turn)
        else:
            raise KitUsageError(f"the agent still asks after {_MOST_ANSWERS} answers")
        await runner.close()
        runs = (await list_runs(service, **key, limit=10_000)).items
        ends = [(run.status, run.error) for run in reversed(runs)]
        write_note(Stored(events, as_plain(session.state), ends, stop_reason))


def _was_stopped(run: RunInfo) -> bool:
    """A run's row has the reason why it was stopped, or else only the class of its own error."""
    return run.status != "finished" and " " in (run.error or "")


async def _take_turn(runner: DurableRunner, turn: dict[str, Any]) -> None:
    try:
        async for _ in runner.run_async(user_id=USER, session_id=_SESSION, **turn):
            pass
    except StoreError:
        raise
    except Exception as error:
        write_note(TurnFailed(describe_error(error)))
