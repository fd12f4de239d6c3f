"""Makes a message to ADK's trigger routes count once: all its deliveries meet one run, in one session."""

import contextlib
import contextvars
import functools
import json
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI
from google.adk.events.event import Event
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from session_store import adk
from session_store.errors import DependencyError, RunFailedError
from session_store.runs.runner import DurableRunner
from session_store.storage.runs.run_rows import RunInfo, Status

# Stored sessions are found by the ids that are made from these two, so they never change.
_NAMESPACE = uuid.UUID("0d1c6a0e-5a55-4a0b-9a53-7d3f0f6e2b41")
_REQUEST_ID = "trigger"


def _of_pubsub(headers: Headers, body: dict[str, Any]) -> list[Any] | None:
    message = body.get("message") or {}
    message_id = message.get("messageId") or message.get("message_id")
    return ["pubsub", body.get("subscription"), message_id] if message_id else None


def _of_a_cloud_event(headers: Headers, body: dict[str, Any]) -> list[Any] | None:
    """With the headers, the body is the event's data. An `id` in it may be a file's, which many events share."""
    if headers.get("ce-id"):
        return ["eventarc", headers.get("ce-source"), headers["ce-id"]]
    return ["eventarc", body.get("source"), body["id"]] if body.get("id") else _of_pubsub(headers, body)


# Each gives what all deliveries of one message share, and no other message has. None if the sender gave no id.
_IDENTITY_BY_SOURCE: dict[str, Callable[[Headers, dict[str, Any]], list[Any] | None]] = {
    "pubsub": _of_pubsub,
    "eventarc": _of_a_cloud_event,
}


class _Push(NamedTuple):
    source: str
    headers: Headers
    # As far as the route has read it.
    body: list[bytes]

    def session_id(self) -> str | None:
        identity = _IDENTITY_BY_SOURCE[self.source](self.headers, json.loads(b"".join(self.body)))
        return str(uuid.uuid5(_NAMESPACE, json.dumps(identity))) if identity else None


_push: contextvars.ContextVar[_Push | None] = contextvars.ContextVar("session_store_push", default=None)


def count_once(server: Any, app: FastAPI) -> None:
    """For a server whose runners are durable."""
    if not server.trigger_sources:
        return
    if unknown := adk.trigger_sources(server) - _IDENTITY_BY_SOURCE.keys():
        raise DependencyError(
            f"A redelivery to ADK's {min(unknown)} trigger cannot be told from a new message, and would run again. "
            "Upgrade adk-session-store, or pass durable=False."
        )
    adk.on_trigger(_deliver)
    app.user_middleware.append(Middleware(_PushMiddleware))


class _PushMiddleware:
    """ADK does not pass a message's id on before 2.12, so this keeps the request."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        source = scope.get("path", "").rpartition("/trigger/")[2]
        if scope["type"] != "http" or source not in _IDENTITY_BY_SOURCE:
            return await self._app(scope, receive, send)
        push = _Push(source, Headers(scope=scope), [])

        async def receive_and_keep() -> Message:
            message = await receive()
            push.body.append(message.get("body", b""))
            return message

        token = _push.set(push)
        try:
            await self._app(scope, receive_and_keep, send)
        finally:
            _push.reset(token)


async def _deliver(trigger: adk.TriggerTry) -> Any:
    """The route acknowledges the message unless this raises."""
    if (push := _push.get()) is None:
        return await trigger.as_adk_would()  # Another server in this process, which is not durable.
    runner = await trigger.server.get_runner_async(trigger.app_name)
    ids = {"user_id": trigger.user_id, "session_id": push.session_id() or trigger.session_id}
    earlier = await runner.get_run(**ids)
    text = await _as_first_delivered(runner, ids, trigger.text) if earlier else trigger.text
    # A run that was given up may be what kills its host, so only an operator tries that again.
    failed = earlier if earlier and (earlier.number, earlier.status) == (1, Status.FAILED) else None
    run_async = functools.partial(_run_once, runner, failed)
    # Deliveries that only wait for a long run must not keep other messages out.
    run = functools.partial(trigger.with_other, ids["session_id"], text, run_async, takes_a_slot=earlier is failed)
    try:
        events = await run()
    except adk.AlreadyExistsError:  # Another delivery has just created the session.
        events = await run()
    ended = await runner.get_run(**ids, run=1)
    if ended is None or ended.status not in (Status.FINISHED, Status.CANCELLED):
        raise RunFailedError(f"The message's run is {ended.status if ended else 'gone'}, so it is not acknowledged.")
    return events


async def _as_first_delivered(runner: DurableRunner, ids: dict[str, Any], text: str) -> str:
    """The same JSON may come with its keys in another order, which must not count as another message."""
    session = await runner.session_service.get_session(app_name=runner.app_name, **ids)
    first = session.events[0].content if session and session.events else None
    stored = first.parts[0].text if first and first.parts else None
    with contextlib.suppress(ValueError):  # A plugin has replaced the message.
        if stored and json.loads(stored) == json.loads(text):
            return stored
    return text


async def _run_once(runner: DurableRunner, failed: RunInfo | None, **arguments: Any) -> AsyncGenerator[Event, None]:
    """Starts or joins the message's run. One that had `failed` before this try goes on from its step."""
    try:
        async for event in runner.run_async(**arguments, request_id=_REQUEST_ID):
            yield event
        return
    except RunFailedError:
        if failed is None:
            raise
    ids: dict[str, Any] = {"user_id": failed.user_id, "session_id": failed.session_id}
    if failed.invocation_id:
        # Unlike `retry`, this raises the run's own error, in which ADK looks for a rate limit.
        going_on = runner.run_async(**ids, invocation_id=failed.invocation_id)
    else:
        going_on = runner.follow(**ids, run=(await runner.retry(**ids)).number)
    async for event in going_on:
        yield event
