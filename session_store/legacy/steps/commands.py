"""The public commands. Each can be repeated, killed, and started twice at once."""

from session_store.legacy.steps.job import Job
from session_store.legacy.steps.placing import opened_beside_adk
from session_store.legacy.steps.reports import OnProgress, Report
from session_store.legacy.steps.status import report_status
from session_store.storage.schema import revisions


async def status(url: str, *, legacy_timezone: str | None = None, progress: OnProgress | None = None) -> Report:
    """Says where an upgrade stands, and decodes every row that is not copied yet. It writes nothing.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        legacy_timezone: The zone of the processes that wrote the old rows, such as `Europe/Berlin`. By default the
            zone that an earlier command recorded, or else UTC.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The layout, the phase, what is left to copy, the rows that cannot be read, and the next command.

    Raises:
        InvalidInputError: The URL or the time zone is not valid.
        UpgradeError: A key column of ADK's tables is not text.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        return await report_status(database, legacy_timezone, progress)


async def upgrade(
    url: str,
    *,
    live: bool = False,
    legacy_timezone: str | None = None,
    force_timezone: bool = False,
    adk_version: str | None = None,
    set_aside: bool = False,
    recopy: bool = False,
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Creates the store's tables, copies ADK's into them, and then does what `finish` does.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        live: Turn the bridge on and stop after the copy, so that 1.x and 2.x share the sessions until `finish`.
        legacy_timezone: The zone of the processes that wrote the old rows, such as `Europe/Berlin`. By default the
            zone that an earlier command recorded, or else UTC.
        force_timezone: Use that zone even if the rows contradict it.
        adk_version: The oldest release that must read what is written to ADK's tables, such as `1.16`. By default the
            release that an earlier command recorded, or else the oldest that the tables allow.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Copy the sessions that differ afresh. They lose the fields that only 2.x has.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: A limit on the copy and the verification. It does not hold behind the fence.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), and one alone for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, it names the rows that keep the upgrade from finishing.

    Raises:
        InvalidInputError: The URL, the time zone, the release or `jobs` is not valid, `recopy` is given with `live`,
            or several jobs with a rate limit.
        UpgradeError: The old times contradict the zone, an earlier copy used another, a key column is not text, a
            rollback is unfinished, the store already has sessions of its own, or another SDK's tables rule it out.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url, create=True) as database:
        job = Job(
            database,
            progress,
            set_aside=set_aside,
            recopy=recopy,
            force_timezone=force_timezone,
            max_events_per_second=max_events_per_second,
            jobs=jobs,
            url=url,
        )
        return await job.upgrade(lambda: revisions.upgrade_to_head(database), live, legacy_timezone, adk_version)


async def finish(
    url: str,
    *,
    set_aside: bool = False,
    recopy: bool = False,
    progress: OnProgress | None = None,
    max_events_per_second: float | None = None,
    jobs: int | None = None,
) -> Report:
    """Copies what is left, fences ADK's tables, verifies, and turns the bridge off.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        set_aside: Go on without the rows that cannot be read. They stay in ADK's tables.
        recopy: Copy the sessions that differ afresh. They lose the fields that only 2.x has.
        progress: Called with the name of the current step, how much of it is done, and its total.
        max_events_per_second: A limit on the copy and the verification. It does not hold behind the fence.
        jobs: How many processes copy and verify, this one included. By default one for each core, up to 4 (2 on
            SQLite), and one alone for fewer than 20,000 events or with a rate limit.

    Returns:
        The report. If its `ok` is false, the phase is unchanged and the fence is lifted.

    Raises:
        InvalidInputError: The URL or `jobs` is not valid, or several jobs are given with a rate limit.
        UpgradeError: ADK's tables are missing, or the upgrade has not begun or was rolled back.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        return await Job(
            database,
            progress,
            set_aside=set_aside,
            recopy=recopy,
            max_events_per_second=max_events_per_second,
            jobs=jobs,
            url=url,
        ).finish()


async def verify(url: str, *, progress: OnProgress | None = None) -> Report:
    """Compares ADK's tables with the store's, event by event and state by state. It writes nothing.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report, whose `differences` names the rows that differ.

    Raises:
        InvalidInputError: The URL is not valid.
        UpgradeError: ADK's tables are missing, or no upgrade has begun.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        return await Job(database, progress).verify()


async def rollback(
    url: str, *, adk_version: str | None = None, legacy_timezone: str | None = None, progress: OnProgress | None = None
) -> Report:
    """Writes newer events and state back to ADK's tables, and lifts the fence. The store's tables stay.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        adk_version: The oldest release that must read what is written to ADK's tables, such as `1.16`. By default the
            release that an earlier command recorded, or else the oldest that the tables allow.
        legacy_timezone: The zone of the processes that wrote the old rows, such as `Europe/Berlin`. By default the
            zone that an earlier command recorded, or else UTC.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report, whose `paused_workflows` names what 1.x cannot resume.

    Raises:
        InvalidInputError: The URL or the time zone is not valid, or the release cannot read these tables.
        UpgradeError: ADK's tables are missing, no upgrade has begun, the zone contradicts that of the copy, or a
            session does not fit ADK's tables.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        job = Job(database, progress)
        async with job.alone():
            return await job.rollback(adk_version, legacy_timezone)


async def drop_legacy(url: str, *, progress: OnProgress | None = None) -> Report:
    """Verifies a finished upgrade once more, and drops ADK's tables. No rollback is possible afterwards.

    Args:
        url: The database. A PostgreSQL schema is named in it, as `?schema=NAME`.
        progress: Called with the name of the current step, how much of it is done, and its total.

    Returns:
        The report. If its `ok` is false, nothing was dropped.

    Raises:
        InvalidInputError: The URL is not valid.
        UpgradeError: The upgrade is not finished.
        SchemaError: The store's tables are newer than this package.
        DatabaseError: The database cannot be reached, or refuses a statement.
    """
    async with opened_beside_adk(url) as database:
        return await Job(database, progress).drop_legacy()
