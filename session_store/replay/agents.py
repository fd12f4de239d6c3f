"""Loads today's agent, and runs one session at a time on it, in a thread that can be left behind if it hangs."""

import asyncio
import contextlib
import copy
import importlib
import importlib.util
import os
import re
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
from session_store.intercept import isolation
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import StageService, error_lines

T = TypeVar("T")
Agent = BaseNode | App | str | os.PathLike[str]
"""A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`."""
_SECONDS_TO_STOP = 1.0


def load(agent: Agent, guard: isolation.Guard) -> App:
    found: Any = agent
    if isinstance(agent, str | os.PathLike):
        try:
            with isolation.guarded(guard):
                found = _imported(os.fspath(agent))
        except Exception as error:
            raise InvalidInputError(f"Cannot load the agent {agent}: {_why(error)}.") from error
    if not isinstance(found, BaseNode | App):
        raise InvalidInputError(f"The agent must be a root agent, a workflow or an App, not {type(found).__name__}.")
    return found if isinstance(found, App) else App(name="replay", root_agent=found)


def _why(error: BaseException) -> str:
    causes = [error]
    for each in causes:
        if isinstance(each, isolation.BlockedError):
            return f"{each.cause}. {each.remedy}"
        causes += [cause for cause in (each.__cause__, each.__context__) if cause and cause not in causes]
    return (
        f"{type(error).__name__}: {str(error).rstrip('.')}. Name its folder as `adk run` does, or FILE.py:NAME, "
        "or MODULE:NAME"
    )


def _imported(target: str) -> Any:
    if (folder := Path(target).resolve()).is_dir():
        from google.adk.cli.utils.agent_loader import AgentLoader

        loader = AgentLoader(str(folder.parent))
        # ADK takes a folder with an agent.py for one agent, and then loads none of its subfolders.
        loader = AgentLoader(str(folder)) if getattr(loader, "is_single_agent", False) else loader
        return loader.load_agent(folder.name)
    place, _, name = (target, "", "") if target.endswith(".py") or ":" not in target else target.rpartition(":")
    if place.endswith(".py"):
        names = _names_in(Path(place).resolve())
    else:
        sys.path.insert(0, str(Path.cwd()))
        names = vars(importlib.import_module(place))
    return names[name or ("app" if isinstance(names.get("app"), App) else "root_agent")]


def _names_in(file: Path) -> dict[str, Any]:
    """It is imported as part of its package, so that its relative imports work, and a journal finds its classes."""
    text = file.read_text("utf-8-sig", "replace")
    top = file.parent if re.search(r"^\s*from \.", text, re.MULTILINE) else file  # A package needs no __init__.py.
    while (top.parent / "__init__.py").exists():
        top = top.parent
    sys.path[:0] = [str(top.parent), *([str(file.parent)] if top != file else [])]
    module = ".".join(file.relative_to(top.parent).with_suffix("").parts).removesuffix(".__init__")
    with contextlib.suppress(ModuleNotFoundError):
        if (spec := importlib.util.find_spec(module)) and spec.origin and Path(spec.origin).resolve() == file:
            return vars(importlib.import_module(module))
    return runpy.run_path(str(file))  # Another module has its name.


class Performer:
    def __init__(self, app: App, timeout: float, guard: isolation.Guard) -> None:
        self._app, self._guard = app, guard
        self._timeout = timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._runner: Runner | None = None

    def _app_named(self, name: str, *, compacts: bool) -> App:
        """Summaries come from a model, so only a journal can answer for them. ADK writes into their settings."""
        config = copy.copy(self._app.events_compaction_config) if compacts else None
        return self._app.model_copy(update={"name": name, "events_compaction_config": config})

    def runner_that_compacts(self, app_name: str) -> Runner:
        services: Any = {"artifact_service": InMemoryArtifactService(), "memory_service": InMemoryMemoryService()}
        return Runner(app=self._app_named(app_name, compacts=True), session_service=StageService(), **services)

    def runner_for(self, app_name: str) -> Runner:
        if self._runner is None or self._runner.app_name != app_name:
            self._runner = Runner(app=self._app_named(app_name, compacts=False), session_service=StageService())
        # Callbacks may write to these. No session finds another's, and memory stays flat.
        self._runner.artifact_service, self._runner.memory_service = InMemoryArtifactService(), InMemoryMemoryService()
        return self._runner

    async def judge(self, work: Callable[[], Coroutine[Any, Any, list[Finding]]]) -> list[Finding]:
        async def within_its_time() -> list[Finding]:
            isolation.guard.set(self._guard)
            async with asyncio.timeout(self._timeout):
                return await work()

        try:
            return await self._in_the_thread(within_its_time(), self._timeout + _SECONDS_TO_STOP)
        except TimeoutError:
            self._leave_the_thread()
            return [Finding(Verdict.FAILS, f"it hangs for more than {self._timeout:g} s")]
        except Exception as error:
            return [Finding(Verdict.FAILS, f"it raises {type(error).__name__}", error_lines(error))]

    async def _in_the_thread(self, work: Coroutine[Any, Any, T], seconds: float) -> T:
        if self._loop is None:
            self._loop = asyncio.SelectorEventLoop()  # Another, such as uvloop, would connect past the guard.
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
