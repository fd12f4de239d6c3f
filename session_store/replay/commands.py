"""The public functions."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine
from typing import Any

from session_store.errors import InvalidInputError
from session_store.intercept import stand_ins
from session_store.operations.paging import check_ids
from session_store.replay import agents, sources
from session_store.replay.agents import Agent
from session_store.replay.conversations import replay_session
from session_store.replay.recorded import Options
from session_store.replay.report import DeployReport, Finding, Result, Verdict
from session_store.replay.resumes import Waiting, check_session
from session_store.replay.sources import Source, Unreadable
from session_store.storage.owners import SessionKey
from session_store.storage.whole import ReadOptions
from session_store.telemetry.progress import OnProgress, Progress

# pytest prints the arguments of each frame, and these hold the database's password.
__tracebackhide__ = True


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
    strict: bool = False,
    timeout: float = 60,
    legacy_timezone: str | None = None,
    progress: OnProgress | None = None,
) -> DeployReport:
    """Sends each stored conversation to today's code, with the recorded answers and results, and compares.

    Args:
        agent: A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`.
        source: The URL of a store or of ADK's own tables. Or an export, a session file, or a folder of those.
        app_name: Only this app.
        user_id: Only this user.
        session_id: Only this session.
        limit: Stop after so many sessions. A store gives the newest first.
        ignore: Dict keys, at any depth, that are not compared.
        run_tools: Run the real tools, toolsets and nodes, with all their effects.
        run_models: Ask the real models.
        show_credentials: Do not mask tokens, keys and passwords in the values that differ.
        strict: Count a session that is not judged against `ok`.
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
    found = sources.conversations(source, _wanted(app_name, user_id, session_id, legacy_timezone))
    options = Options(frozenset(ignore), run_tools, run_models, show_credentials)
    judge = functools.partial(replay_session, options=options)
    step = Progress(progress).begin("Replaying", limit or 0)
    report = await _each(agent, found, judge, DeployReport(strict=strict), step, limit, timeout, toolsets=run_tools)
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
    strict: bool = False,
    timeout: float = 60,
    legacy_timezone: str | None = None,
    progress: OnProgress | None = None,
) -> DeployReport:
    """Tries each waiting session against today's code, and stops before any real work. A cut-off run is not judged.

    Args:
        agent: A root agent, a workflow or an App. Or its folder, `FILE.py:NAME` or `MODULE:NAME`.
        source: The URL of a store or of ADK's own tables. Or an export, a session file, or a folder of those.
        app_name: Only this app.
        user_id: Only this user.
        session_id: Only this session.
        limit: Stop after so many sessions.
        strict: Count a session that is not judged against `ok`.
        timeout: The seconds that one session may take.
        legacy_timezone: For ADK's pickled tables: the zone of the processes that wrote them, if it is in doubt.
        progress: Called with the name of the step, how many sessions are done, and `limit` or 0.

    Returns:
        The sessions, grouped by what a reply would do. With none waiting, it is empty and `ok`.

    Raises:
        InvalidInputError: The agent or a file cannot be loaded.
        UpgradeError: An upgrade or a rollback of the source is unfinished.
        DependencyError: This release of ADK has no place for a stand-in. Nothing has run.
    """
    found = sources.waiting_sessions(source, _wanted(app_name, user_id, session_id, legacy_timezone))
    step = Progress(progress).begin("Checking", limit or 0)
    return await _each(agent, found, check_session, DeployReport(strict=strict), step, limit, timeout, toolsets=False)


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


async def _each(
    agent: Agent,
    items: AsyncGenerator[Any, None],
    judge: Callable[..., Coroutine[Any, Any, Finding]],
    report: DeployReport,
    progress: Progress,
    limit: int | None,
    timeout: float,
    *,
    toolsets: bool,
) -> DeployReport:
    if not timeout > 0 or (limit is not None and limit < 1):
        raise InvalidInputError("The limit and the timeout must be positive.")
    stand_ins.install()
    performer, done = agents.Performer(agents.load(agent), timeout), 0
    try:
        async with contextlib.aclosing(items):
            async for item in items:
                if isinstance(item, Unreadable):
                    key, found = item.key, Finding(Verdict.NOT_JUDGED, "a row cannot be read", (item.reason,))
                else:
                    session = item.session if isinstance(item, Waiting) else item
                    key = SessionKey(session.app_name, session.user_id, session.id)
                    found = await performer.judge(key.app_name, lambda runner, item=item: judge(runner, item))  # type: ignore[misc]
                report._add(Result(*key, found.verdict, found.cause, found.details, found.turn))
                progress.advance(1)
                if (done := done + 1) == limit:
                    break
    finally:
        await performer.close(toolsets=toolsets)
    return report
