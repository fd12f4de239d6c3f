"""Runs an app whole, and copies its SQLite file at every event and effect. A copy is what a crash there would leave."""

import collections
import contextlib
import dataclasses
import re
import sqlite3
from typing import NamedTuple

from google.adk import Workflow
from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from session_store import ColumnSessionService, DurableRunner
from session_store.operations import list_interrupts, list_runs
from tests.runs.support import WHERE
from tests.support import KEY


@dataclasses.dataclass
class Shape:
    root: object
    state: dict = dataclasses.field(default_factory=dict)
    app: dict = dataclasses.field(default_factory=dict)
    runner: dict = dataclasses.field(default_factory=dict)
    run: dict = dataclasses.field(default_factory=dict)


class Outcome(NamedTuple):
    effects: list
    events: collections.Counter
    state: dict
    runs: list


class World:
    """What lies outside the process. `is_later` lets code behave differently after the crash."""

    def __init__(self, path, effects=(), point=None):
        self.path, self.effects, self.point, self.is_later, self.copies = path, list(effects), point, bool(point), []

    def effect(self, *what):
        """It is cut off just before it happens."""
        self.copy(f"before {what[0]}")
        self.effects.append(what)

    def copy(self, point):
        if not self.is_later:
            path = self.path.with_name(f"{self.path.stem}-{len(self.copies)}.db")
            with (
                contextlib.closing(sqlite3.connect(self.path)) as live,
                contextlib.closing(sqlite3.connect(path)) as to,
            ):
                live.backup(to)
                to.execute("UPDATE store_runs SET lease_until = 0")
                to.commit()
            self.copies.append(World(path, self.effects, point))

    def at(self, point):
        return next(each for each in self.copies if each.point == point)

    @contextlib.asynccontextmanager
    async def runner(self, shape, resumable=False):
        world = self

        class Copying(ColumnSessionService):
            async def append_event(self, session, event):
                await super().append_event(session, event)
                if not event.partial:
                    world.copy(f"after {described(event)}")
                return event

        resumability = ResumabilityConfig(is_resumable=resumable)
        app = App(name=KEY["app_name"], root_agent=shape.root, resumability_config=resumability, **shape.app)
        service = Copying(f"sqlite:///{self.path}")
        async with service, DurableRunner(app=app, session_service=service, **shape.runner) as runner:
            yield runner

    async def play(self, make, resumable=False):
        """From the start, or from the crash on. Each question gets a yes."""
        shape = made if isinstance(made := make(self), Shape) else Shape(made)
        async with self.runner(shape, resumable) as runner:
            service, message = runner.session_service, None
            if self.is_later:
                await runner.recover()
            else:
                await service.create_session(**KEY, state=shape.state)
                message = types.UserContent("go")
            while message or (message := await _yes(service)):
                with contextlib.suppress(Declined):
                    async for _ in runner.run_async(**WHERE, new_message=message, **shape.run):
                        pass
                message = None
            session = await service.get_session(**KEY)
            runs = [(run.status, run.error) for run in (await list_runs(service)).items]
            return Outcome(self.effects, collections.Counter(map(described, session.events)), session.state, runs)


class Declined(Exception):
    pass


async def _yes(service):
    asked = next(iter((await list_interrupts(service)).items), None)
    return asked and asked.reply({"status": "done"} if asked.kind == "tool" else True)


def described(event):
    parts = (event.content and event.content.parts) or ()
    said = [part.text or (part.function_call and f"call {part.function_call.name}") or "result" for part in parts]
    more = [event.output, event.error_code, event.actions.state_delta, event.actions.compaction and "summary"]
    text = " ".join(map(str, [event.node_info.path or event.author, *said, *filter(None, more)]))
    return re.sub("adk-[0-9a-f-]+", "ID", text)


def call(name, id=None, **arguments):
    return types.Part(function_call=types.FunctionCall(id=id, name=name, args=arguments))


def answer(*parts, **more):
    return LlmResponse(content=types.Content(role="model", parts=types.ModelContent(list(parts)).parts), **more)


class Planned(BaseLlm):
    """Gives the answers of its plan, one for each of its own earlier ones, and then says "done"."""

    model: str = "stub"
    plan: list = []  # noqa: RUF012

    async def generate_content_async(self, llm_request, stream=False):
        given = sum(content.role == "model" for content in llm_request.contents)
        if given < len(self.plan):
            yield answer(*(part.model_copy(deep=True) for part in self.plan[given]))
            return
        for piece in ("do", "ne") if stream else ():
            yield answer(piece, partial=True)
        yield answer("done")


def agent(*tools, name="clerk", plan=None, **options):
    """By default it calls each of its tools once, in turn."""
    plan = [[call(getattr(tool, "name", None) or tool.__name__)] for tool in tools] if plan is None else plan
    return LlmAgent(name=name, tools=list(tools), **{"model": Planned(plan=plan)} | options)


def flow(*nodes, name="flow"):
    return Workflow(name=name, edges=[("START", *nodes)])
