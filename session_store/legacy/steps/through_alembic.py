"""Makes `alembic upgrade head` do what `session-store upgrade` does, and `alembic downgrade base` roll back first."""

import asyncio
import os
from typing import Any

import sqlalchemy as sa
from alembic.runtime.migration import RevisionStep
from alembic.util import CommandError

from session_store.database.base import Database
from session_store.database.connect import open_database
from session_store.database.urls import with_schema
from session_store.errors import InvalidInputError, StoreError, UpgradeError
from session_store.legacy.steps import survey
from session_store.legacy.steps.job import Job
from session_store.legacy.steps.placing import opened_beside_adk
from session_store.legacy.steps.reports import Report
from session_store.storage import tables
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress, logged_progress

_FLAGS = ("live", "set-aside", "recopy", "force", "force-timezone")
_VALUES = ("url", "schema", "legacy-timezone", "adk-version", "max-events-per-second", "jobs")
_AFTER_THE_DDL = "-- This is the DDL alone. To copy, fence and verify ADK's tables, run: session-store upgrade URL"
_AN_UNFINISHED_RUN = sa.select(tables.runs.c.number).where(tables.runs.c.end_time.is_(None)).limit(1)


def run_environment(context: Any) -> None:
    """What `alembic/env.py` runs for a command given by a user. `context` is Alembic's."""
    given = context.config.attributes
    try:
        options = _options(context.get_x_argument())
        url = given.get("url") or options.get("url") or os.environ.get("SESSION_STORE_URL")
        url = url or context.config.get_main_option("sqlalchemy.url")
        if not url:
            raise InvalidInputError("Name the database in SESSION_STORE_URL, or with -x url=...")
        if "schema" in options:
            url = with_schema(url, options["schema"])
        # Alembic gives out its steps only once it is configured. `run_revisions` configures it for the real database.
        context.configure(dialect_name="sqlite")
        if context.is_offline_mode():
            _print_ddl(context, url)
        else:
            with logged_progress() as progress:
                asyncio.run(_run(context, url, options, progress))
    except StoreError as error:
        raise CommandError(str(error)) from None


def _options(arguments: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for argument in arguments:
        name, _, value = argument.partition("=")
        name = name.replace("_", "-")
        if name in _VALUES:
            options[name] = value
        elif name in _FLAGS and value.lower() in ("", "true", "1", "yes", "false", "0", "no"):
            options[name] = value.lower() in ("", "true", "1", "yes")
        else:
            raise InvalidInputError(
                f"-x takes {'=..., '.join(_VALUES)}=..., {'=true, '.join(_FLAGS)}=true, and nothing else."
            )
    return options


def _rate(options: dict[str, Any]) -> float | None:
    try:
        return float(options["max-events-per-second"]) if "max-events-per-second" in options else None
    except ValueError:
        raise InvalidInputError("-x max-events-per-second takes a number.") from None


def _jobs(options: dict[str, Any]) -> int | None:
    try:
        return int(options["jobs"]) if "jobs" in options else None
    except ValueError:
        raise InvalidInputError("-x jobs takes a whole number.") from None


def _steps(context: Any, heads: tuple[str, ...]) -> list[RevisionStep]:
    """The Alembic revisions that the running command would apply or undo, on a database at `heads`."""
    migration = context.get_context()
    # `current`, `check` and the like have no destination, and their `fn` does the command's own work.
    if "destination_rev" not in migration.opts:
        return []
    steps = migration.opts["fn"](() if migration.purge else heads, migration)
    return [step for step in steps if isinstance(step, RevisionStep)]


def _is_upgrade(context: Any) -> bool:
    """Asks about an empty database, because `upgrade head` has no steps on one that is at the head already."""
    try:
        return any(step.is_upgrade for step in _steps(context, ()))
    except CommandError:  # A target such as -1 cannot be reached from there.
        return False


def _undone_revisions(context: Any, heads: tuple[str, ...]) -> list[str]:
    return [step.revision.revision for step in _steps(context, heads) if step.is_downgrade]


def _print_ddl(context: Any, url: str) -> None:
    database, upgrading = open_database(url), _is_upgrade(context)
    if _undone_revisions(context, context.get_context().get_current_heads()):
        context.static_output("-- Run `session-store rollback URL` first: this DDL destroys what only the store holds.")
    revisions.run_revisions(context, database.schema, dialect_name=database.dialect.name, literal_binds=True)
    if upgrading and not context.config.attributes.get("ddl_only"):
        context.static_output(_AFTER_THE_DDL)


async def _run(context: Any, url: str, options: dict[str, Any], progress: OnProgress) -> None:
    upgrading = _is_upgrade(context)
    async with opened_beside_adk(url, create=upgrading) as database:

        def migrate(connection: sa.Connection) -> None:
            revisions.run_revisions(context, database.schema, connection=connection)

        async def run_revisions() -> None:
            await revisions.under_schema_lock(database, migrate)

        job = Job(
            database,
            progress,
            set_aside=options.get("set-aside", False),
            recopy=options.get("recopy", False),
            force_timezone=options.get("force-timezone", False),
            max_events_per_second=_rate(options),
            jobs=_jobs(options),
            url=url,
        )
        target = context.get_revision_argument() if upgrading else None
        if target in (tables.HEAD_REVISION, (tables.HEAD_REVISION,)):
            zone, version = options.get("legacy-timezone"), options.get("adk-version")
            _say(context, await job.upgrade(run_revisions, options.get("live", False), zone, version))
            return
        # Asked before the rollback, so that a mistyped target fails with nothing changed.
        current = await revisions.current_revision(database)
        undone = _undone_revisions(context, (current,) if current else ())
        if "0003" in undone and not options.get("force") and await database.query(_AN_UNFINISHED_RUN):
            raise UpgradeError(
                "Some runs are unfinished, and this would forget them. Finish them, or add `-x force=true`."
            )
        if "0003" in undone and "0001" not in undone:
            await _refuse_to_strand_values(database)
        if "0002" in undone:
            async with job.alone():
                report = await job.before_downgrade(to_base="0001" in undone, force=options.get("force", False))
                await run_revisions()
            if report:
                report.next_command = None
                _say(context, report)
        else:
            await run_revisions()


async def _refuse_to_strand_values(database: Database) -> None:
    if await survey.holds_data(database, tables.keys, tables.attachments):
        raise UpgradeError(
            "The store is encrypted or holds attachments, which an older revision cannot open. "
            "Export it, and import the file into a new database without those options."
        )


def _say(context: Any, report: Report) -> None:
    for line in report.lines():
        context.config.print_stdout("%s", line)
    if not report.ok:
        raise UpgradeError("The upgrade is not finished, and ADK's tables are not fenced. The report above says why.")
