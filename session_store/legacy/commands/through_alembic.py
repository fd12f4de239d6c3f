"""Makes `alembic upgrade head` do what `session-store upgrade` does, and `alembic downgrade base` roll back first."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
from alembic.runtime.migration import RevisionStep
from alembic.util import CommandError

from session_store.database.base import Mode
from session_store.database.connect import open_database
from session_store.database.urls import with_schema
from session_store.errors import InvalidInputError, StoreError, UpgradeError
from session_store.legacy.adk_tables import stoppers
from session_store.legacy.adk_tables.layouts import find_layout, layout_on
from session_store.legacy.commands.facts import survey
from session_store.legacy.commands.facts.reports import Report
from session_store.legacy.commands.lent_connection import LentConnection
from session_store.legacy.commands.placing import opened_beside_adk
from session_store.legacy.commands.rollback import before_downgrade
from session_store.legacy.commands.upgrade import UpgradeCommand
from session_store.storage import backlog, tables
from session_store.storage.phases import Phase
from session_store.storage.runs.run_rows import JOURNALED, will_go_on
from session_store.storage.schema import policies, revisions
from session_store.telemetry.progress import OnProgress, logged_progress

_FLAGS = ("live", "set-aside", "recopy", "force", "force-timezone")
_NUMBERS = {"max-events-per-second": (float, "a number"), "jobs": (int, "a whole number")}
_VALUES = ("url", "schema", "legacy-timezone", "adk-version", "accept", *_NUMBERS)
_AFTER_THE_DDL = "-- This is the DDL alone. To copy, fence and verify ADK's tables, run: session-store upgrade URL"


def run_environment(context: Any) -> None:
    """What `alembic/env.py` runs for a command given by a user. `context` is Alembic's."""
    given = context.config.attributes
    try:
        options = _options(context.get_x_argument())
        url = given.get("url") or options.get("url")
        # Alembic must be configured before it says which revisions it would run. Any dialect will do for that:
        # `run_revisions` configures it again for the real database.
        context.configure(dialect_name="sqlite")
        if (lent := given.get("connection")) is not None and not context.is_offline_mode():
            with lent.connect() if isinstance(lent, sa.Engine) else contextlib.nullcontext(lent) as connection:
                _run_with_connection(context, connection, url, options)
            return
        url = url or os.environ.get("SESSION_STORE_URL") or context.config.get_main_option("sqlalchemy.url")
        if not url:
            raise InvalidInputError("Name the database in SESSION_STORE_URL, or with -x url=...")
        if "schema" in options:
            url = with_schema(url, options["schema"])
        if context.is_offline_mode():
            _print_ddl(context, url)
        else:
            _run_by_url(context, url, options)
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
        elif name == "accept":
            options[name] = [*options.get(name, ()), *value.split(",")]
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


def _run_with_connection(context: Any, connection: sa.Connection, url: str | None, options: dict[str, Any]) -> None:
    schema = options.get("schema") or connection.schema_for_object(tables.sessions)
    with contextlib.nullcontext() if connection.in_transaction() else connection.begin():
        found = sa.inspect(connection)
        heads = tuple(connection.scalars(revisions.CURRENT)) if found.has_table(tables.VERSION_TABLE, schema) else ()
        migrates = bool(_steps(context, heads)) or _is_upgrade(context)
        if schema is None and not (migrates and layout_on(connection, None, "")):
            undone = _undone_revisions(context, heads)
            _refuse_loss(connection, None, undone, force=options.get("force", False), rolls_back=False)
            with revisions.fitting_in_new_tables(connection, None, options.get("accept", ())):
                _run_revisions(context, connection, None, "", undone)
            return
        lent = LentConnection(connection, url, schema)
    _run_by_url(context, lent.url, options, lent)


def _run_by_url(context: Any, url: str, options: dict[str, Any], lent: LentConnection | None = None) -> None:
    def run() -> None:
        with logged_progress() as progress:
            asyncio.run(_run(context, url, options, progress, lent))

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # As in Alembic's recipe for asyncio. A thread cannot run two event loops.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()
    run()


async def _run(
    context: Any, url: str, options: dict[str, Any], progress: OnProgress, lent: LentConnection | None
) -> None:
    upgrading = _is_upgrade(context)
    async with opened_beside_adk(url, create=upgrading and not lent) as database:
        if lent:
            await lent.require_same(database)

        async def run_revisions(undone: Sequence[str] = ()) -> None:
            await revisions.under_schema_lock(
                database,
                lambda connection: _run_revisions(context, connection, database.schema, database.prefix, undone),
                options.get("accept", ()),
            )

        set_aside, recopy, force = (options.get(flag, False) for flag in ("set-aside", "recopy", "force"))
        rate, jobs = options.get("max-events-per-second"), options.get("jobs")
        command = UpgradeCommand(database, progress, url, set_aside, recopy, options.get("accept", ()), rate, jobs)
        zone, adk_version = options.get("legacy-timezone"), options.get("adk-version")
        target = context.get_revision_argument() if upgrading else None
        if target in (tables.HEAD_REVISION, (tables.HEAD_REVISION,)):
            live, force_zone = options.get("live", False), options.get("force-timezone", False)
            _say(context, await command.upgrade(run_revisions, live, zone, force_zone, adk_version))
            return
        # Find the revisions before rolling back, so that a mistyped target fails with nothing changed.
        current = await revisions.current_revision(database)
        undone = _undone_revisions(context, (current,) if current else ())
        if not undone:
            await run_revisions()
            return
        async with command.exclusive():
            record = await survey.current_record(database) if await find_layout(database) else None
            rolls_back = "0002" in undone and record is not None and record.phase is not Phase.DROPPED
            await database.connected(
                lambda c: _refuse_loss(c, database.schema, undone, force=force, rolls_back=rolls_back), Mode.READ
            )
            if rolls_back and current != tables.HEAD_REVISION:
                # A rollback needs the newest tables. Migrating runs Alembic again, which unsets its global `context`.
                environment = context.get_context().environment_context
                try:
                    await revisions.upgrade_to_head(database, command.accepted)
                finally:
                    environment.__enter__()
            report = await before_downgrade(command, adk_version, zone, force=force) if rolls_back else None
            await run_revisions(undone)
        if report:
            report.next_command = None
            _say(context, report)


def _run_revisions(
    context: Any, connection: sa.Connection, schema: str | None, prefix: str, undone: Sequence[str]
) -> None:
    revisions.run_revisions(context, schema, connection=connection)
    if "0001" in undone:  # Without a store, ADK may have its tables again.
        stoppers.remove(connection, schema, prefix)


def _refuse_loss(
    connection: sa.Connection, schema: str | None, undone: Sequence[str], *, force: bool, rolls_back: bool
) -> None:
    """Revision 0001 has the sessions, 0002 the upgrade's records, 0003 runs, keys and attachments, 0004 journals."""

    def holds_data(*candidates: sa.Table) -> bool:
        return any(connection.scalar(sa.select(sa.literal_column("1")).select_from(t).limit(1)) for t in candidates)

    to_base, forcing = "0001" in undone, "or add `-x force=true`."
    if undone and not force and policies.hide_rows(connection, schema):
        raise UpgradeError(f"Row-level security may hide what this would destroy. Use a role with BYPASSRLS, {forcing}")
    if "0004" in undone and not force and holds_data(tables.files_to_delete):
        raise UpgradeError(f"A prune has yet to delete some files, and this would forget them. Repeat it, {forcing}")
    if {"0003", "0004"} & set(undone) and not force:
        unfinished = filter(will_go_on, connection.execute(backlog.NOT_ENDED))
        if lost := [run for run in unfinished if "0003" in undone or run.kind in JOURNALED]:
            raise UpgradeError(
                f"Some runs are unfinished, and could not go on after this: {backlog.named(lost)}. "
                f"{backlog.HOW_TO_END_RUNS} Then repeat this, {forcing}"
            )
    if "0003" in undone and not to_base and holds_data(tables.keys, tables.attachments):
        raise UpgradeError(
            "The store is encrypted or holds attachments, which an older revision cannot open. "
            "Export it, and import the file into a new database without those options."
        )
    if rolls_back and not to_base:
        raise UpgradeError("That Alembic revision has no table for the upgrade's phase. Downgrade to base instead.")
    if to_base and not (rolls_back or force) and holds_data(tables.sessions, tables.app_states, tables.user_states):
        raise UpgradeError(
            "The store holds data that is in no ADK table, and this would destroy it. Export it first, then repeat "
            "with `-x force=true`."
        )


def _say(context: Any, report: Report) -> None:
    for line in report.lines():
        context.config.print_stdout("%s", line)
    if not report.ok:
        raise UpgradeError("The upgrade is not finished, and ADK's tables are not fenced. The report above says why.")
