"""Loads today's agent, and runs one session at a time on it, in a thread that can be left behind if it hangs."""

import asyncio
import contextlib
import importlib
import os
import runpy
import sys
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.adk.memory import InMemoryMemoryService
from google.adk.runners import Runner
from google.adk.workflow import BaseNode

from session_store.errors import InvalidInputError
from session_store.intercept import stand_ins
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import StageService, error_lines

T = TypeVar("T")
Agent = BaseNode | App | str | os.PathLike[str]
"""A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`."""
_SECONDS_TO_STOP = 1.0


def load(agent: Agent) -> App:
    """With our hooks, and without compaction: its summaries come from a model, and the record has them."""
    found: Any = agent
    if isinstance(agent, str | os.PathLike):
        try:
            found = _imported(os.fspath(agent))
        except Exception as error:
            raise InvalidInputError(
                f"Cannot load the agent {agent}: {type(error).__name__}: {str(error).rstrip('.')}. Name its folder as "
                "`adk run` does, or FILE.py:NAME, or MODULE:NAME."
            ) from error
    if not isinstance(found, BaseNode | App):
        raise InvalidInputError(f"The agent must be a root agent, a workflow or an App, not {type(found).__name__}.")
    app = found if isinstance(found, App) else App(name="replay", root_agent=found)
    return app.model_copy(update={"plugins": [stand_ins.Hooks(), *app.plugins], "events_compaction_config": None})


def _imported(target: str) -> Any:
    if (folder := Path(target).resolve()).is_dir():
        from google.adk.cli.utils.agent_loader import AgentLoader

        return AgentLoader(str(folder.parent)).load_agent(folder.name)
    place, _, name = (target, "", "") if target.endswith(".py") or ":" not in target else target.rpartition(":")
    sys.path.insert(0, str(Path(place).resolve().parent if place.endswith(".py") else Path.cwd()))
    names = runpy.run_path(place) if place.endswith(".py") else vars(importlib.import_module(place))
    return names[name or ("app" if isinstance(names.get("app"), App) else "root_agent")]


class Performer:
    def __init__(self, app: App, timeout: float) -> None:
        self._app = app
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._runner: Runner | None = None

    def _runner_for(self, app_name: str) -> Runner:
        if self._runner is None or self._runner.app_name != app_name:
            self._runner = Runner(app=self._app.model_copy(update={"name": app_name}), session_service=StageService())
        # Callbacks may write to these. No session finds another's, and memory stays flat.
        self._runner.artifact_service, self._runner.memory_service = InMemoryArtifactService(), InMemoryMemoryService()
        return self._runner

    async def judge(self, app_name: str, work: Callable[[Runner], Coroutine[Any, Any, Finding]]) -> Finding:
        async def within_its_time() -> Finding:
            async with asyncio.timeout(self._timeout):
                return await work(self._runner_for(app_name))

        try:
            return await self._in_the_thread(within_its_time(), self._timeout + _SECONDS_TO_STOP)
        except TimeoutError:
            self._leave_the_thread()
            return Finding(Verdict.FAILS, f"it hangs for more than {self._timeout:g} s")
        except Exception as error:
            return Finding(Verdict.FAILS, f"it raises {type(error).__name__}", error_lines(error))

    async def _in_the_thread(self, work: Coroutine[Any, Any, T], seconds: float) -> T:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[self._loop], name="session-store-replay", daemon=True).start()
        return await asyncio.wait_for(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop)), seconds)

    def _leave_the_thread(self) -> None:
        if loop := self._loop:
            loop.call_soon_threadsafe(loop.stop)
        self._loop = self._runner = None

    async def close(self, *, toolsets: bool) -> None:
        """`toolsets` says whether real ones may have connected."""
        if toolsets and self._runner:
            with contextlib.suppress(TimeoutError):
                await self._in_the_thread(self._runner.close(), self._timeout)  # type: ignore[no-untyped-call, unused-ignore]
        self._leave_the_thread()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
