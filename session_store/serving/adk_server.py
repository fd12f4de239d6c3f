"""What `register` adds to ADK's own server: statuses for refusals, durable runners, their routes, and recovery."""

import asyncio
import contextlib
import functools
import inspect
import logging
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, HTTPException
from google.adk.agents.run_config import RunConfig
from google.adk.events.event import Event
from google.adk.runners import Runner
from google.adk.workflow import Workflow
from starlette.middleware import Middleware

from session_store import adk
from session_store.errors import DependencyError, InvalidInputError, StoreError
from session_store.runs.options import RunOptions
from session_store.runs.runner import DurableRunner
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.serving import run_routes
from session_store.serving.adk_requests import ExchangeMiddleware, reporting_refusals, take_exchange
from session_store.serving.triggers import count_once
from session_store.storage import tables
from session_store.storage.runs import run_rows

logger = logging.getLogger("session_store")
_DEFAULT_BY_OPTION = {
    name: parameter.default
    for name, parameter in inspect.signature(DurableRunner).parameters.items()
    if parameter.default is not parameter.empty
}
_APPS_WITH_UNFINISHED_RUNS = (
    sa.select(tables.runs.c.app_name)
    .where(sa.or_(*(tables.runs.c.status == status.value for status in run_rows.UNFINISHED)))
    .distinct()
)
_journal = tables.journal.c
_COMING = sa.select(_journal.app_name).where(_journal.app_name > sa.bindparam("after"), _journal.due_time.is_not(None))
_NEXT_APP_WITH_DEADLINES = _COMING.order_by(_journal.app_name).limit(sa.literal_column("1"))


def extend(server: Any, app: FastAPI, *, durable: bool | Mapping[str, Any]) -> None:
    # The last is the innermost, so ADK's own middleware still adds its CORS headers to a refusal.
    app.user_middleware.append(Middleware(ExchangeMiddleware))
    if durable is False:
        adk.on_server_runner(server, _with_statuses)
        return
    options = _checked(durable, server.session_service)
    adk.on_server_runner(server, functools.partial(_made_durable, options))
    limit = getattr(server, "max_llm_calls", None)
    run_config = RunConfig() if limit is None else RunConfig(max_llm_calls=limit)
    app.include_router(run_routes.routes(functools.partial(_runner_of, server), run_config))
    count_once(server, app)
    adks_lifespan = app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[Any]:
        # ADK's lifespan closes the runners. No new one may be made after that, and they need the service until then.
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(server.session_service.close)
            state = await stack.enter_async_context(adks_lifespan(app))
            loading = asyncio.create_task(_keep_loading_apps(server, options["lease_seconds"] / 3))
            stack.push_async_callback(asyncio.wait, [loading])
            stack.callback(loading.cancel)
            yield state

    app.router.lifespan_context = lifespan


def _checked(durable: object, service: ColumnSessionService) -> dict[str, Any]:
    given = {} if durable is True else durable
    if not isinstance(given, Mapping) or given.keys() - _DEFAULT_BY_OPTION.keys():
        raise InvalidInputError(f"durable must be True, False or a dict of {', '.join(_DEFAULT_BY_OPTION)}.")
    # Runners are made on demand, and a bad value should stop the start rather than fail each request.
    DurableRunner(app_name="trial", node=Workflow(name="trial"), session_service=service, **given)
    return {**_DEFAULT_BY_OPTION, **given}


async def _runner_of(server: Any, app_name: str) -> Any:
    try:
        runner = await server.get_runner_async(app_name)
    except (ValueError, HTTPException) as error:  # Early releases raise the former for an unknown app.
        if getattr(error, "status_code", 404) != 404:
            raise
        logger.warning("The app %r was asked for, and not found: %s", app_name, error)
        return None
    server.current_app_name_ref.value = app_name  # The app that --reload_agents reloads.
    return runner


def _with_statuses(runner: Any) -> Any:
    """A plain runner refuses only replies, so the stream of any other message starts at once."""
    run_async = runner.run_async

    @functools.wraps(run_async)
    def reporting(**arguments: Any) -> AsyncGenerator[Event, None]:
        parts = getattr(arguments.get("new_message"), "parts", None) or ()
        is_reply = any(part.function_response for part in parts)
        return reporting_refusals(run_async(**arguments), take_exchange(), expected=is_reply)

    runner.run_async = reporting
    return runner


def _made_durable(options: dict[str, Any], runner: Runner) -> Runner:
    """Changes the class of ADK's own runner, which so keeps whatever the server has given it."""
    if type(runner) is not Runner:
        raise DependencyError(
            f"ADK's server makes a {type(runner).__name__}, whose behaviour a durable runner would lose. "
            "Upgrade adk-session-store, or pass durable=False."
        )
    runner.__class__ = _ServedRunner
    assert isinstance(runner, _ServedRunner)
    runner.take_turns(**options)
    runner.keep_recovering()
    return runner


class _ServedRunner(DurableRunner):
    def take_turns(self, **options: Any) -> None:
        self._set_up(RunOptions(**options))

    async def run_async(  # type: ignore[override, unused-ignore]
        self, *, abort_signal: asyncio.Event | None = None, **arguments: Any
    ) -> AsyncGenerator[Event, None]:
        """ADK's server sets the signal for a rewind, and for a disconnect. Only then does it cancel the caller too."""
        caller, exchange = asyncio.current_task(), take_exchange()
        own_signal = exchange.abort_signal if exchange else asyncio.Event()

        async def forward() -> None:
            if abort_signal and await abort_signal.wait() and caller and not caller.cancelling():
                own_signal.set()

        if exchange and (request_id := exchange.request_id()):
            arguments["request_id"] = request_id
        forwarding = asyncio.create_task(forward())
        run = super().run_async(abort_signal=own_signal, **arguments)
        try:
            async with contextlib.aclosing(reporting_refusals(run, exchange, expected=True)) as events:
                async for event in events:
                    yield event
        finally:
            forwarding.cancel()


async def _keep_loading_apps(server: Any, every_seconds: float) -> None:
    """ADK makes an app's runner at its first request. An app with unfinished runs or with deadlines needs one now."""
    store, logged = unprepared_store_of(server.session_service), set()
    while True:
        try:
            await store.prepare()
            names = {row.app_name for row in await store.database.query(_APPS_WITH_UNFINISHED_RUNS, {})}
            after = ""
            while found := await store.database.query(_NEXT_APP_WITH_DEADLINES, {"after": after}):
                names.add(after := found[0].app_name)
            # Other servers may keep their apps in the same database.
            served = names and _served_among(names, server.agent_loader)
        except (StoreError, OSError) as error:
            logger.warning("Apps with unfinished runs could not be looked for: %s", error)
            served = set()
        for name in served:
            try:
                await server.get_runner_async(name)
            except Exception:
                if name not in logged:
                    logger.exception("The app %r cannot be loaded, so this server does not recover its runs.", name)
                logged.add(name)
        await asyncio.sleep(every_seconds)


def _served_among(names: set[str], loader: Any) -> set[str]:
    """ADK also serves agents that it does not list: `NAME.py`, and under `adk web` `FOLDER/NAME.py` or a package."""
    folder = None if getattr(loader, "is_single_agent", False) else getattr(loader, "agents_dir", None)

    def is_in_the_folder(name: str) -> bool:
        parts = name.split(".")
        if folder is None or not all(re.fullmatch(r"\w+", part) for part in parts):
            return False
        path = Path(folder, *parts)
        # Not `Path.is_file`, which raises for a name that is too long.
        return os.path.isfile(f"{path}.py") or os.path.isfile(path / "__init__.py")

    return names.intersection(loader.list_agents()) | set(filter(is_in_the_folder, names))
