"""What `pytest --short` leaves out to fit CI's time: most repeats of a PostgreSQL test on other databases."""

# The fixtures that repeat a test for each database, and their values on PostgreSQL.
ON_POSTGRESQL = {"url": "postgresql", "kit_url": "postgresql", "driver_url": "postgresql+asyncpg"}
ON_EVERY_DATABASE = (
    "tests/kit/test_our_service.py::TestColumnSessionService",
    "tests/released/test_databases.py::test_a_service_migrates",
    "tests/released/test_databases.py::test_a_releases_fence",
    "tests/released/test_deploy.py",
    "tests/released/test_runs.py::test_sessions_and_ended_runs",
    "tests/released/test_runs.py::test_migration",
    "tests/runs/recovery/test_generated.py::test_a_seeded_sample",
    "tests/runs/test_recovery.py",
    "tests/test_columns.py",
    "tests/test_schema.py",
)


def repeats_among(items):
    ids = {item.nodeid for item in items}

    def is_a_repeat(item):
        given = item.callspec.params if hasattr(item, "callspec") else {}
        test, _, case = item.nodeid.partition("[")
        return not test.startswith(ON_EVERY_DATABASE) and any(
            str(given.get(fixture)).startswith(("sqlite", "mysql"))
            and given[fixture] in case
            and f"{test}[{case.replace(given[fixture], value, 1)}" in ids
            for fixture, value in ON_POSTGRESQL.items()
        )

    return {item for item in items if is_a_repeat(item)}
