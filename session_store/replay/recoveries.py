"""Takes a copy of a cut-off run through its journal as recovery will, and stops before the first new work."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Collection, Iterator
from typing import Any, NamedTuple, NoReturn

from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session

from session_store.events.state import only_changes_state
from session_store.intercept.places import Place, PlaceKind, Work, here, in_words
from session_store.replay.record import copy_of
from session_store.replay.report import Finding, Verdict
from session_store.replay.stage import Stage, error_lines
from session_store.runs.recovery.journal import Journal
from session_store.runs.recovery.outline import Outline
from session_store.runs.recovery.records import LineKind, Recorded

_PATIENCE_SECONDS = 3.0


class CutOffRun(NamedTuple):
    number: int
    journal: Recorded
    # What earlier runs of its invocation have left for it.
    memory: str | None


async def check_run(runner: Runner, session: Session, run: CutOffRun) -> Finding:
    found = run.journal.last(LineKind.FOUND)
    count = found[0] if found else len(session.events)
    stage = _RecoveryStage(copy_of(session, session.events[:count], dict(session.state)), runner, run)
    others = stage.journal.history.take_stored(list(enumerate(session.events, start=1))[count:])
    if not all(map(only_changes_state, others)):
        return Finding(Verdict.FAILS, "another writer has added events to the session since its run began")
    return await stage.judge(runner)


class _RecoveryStage(Stage):
    """It is the host of its journal."""

    def __init__(self, session: Session, runner: Runner, run: CutOffRun) -> None:
        super().__init__(session)
        self._run = run
        self.journal = _CheckedJournal(self, runner, run.number, run.journal, Outline(runner.agent), keep_secrets=True)

    async def judge(self, runner: Runner) -> Finding:
        journal, request = self.journal, self._run.journal.last(LineKind.REQUEST)

        async def run() -> AsyncGenerator[Event, None]:
            arguments = journal.decode(request and request[0])
            arguments.pop("sender", None)
            events = runner.run_async(user_id=self.session.user_id, session_id=self.session.id, **arguments)
            async with contextlib.aclosing(events):
                async for event in events:
                    yield event

        async def stop_if_stuck() -> None:
            if address := await journal.order.until_stuck(_PATIENCE_SECONDS):
                journal.not_reached(address)

        watching = asyncio.ensure_future(stop_if_stuck())
        try:
            await self.play(run(), journal.root)
        finally:
            watching.cancel()
        if address := journal.order.first_unpassed():
            journal.not_reached(address, self.error if isinstance(self.error, Exception) else None)
        if self.error and not self.stopped:
            return Finding(Verdict.FAILS, f"its run raises {type(self.error).__name__}", error_lines(self.error))
        return self.stopped or Finding(Verdict.RESUMES, "its cut-off run has nothing more to do")

    def is_new(self, session: Session, event: Event) -> bool:
        return bool(self.journal.history.without_repeats(session, [event], self.journal.root))

    # What the journal asks for

    @property
    def is_stopped(self) -> bool:
        return self.stopped is not None

    async def store(self) -> None:
        """Nothing is stored."""

    async def before_work(self, place: Place) -> None:
        """Until the journal is passed, only code that had started others gets here."""
        if self.journal.order.is_passed or self.stopped:
            await self.stop(_goes_on_at(place))

    async def read_memory(self, invocation_id: str) -> str | None:
        return self._run.memory

    def stop_as_unfit(self, reason: str) -> BaseException:
        return self.halt(Finding(Verdict.FAILS, f"its run was cut off. {reason}"))

    stop_for_good = stop_as_unfit

    # The journal answers for finished steps, and `before_work` stops at the others. These are met inside a step.

    def arranges(self, node: Any, path: str) -> bool:
        return True

    def lets_tool_run(self, tool: Any) -> bool:
        place = here.get()
        return bool(place and place.kind is PlaceKind.TOOL and place.name == tool.name)

    async def model_answers(self, invocation: Any, tool_names: Collection[str]) -> NoReturn:
        raise self.cannot_stand_in("the code asks a model outside its run")

    async def tool_result(self, tool: Any, args: dict[str, Any], context: Any) -> NoReturn:
        raise self.cannot_stand_in(f"the code calls the tool {tool.name} itself, which leaves no record")

    def code_result(self, invocation: Any) -> NoReturn:
        raise self.halt(_goes_on_at(here.get() or self.journal.root))

    def called_tools(self, agent_name: str) -> dict[str, bool]:
        return dict.fromkeys(self._tools_in_the_journal(agent_name), False)

    def _tools_in_the_journal(self, agent_name: str) -> Iterator[str]:
        for kind, address, _, value in self._run.journal.ordered:
            is_an_answer = kind == LineKind.END and address.rpartition("/")[2].startswith(f"{PlaceKind.MODEL}:")
            if is_an_answer and f"/{PlaceKind.AGENT}:{agent_name}#" in address:
                _, effects, _ = self.journal.decode(value["last"])
                yield from effects["own"]["tools"]


def _goes_on_at(place: Place) -> Finding:
    return Finding(Verdict.RESUMES, f"its cut-off run goes on at {in_words(place.address)}")


class _CheckedJournal(Journal):
    """Also stops code that has started others, once the last of them has returned. What it does next is new work."""

    def perform(self, work: Work) -> Any:
        return self._then_stopping(work.place, super().perform(work))

    def arrange(self, place: Place, events: AsyncGenerator[Event, None], input: Any) -> Any:
        return self._then_stopping(place, super().arrange(place, events, input))

    async def _then_stopping(self, place: Place, items: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(items):
            async for item in items:
                yield item
        if self.order.is_passed and place.parent and place.parent.step:
            await self._host.before_work(place.parent.step)
