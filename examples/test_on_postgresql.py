"""Runs the kit on PostgreSQL: the one at TEST_DATABASE_URL if that is set, or else one in a container."""

import functools
import os

import pytest

from session_store import ColumnSessionService
from session_store.testing import SessionServiceSuite


@pytest.fixture(scope="session")
def database_url():
    if url := os.environ.get("TEST_DATABASE_URL"):
        yield url
        return
    from testcontainers.community.postgres import PostgresContainer

    with PostgresContainer("postgres:17", driver="asyncpg") as postgres:
        yield postgres.get_connection_url()


class TestOnPostgreSQL(SessionServiceSuite):
    @pytest.fixture
    def open_service(self, database_url):
        # Put your own service here. It gets the URL, as a container cannot be sent to another process.
        return functools.partial(ColumnSessionService, database_url)
