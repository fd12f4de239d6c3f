"""Runs one leg: the part of a conversation between two restarts, with a new process, service and Runner."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from google.adk.apps import App
from google.adk.events import Event
from google.adk.platform.time import set_time_provider
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from session_store.testing.processes.notes import Note, kill_this_process, write_note
from session_store.testing.support.comparing import as_plain
from session_store.testing.support.events import PlainEvent, message
from session_store.testing.support.probe import SessionIds
from session_store.testing.support.services import OpenService, opened_service
from session_store.testing.support.turns import parts_of, without_ids

ReplyValue = dict[str, Any] | Callable[[types.FunctionCall], dict[str, Any]]
"""The reply to an interrupt: a dict, or a module-level function that makes it from the interrupt's `FunctionCall`."""


@dataclasses.dataclass(frozen=True)
class Reply:
    """Replies to the open interrupt whose id is `to`, or by default to the first."""

    response: ReplyValue
    to: str | None = None


@dataclasses.dataclass(frozen=True)
class Resume:
    """Continues the last invocation with no message, as after a crash."""


@dataclasses.dataclass(frozen=True)
class Rewind:
    """Undoes the last invocation."""


Message = str | types.Content | Reply
Action = Message | Resume | Rewind


@dataclasses.dataclass(frozen=True)
class RunSetup:
    """What stays the same from leg to leg."""

    open_service: OpenService
    build: Callable[[], Any]
    """Returns an App, or its root agent."""
    key: SessionIds
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    make_runner: Callable[..., Runner] = Runner


class TurnStarted(Note):
    """The client is about to take its next action."""


@dataclasses.dataclass(frozen=True)
class EventAppended(Note):
    event: PlainEvent


@dataclasses.dataclass(frozen=True)
class FinalState(Note):
    """The session's state as it loads at the end of the leg. Empty if the session is not found."""

    state: dict[str, Any]


def open_interrupts(history: Sequence[PlainEvent]) -> list[types.FunctionCall]:
    """Unanswered long-running calls, ordered by node because parallel branches interrupt in any order."""
    waiting: dict[str, types.FunctionCall] = {}
    node_paths: dict[str | None, str] = {}
    for event in history:
        for call in parts_of(event, "function_call"):
            if call["id"] in (event["long_running_tool_ids"] or ()):
                waiting[call["id"]] = types.FunctionCall(id=call["id"], name=call["name"], args=call["args"])
                node_paths[call["id"]] = event["node_info"]["path"] or event["branch"] or ""
        if event["author"] == "user":
            for response in parts_of(event, "function_response"):
                waiting.pop(response["id"], None)
    return sorted(waiting.values(), key=lambda interrupt: without_ids(node_paths[interrupt.id]))


def _reply_message(reply: Reply, history: Sequence[PlainEvent]) -> types.Content:
    interrupt = next((interrupt for interrupt in open_interrupts(history) if reply.to in (None, interrupt.id)), None)
    if interrupt is None:
        raise LookupError("there is a reply to send, but the run is not waiting for one")
    response = reply.response(interrupt) if callable(reply.response) else reply.response
    part = types.Part(function_response=types.FunctionResponse(id=interrupt.id, name=interrupt.name, response=response))
    return types.Content(role="user", parts=[part])


def message_for(action: Message, history: Sequence[PlainEvent]) -> types.Content:
    if isinstance(action, Reply):
        return _reply_message(action, history)
    return message(action, "user") if isinstance(action, str) else action


async def _send(runner: Runner, key: SessionIds, action: Action, history: Sequence[PlainEvent]) -> None:
    arguments: dict[str, Any] = {"user_id": key["user_id"], "session_id": key["session_id"]}
    if isinstance(action, Rewind):
        await runner.rewind_async(**arguments, rewind_before_invocation_id=history[-1]["invocation_id"])
        return
    if isinstance(action, Resume):
        arguments["invocation_id"] = history[-1]["invocation_id"]
    else:
        arguments["new_message"] = message_for(action, history)
    async for _ in runner.run_async(**arguments):
        pass


def _record_appends(service: BaseSessionService, history: list[PlainEvent]) -> None:
    """Records each event that the Runner appends, to compare later with what the service loads."""
    append_event = service.append_event

    async def watched(session: Session, event: Event) -> Event:
        sent = as_plain(event)
        stored = await append_event(session=session, event=event)
        if not event.partial:
            delta = sent["actions"]["state_delta"]
            sent["actions"]["state_delta"] = {k: v for k, v in delta.items() if not k.startswith("temp:")}
            history.append(sent)
            write_note(EventAppended(sent))
        return stored

    service.append_event = watched  # type: ignore[method-assign]


async def run_leg(
    setup: RunSetup,
    actions: Sequence[Action],
    history: list[PlainEvent],
    clock: Callable[[], float] = time.time,
    killed: bool = False,
) -> None:
    """Runs in a new process. `history` has the events of earlier legs, and is only used to build the next action."""
    set_time_provider(clock)
    root, name = setup.build(), setup.key["app_name"]
    app = root.model_copy(update={"name": name}) if isinstance(root, App) else App(name=name, root_agent=root)
    async with opened_service(setup.open_service) as service:
        if not history:
            await service.create_session(**setup.key, state=setup.state)
        _record_appends(service, history)
        runner = setup.make_runner(app=app, session_service=service)
        for action in actions:
            write_note(TurnStarted())
            await _send(runner, setup.key, action, history)
        if killed:
            kill_this_process()
        await runner.close()  # type: ignore[no-untyped-call, unused-ignore]
        session = await service.get_session(**setup.key)
        write_note(FinalState(as_plain(session.state) if session else {}))
