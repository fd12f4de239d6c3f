"""Steps into the trigger routes of ADK's server, which have no public hook."""

import contextlib
import copy
import functools
import importlib
import types
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from google.adk.sessions.in_memory_session_service import InMemorySessionService

from session_store.adk.probes import expect, probe, run_apart

RunAsync = Callable[..., AsyncGenerator[Any, None]]


class TriggerTry:
    """One try of a trigger route at running the agent. After a rate limit, ADK makes another with the same values."""

    def __init__(self, adks_way: Callable[..., Awaitable[Any]], router: Any, arguments: dict[str, Any]) -> None:
        self._adks_way, self._router, self._arguments = adks_way, router, arguments
        self.server = router._server
        self.app_name, self.user_id = arguments["app_name"], arguments["user_id"]
        # ADK draws a new session id for each HTTP request.
        self.session_id, self.text = arguments["session_id"], arguments["message_text"]

    async def as_adk_would(self) -> Any:
        return await self._adks_way(self._router, **self._arguments)

    async def with_other(self, session_id: str, text: str, run_async: RunAsync, *, takes_a_slot: bool) -> Any:
        """ADK still creates the session and the `RunConfig`. Its slots limit how many triggers run at once."""

        async def get_runner_async(app_name: str) -> Any:
            return types.SimpleNamespace(run_async=run_async)

        router = copy.copy(self._router)
        router._server = copy.copy(self.server)
        router._server.get_runner_async = get_runner_async
        if not takes_a_slot:
            router._semaphore = contextlib.nullcontext()
        return await self._adks_way(router, **self._arguments | {"session_id": session_id, "message_text": text})


def on_trigger(handle: Callable[[TriggerTry], Awaitable[Any]]) -> None:
    """From now on, each try of a trigger route goes to `handle`."""
    router_class, adks_way = _router()
    router_class._run_agent = _handled(adks_way, handle)


def trigger_sources(server: Any) -> set[str]:
    """The names of the trigger routes that the server has."""
    return set(server.trigger_sources).intersection(_router()[0].VALID_TRIGGER_SOURCES)


def _handled(adks_way: Any, handle: Callable[[TriggerTry], Awaitable[Any]]) -> Any:
    @functools.wraps(adks_way)
    async def run_agent(router: Any, **arguments: Any) -> Any:
        return await handle(TriggerTry(adks_way, router, arguments))

    return run_agent


@probe("how its triggers run an agent", ", or pass durable=False")
def _router() -> tuple[Any, Any]:
    """The router's class, and its own `_run_agent`. A real push to each route must reach a runner of our choice."""
    import httpx
    from fastapi import FastAPI

    router_class, seen = importlib.import_module("google.adk.cli.trigger_routes").TriggerRouter, []

    async def run_async(*, session_id: str, new_message: Any, **others: Any) -> AsyncGenerator[Any, None]:
        seen.append((session_id, new_message.parts[0].text))
        yield None

    async def push() -> None:
        app, server = FastAPI(), types.SimpleNamespace(session_service=InMemorySessionService())
        run_agent = _handled(router_class._run_agent, lambda it: it.with_other("s", "t", run_async, takes_a_slot=False))
        trial_class = type("Trial", (router_class,), {"_run_agent": run_agent})
        trial_class(server, trigger_sources=["pubsub", "eventarc"], max_concurrent=0).register(app)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://probe") as client:
            for source in ("pubsub", "eventarc"):
                await client.post(f"/apps/probe/trigger/{source}", json={"message": {}})

    run_apart(push())
    expect(seen == [("s", "t")] * 2, "its routes do not go through TriggerRouter._run_agent")
    return router_class, router_class._run_agent
