"""Makes `alembic upgrade head` do what `session-store upgrade` does, and `alembic downgrade base` roll back first."""

import asyncio
import os
from typing import Any

import sqlalchemy as sa
from alembic.runtime.migration import RevisionStep
from alembic.util import CommandError

from session_store.database.connect import open_database
from session_store.database.urls import with_schema
from session_store.errors import InvalidInputError, StoreError, UpgradeError
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.rollback import before_downgrade
from session_store.legacy.commands.upgrade import UpgradeCommand
from session_store.storage import tables
from session_store.storage.schema import revisions
from session_store.telemetry.progress import OnProgress, logged_progress

_FLAGS = ("live", "set-aside", "recopy", "force", "force-timezone")
_NUMBERS = {"max-events-per-second": (float, "a number"), "jobs": (int, "a whole number")}
_VALUES = ("url", "schema", "legacy-timezone", "adk-version", *_NUMBERS)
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
        # Alembic must be configured before it says which revisions it would run. Any dialect will do for that:
        # `run_revisions` configures it again for the real database.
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
        if name in _NUMBERS:
            convert, expected = _NUMBERS[name]
            try:
                options[name] = convert(value)
            except ValueError:
                raise InvalidInputError(f"-x {name} takes {expected}.") from None
        elif name in _VALUES:
            options[name] = value
        elif name in _FLAGS and value.lower() in ("", "true", "1", "yes", "false", "0", "no"):
            options[name] = value.lower() in ("", "true", "1", "yes")
        else:
            raise InvalidInputError(
                f"-x takes {'=..., '.join(_VALUES)}=..., {'=true, '.join(_FLAGS)}=true, and nothing else."
            )
    return options


def _steps(context: Any, heads: tuple[str, ...]) -> list[RevisionStep]:
    """The Alembic revisions that the running command would apply or undo, on a database at `heads`."""
    migration = context.get_context()
    # Commands such as `current` and `check` have no destination. Calling their `fn` would run them, not list steps.
    if "destination_rev" not in migration.opts:
        return []
    steps = migration.opts["fn"](() if migration.purge else heads, migration)
    return [step for step in steps if isinstance(step, RevisionStep)]


def _is_upgrade(context: Any) -> bool:
    """Asks what the command would do to an empty database, because on an up-to-date one it has no steps."""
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

        set_aside, recopy, force = (options.get(flag, False) for flag in ("set-aside", "recopy", "force"))
        rate, jobs = options.get("max-events-per-second"), options.get("jobs")
        command = UpgradeCommand(database, progress, url, set_aside, recopy, rate, jobs)
        target = context.get_revision_argument() if upgrading else None
        if target in (tables.HEAD_REVISION, (tables.HEAD_REVISION,)):
            zone, force_zone = options.get("legacy-timezone"), options.get("force-timezone", False)
            live, adk_version = options.get("live", False), options.get("adk-version")
            _say(context, await command.upgrade(run_revisions, live, zone, force_zone, adk_version))
            return
        # Find the revisions before rolling back, so that a mistyped target fails with nothing changed.
        current = await revisions.current_revision(database)
        undone = _undone_revisions(context, (current,) if current else ())
        # Alembic revision 0001 has the sessions, 0002 the upgrade's records, and 0003 runs, encryption and attachments.
        if "0003" in undone and not force and await database.query(_AN_UNFINISHED_RUN):
            raise UpgradeError(
                "Some runs are unfinished, and this would forget them. Finish them, or add `-x force=true`."
            )
        to_base = "0001" in undone
        if "0003" in undone and not to_base and await survey.holds_data(database, tables.keys, tables.attachments):
            raise UpgradeError(
                "The store is encrypted or holds attachments, which an older revision cannot open. "
                "Export it, and import the file into a new database without those options."
            )
        if "0002" in undone:
            async with command.exclusive():
                report = await before_downgrade(command, to_base=to_base, force=force)
                await run_revisions()
            if report:
                report.next_command = None
                _say(context, report)
        else:
            await run_revisions()


def _say(context: Any, report: Report) -> None:
    for line in report.lines():
        context.config.print_stdout("%s", line)
    if not report.ok:
        raise UpgradeError("The upgrade is not finished, and ADK's tables are not fenced. The report above says why.")
