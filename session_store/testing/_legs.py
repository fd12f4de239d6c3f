"""One leg of a conversation: a new service, a new Runner, and what a client sends to it."""

import asyncio
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.events import Event
from google.adk.platform.time import set_time_provider
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, InMemorySessionService, Session
from google.adk.workflow import START, Workflow
from google.genai import types

from session_store.testing._checks import USER, SessionKey, message
from session_store.testing._losses import PlainEvent
from session_store.testing._services import OpenService, opened
from session_store.testing._stub_model import StubModel
from session_store.testing._values import plain
from session_store.testing._worker import die, record

Response = dict[str, Any] | Callable[[types.FunctionCall], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Answer:
    """Replies to the open pause with this id, or else to the first."""

    response: Response
    to: str | None = None


@dataclasses.dataclass(frozen=True)
class Resume:
    """Continues the last invocation with no message, as after a crash."""


@dataclasses.dataclass(frozen=True)
class Rewind:
    """Undoes the last invocation."""


Action = str | types.Content | Answer | Resume | Rewind


@dataclasses.dataclass(frozen=True)
class Stage:
    """What stays the same from leg to leg."""

    open_service: OpenService
    build: Callable[[], Any]
    """Returns an App, or its root agent."""
    key: SessionKey
    state: dict[str, Any] = dataclasses.field(default_factory=dict)


def parts_of(event: PlainEvent, kind: str) -> list[Any]:
    return [part[kind] for part in (event["content"] or {}).get("parts") or [] if part[kind] is not None]


def open_pauses(history: Sequence[PlainEvent]) -> list[types.FunctionCall]:
    """Unanswered long-running calls, ordered by node because parallel branches pause in any order."""
    waiting: dict[str, tuple[str, types.FunctionCall]] = {}
    for event in history:
        for call in parts_of(event, "function_call"):
            if call["id"] in (event["long_running_tool_ids"] or ()):
                pause = types.FunctionCall(id=call["id"], name=call["name"], args=call["args"])
                waiting[call["id"]] = event["node_info"]["path"], pause
        if event["author"] == "user":
            for response in parts_of(event, "function_response"):
                waiting.pop(response["id"], None)
    return [pause for _, pause in sorted(waiting.values(), key=lambda entry: entry[0])]


def last_result(history: Sequence[PlainEvent]) -> Any:
    """The last output, or the last text, that did not come from the user."""
    for event in reversed(history):
        if event["output"] is not None:
            return event["output"]
        if event["author"] != "user" and (text := "".join(parts_of(event, "text"))):
            return text
    return None


def _reply(answer: Answer, history: Sequence[PlainEvent]) -> types.Content:
    pause = next((pause for pause in open_pauses(history) if answer.to in (None, pause.id)), None)
    if pause is None:
        raise LookupError("there is a reply to send, but the run is not waiting for one")
    response = answer.response(pause) if callable(answer.response) else answer.response
    part = types.Part(function_response=types.FunctionResponse(id=pause.id, name=pause.name, response=response))
    return types.Content(role="user", parts=[part])


async def _send(runner: Runner, key: SessionKey, action: Action, history: Sequence[PlainEvent]) -> None:
    where: dict[str, Any] = {"user_id": key["user_id"], "session_id": key["session_id"]}
    if isinstance(action, Rewind):
        await runner.rewind_async(**where, rewind_before_invocation_id=history[-1]["invocation_id"])
        return
    if isinstance(action, Resume):
        where["invocation_id"] = history[-1]["invocation_id"]
    elif isinstance(action, Answer):
        where["new_message"] = _reply(action, history)
    else:
        where["new_message"] = message(action, "user") if isinstance(action, str) else action
    async for _ in runner.run_async(**where):
        pass


def _watch_appends(service: BaseSessionService, history: list[PlainEvent]) -> None:
    """Keeps what the Runner hands over, to compare with what the service gives back."""
    append_event = service.append_event

    async def watched(session: Session, event: Event) -> Event:
        sent = plain(event)
        stored = await append_event(session=session, event=event)
        if not event.partial:
            delta = sent["actions"]["state_delta"]
            sent["actions"]["state_delta"] = {k: v for k, v in delta.items() if not k.startswith("temp:")}
            history.append(sent)
            record("event", sent)
        return stored

    service.append_event = watched  # type: ignore[method-assign]


async def play(
    stage: Stage,
    actions: Sequence[Action],
    history: list[PlainEvent],
    clock: Callable[[], float] = time.time,
    killed: bool = False,
) -> None:
    """Runs in a new process. `history` is the client's memory of earlier legs; the Runner never sees it."""
    set_time_provider(clock)
    root, name = stage.build(), stage.key["app_name"]
    app = root.model_copy(update={"name": name}) if isinstance(root, App) else App(name=name, root_agent=root)
    async with opened(stage.open_service) as service:
        if not history:
            await service.create_session(**stage.key, state=stage.state)
        _watch_appends(service, history)
        runner = Runner(app=app, session_service=service)
        for action in actions:
            record("turn")
            await _send(runner, stage.key, action, history)
        if killed:
            die()
        await runner.close()  # type: ignore[no-untyped-call, unused-ignore]
        session = await service.get_session(**stage.key)
        record("state", session and plain(session.state))


def warm_up() -> None:
    """ADK imports modules and builds schemas on first use. Doing so before a fork saves each leg a second."""

    def lookup() -> str:
        return "found"

    async def run() -> None:
        agent = LlmAgent(name="agent", model=StubModel(calls={"lookup": {}}), tools=[lookup])
        app = App(name="warm_up", root_agent=Workflow(name="flow", edges=[(START, agent)]))
        runner = Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)
        await _send(runner, {"app_name": app.name, "user_id": USER, "session_id": "session"}, "hello", [])

    asyncio.run(run())
