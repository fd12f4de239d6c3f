"""Extends the server behind `adk api_server` and `adk web`, which has no public hook."""

import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from google.adk.agents.base_agent import BaseAgent
from google.adk.sessions.in_memory_session_service import InMemorySessionService

from session_store.adk.probes import expect, probe, run_apart

_SERVER_MODULE = "google.adk.cli.api_server"


def server_is_imported() -> bool:
    return _SERVER_MODULE in sys.modules


def on_server_app(extend: Callable[[Any, Any], None]) -> None:
    """From now on, ADK's server calls `extend(server, app)` with each FastAPI app that it builds."""
    server_class, build_app = _server()

    @functools.wraps(build_app)
    def build_and_extend(server: Any, *arguments: Any, **options: Any) -> Any:
        app = build_app(server, *arguments, **options)
        extend(server, app)
        return app

    server_class.get_fast_api_app = build_and_extend


def on_server_runner(server: Any, replace: Callable[[Any], Any]) -> None:
    """From now on, this server uses `replace(runner)` in place of each runner that it makes."""
    create = server._create_runner
    server._create_runner = lambda *arguments, **options: replace(create(*arguments, **options))


@probe("how its server makes runners", ", or pass durable=False")
def _server() -> tuple[Any, Callable[..., Any]]:
    """The server's class, and its own `get_fast_api_app`."""
    server_class, replaced = importlib.import_module(_SERVER_MODULE).ApiServer, object()
    required = [name for name, each in inspect.signature(server_class).parameters.items() if each.default is each.empty]
    loader = types.SimpleNamespace(load_agent=lambda name: BaseAgent(name=name))
    given = {"agent_loader": loader, "session_service": InMemorySessionService(), "agents_dir": "no such folder"}
    server = server_class(**dict.fromkeys(required) | given)
    on_server_runner(server, lambda runner: replaced)
    expect(run_apart(server.get_runner_async("probe")) is replaced, "it does not use ApiServer._create_runner")
    expect(server.session_service is given["session_service"], "it keeps its session service elsewhere")
    return server_class, server_class.get_fast_api_app
