"""The public functions."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Coroutine
from typing import Any

from session_store.errors import InvalidInputError
from session_store.intercept import isolation, stand_ins
from session_store.intercept.isolation import Guard, WayOut
from session_store.operations.paging import check_ids
from session_store.replay import agents, sources
from session_store.replay.agents import Agent
from session_store.replay.record import StoredConversation
from session_store.replay.recoveries import check_run
from session_store.replay.report import CUT_OFF, DeployReport, Finding, Verdict, worst
from session_store.replay.resumes import check_interrupts
from session_store.replay.sources import Source, Unreadable, Waiting
from session_store.replay.turns.conversations import replay_session
from session_store.replay.turns.recorded import Options
from session_store.service import ColumnSessionService
from session_store.storage.owners import SessionKey
from session_store.storage.whole import ReadOptions
from session_store.telemetry.progress import OnProgress, Progress

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True
_MOST_REMEMBERED = 100_000
_EVENTS_AT_ONCE = 100


async def replay(
    agent: Agent,
    source: Source,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    limit: int | None = None,
    ignore: Collection[str] = (),
    run_tools: bool = False,
    run_models: bool = False,
    show_credentials: bool = False,
    allow_connections: bool = False,
    allow_processes: bool = False,
    strict: bool = False,
    timeout: float = 60,
    legacy_timezone: str | None = None,
    progress: OnProgress | None = None,
) -> DeployReport:
    """Sends each stored conversation to today's code, with the recorded answers and results, and compares.

    Args:
        agent: A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`.
        source: A URL or SQLite file of a store or ADK's own tables. Or an export, a session file, or a folder of those.
        app_name: Only this app.
        user_id: Only this user.
        session_id: Only this session.
        limit: Stop after so many sessions. A store gives the newest first.
        ignore: Dict keys, at any depth, that are not compared.
        run_tools: Run the real tools, toolsets and nodes, with all their effects.
        run_models: Ask the real models.
        show_credentials: Do not mask tokens, keys and passwords in the values that differ.
        allow_connections: Let callbacks, plugins and code that starts other nodes open connections.
        allow_processes: Let them start processes.
        strict: Count whatever is not judged against `ok`.
        timeout: The seconds that one session may take.
        legacy_timezone: For ADK's pickled tables: the zone of the processes that wrote them, if it is in doubt.
        progress: Called with the name of the step, how many sessions are done, and `limit` or 0.

    Returns:
        The sessions, grouped by their first difference.

    Raises:
        InvalidInputError: The agent or a file cannot be loaded, or no session matches.
        UpgradeError: An upgrade or a rollback of the source is unfinished.
        DependencyError: This release of ADK has no place for a stand-in. Nothing has run.
    """
    if isinstance(ignore, str):
        raise InvalidInputError(f"ignore must be a list of keys, such as [{ignore!r}].")
    wanted = _wanted(app_name, user_id, session_id, legacy_timezone)
    options = Options(frozenset(ignore), run_tools, run_models, show_credentials)
    report, step = DeployReport(strict=strict), Progress(progress).begin("Replaying", limit or 0)
    async with (
        _performer(agent, limit, timeout, allow_connections, allow_processes, toolsets=run_tools) as performer,
        sources.opened_source(source) as service,
    ):

        async def judge(conversation: StoredConversation) -> list[Finding]:
            return await replay_session(performer.runner_for(conversation.session.app_name), conversation, options)

        cuts = _Cuts(service, report)
        await _each(sources.conversations(service, wanted), performer, judge, cuts.add, step, limit)
        cuts.finish()
    if not report.counts:
        raise InvalidInputError("There is no session to replay. Check the source and the filters.")
    return report


async def check_resume(
    agent: Agent,
    source: Source,
    *,
    app_name: str | None = None,
    user_id: str | None = None,
    session_id: str | None = None,
    limit: int | None = None,
    allow_connections: bool = False,
    allow_processes: bool = False,
    strict: bool = False,
    timeout: float = 60,
    legacy_timezone: str | None = None,
    progress: OnProgress | None = None,
) -> DeployReport:
    """Tries each waiting session and each cut-off run against today's code, and stops before any real work.

    Args:
        agent: A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`.
        source: A URL or SQLite file of a store or ADK's own tables. Or an export, a session file, or a folder of those.
        app_name: Only this app.
        user_id: Only this user.
        session_id: Only this session.
        limit: Stop after so many sessions.
        allow_connections: Let callbacks, plugins and code that starts other nodes open connections.
        allow_processes: Let them start processes.
        strict: Count whatever is not judged against `ok`.
        timeout: The seconds that one session may take.
        legacy_timezone: For ADK's pickled tables: the zone of the processes that wrote them, if it is in doubt.
        progress: Called with the name of the step, how many sessions are done, and `limit` or 0.

    Returns:
        The sessions, grouped by what a reply would do. With none waiting, it is empty and `ok`.

    Raises:
        InvalidInputError: The agent or a file cannot be loaded, or no session matches, waiting or not.
        UpgradeError: An upgrade or a rollback of the source is unfinished.
        DependencyError: This release of ADK has no place for a stand-in. Nothing has run.
    """
    wanted = _wanted(app_name, user_id, session_id, legacy_timezone)
    report, step = DeployReport(strict=strict), Progress(progress).begin("Checking", limit or 0)
    async with (
        _performer(agent, limit, timeout, allow_connections, allow_processes, toolsets=False) as performer,
        sources.opened_source(source) as service,
    ):

        async def judge(waiting: Waiting) -> list[Finding]:
            session, ids, run = waiting
            findings = await check_interrupts(performer.runner_for(session.app_name), session, ids)
            if isinstance(run, str):
                findings.append(Finding(Verdict.NOT_JUDGED, run))
            elif run:
                findings.append(await check_run(performer.runner_that_compacts(session.app_name), session, run))
            return [worst(findings or [Finding(Verdict.NOT_JUDGED, "the session changed while it was read")])]

        async def add(key: SessionKey, findings: list[Finding]) -> None:
            report._add(key, findings)

        await _each(sources.waiting_sessions(service, wanted), performer, judge, add, step, limit)
        async with contextlib.aclosing(sources.conversations(service, wanted)) as sessions:
            if not report.counts and await anext(sessions, None) is None:
                raise InvalidInputError("No session matches, waiting or not. Check the source and the filters.")
    return report


def assert_replays(agent: Agent, source: Source, **options: Any) -> DeployReport:
    """Raises AssertionError, with the report, unless `replay` is `ok`. It works in plain and in async tests.

    Args:
        agent: As for `replay`.
        source: As for `replay`.
        **options: Those of `replay`.

    Returns:
        The report.
    """
    return _asserted(replay(agent, source, **options))


def assert_resumes(agent: Agent, source: Source, **options: Any) -> DeployReport:
    """Raises AssertionError, with the report, unless `check_resume` is `ok`. It works in plain and in async tests.

    Args:
        agent: As for `check_resume`.
        source: As for `check_resume`.
        **options: Those of `check_resume`.

    Returns:
        The report.
    """
    return _asserted(check_resume(agent, source, **options))


def _asserted(work: Coroutine[Any, Any, DeployReport]) -> DeployReport:
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        report = thread.submit(asyncio.run, work).result()
    if not report.ok:
        raise AssertionError("\n".join(report.lines()))
    return report


def _wanted(app_name: str | None, user_id: str | None, session_id: str | None, zone: str | None) -> ReadOptions:
    check_ids(app_name=app_name, user_id=user_id, session_id=session_id)
    return ReadOptions(app_name=app_name, user_id=user_id, session_id=session_id, legacy_timezone=zone)


@contextlib.asynccontextmanager
async def _performer(
    agent: Agent, limit: int | None, timeout: float, connections: bool, processes: bool, *, toolsets: bool
) -> AsyncIterator[agents.Performer]:
    if not timeout > 0 or (limit is not None and limit < 1):
        raise InvalidInputError("The limit and the timeout must be positive.")
    stand_ins.install()
    guard = Guard(frozenset([WayOut.CONNECTION] * connections + [WayOut.PROCESS] * processes))
    performer = agents.Performer(agents.load(agent, guard), timeout, guard)
    isolation.install()  # For the clients that the agent has imported.
    try:
        yield performer
    finally:
        await performer.close(toolsets=toolsets)


async def _each(
    items: AsyncGenerator[Any, None],
    performer: agents.Performer,
    judge: Callable[[Any], Coroutine[Any, Any, list[Finding]]],
    add: Callable[[SessionKey, list[Finding]], Awaitable[None]],
    progress: Progress,
    limit: int | None,
) -> None:
    done = 0
    async with contextlib.aclosing(items):
        while done != limit and (batch := await _next_batch(items, limit and limit - done)):
            for item in batch:
                if isinstance(item, Unreadable):
                    await add(item.key, [Finding(Verdict.NOT_JUDGED, "a row cannot be read", (item.reason,))])
                else:
                    key = SessionKey(item.session.app_name, item.session.user_id, item.session.id)
                    await add(key, await performer.judge(functools.partial(judge, item)))
                progress.advance(1)
            done += len(batch)


async def _next_batch(items: AsyncIterator[Any], most: int | None) -> list[Any]:
    """Short sessions are loaded together, because each change between loading and judging has its price."""
    batch: list[Any] = []
    events = 0
    while events < _EVENTS_AT_ONCE and len(batch) != most and (item := await anext(items, None)) is not None:
        batch.append(item)
        events += 1 if isinstance(item, Unreadable) else 1 + len(item.session.events)
    return batch


class _Cuts:
    """Adds sessions to a report. Where today's code goes on past a turn's end, finds out whether that was cut off.

    Its run shows that. Without one, it was if a whole turn has gone the same way and on, so such sessions wait.
    """

    def __init__(self, service: ColumnSessionService, report: DeployReport) -> None:
        self._service, self._report = service, report
        self._beginnings: set[int] = set()
        self._waiting: list[tuple[SessionKey, list[Finding]]] = []

    async def add(self, key: SessionKey, findings: list[Finding]) -> None:
        for place, finding in enumerate(findings):
            if len(self._beginnings) < _MOST_REMEMBERED:
                self._beginnings.update(_beginnings_of(finding.course))
            cut = await sources.was_cut_off(self._service, key, finding.overrun) if finding.overrun else None
            if cut is not None:
                findings[place] = _cut_off(finding) if cut else dataclasses.replace(finding, overrun=None)
        if any(each.overrun for each in findings) and len(self._waiting) < _MOST_REMEMBERED:
            self._waiting.append((key, findings))
        else:
            self._report._add(key, findings)

    def finish(self) -> None:
        for key, findings in self._waiting:
            self._report._add(key, [_cut_off(each) if self._is_a_beginning(each) else each for each in findings])

    def _is_a_beginning(self, finding: Finding) -> bool:
        overrun = finding.overrun
        return bool(overrun and overrun.course and _beginnings_of(overrun.course)[-1] in self._beginnings)


def _beginnings_of(course: tuple[str, ...]) -> list[int]:
    return list(itertools.accumulate(course, lambda before, step: hash((before, step)), initial=0))


def _cut_off(finding: Finding) -> Finding:
    return Finding(Verdict.NOT_JUDGED, CUT_OFF, turn=finding.turn)
