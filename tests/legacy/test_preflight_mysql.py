"""What the preflight finds on MySQL and MariaDB."""

import uuid

import pytest
import sqlalchemy as sa

from session_store import legacy
from tests import servers
from tests.conftest import needing_a_server
from tests.legacy.support import assert_holds, restore
from tests.legacy.test_preflight import finding, found, refused
from tests.servers import sql


@pytest.fixture
def url(mysql_url):
    return mysql_url


async def new_reader(url):
    """The URL for a user who may only read."""
    url, user = sa.make_url(url), f"dba_{uuid.uuid4().hex[:8]}"
    await sql(url, f"CREATE USER {user} IDENTIFIED BY 'pw'", f"GRANT SELECT ON `{url.database}`.* TO {user}")
    return url.set(username=user, password="pw").render_as_string(hide_password=False)


@pytest.fixture
def logging_url():
    """A server of its own, with the binary log on."""

    class Logging(servers.LocalMySQL):
        def initialise(self):
            super().initialise()
            self.options += ["--log-bin=binlog", "--server-id=1", "--skip-name-resolve"]

    with needing_a_server(), Logging() as server, servers.new_database(server.url) as url:
        yield url


@pytest.mark.slow
async def test_the_remedies_that_it_names_are_enough(logging_url):
    url = logging_url
    truth = await restore("1.16.0-mariadb", url)
    limited = await new_reader(url)
    await sql(
        url, "CREATE VIEW one AS SELECT 1", "SET GLOBAL binlog_format = STATEMENT", "SET GLOBAL wait_timeout = 60"
    )
    report = await legacy.status(limited)
    blockers = dict.fromkeys(("missing-right", "binlog-format", "binlog-triggers", "unseen-view"), "blocker")
    assert found(report) == blockers | dict.fromkeys(("no-lock-tables", "timeout"), "warning")
    assert finding(report, "replication").severity == "warning"
    for command in (legacy.upgrade, legacy.drop_legacy):
        await refused(command, limited, "GRANT")
        await sql(url, *(each.remedy for each in (await legacy.status(limited)).preflight if each.is_blocker))
        assert (await command(limited)).ok
    await assert_holds(url, truth)


async def test_engines_partitions_and_character_sets_are_named(url, truth):
    await sql(
        url,
        "ALTER TABLE app_states ENGINE = MyISAM, CONVERT TO CHARACTER SET utf8mb3",
        "ALTER TABLE user_states PARTITION BY KEY (app_name) PARTITIONS 2",
    )
    assert found(await legacy.status(url)) == dict.fromkeys(("engine", "encoding", "partitioned"), "warning")
    await refused(legacy.upgrade, url, "ALTER TABLE app_states ENGINE = InnoDB", live=True)
    assert (await legacy.upgrade(url)).phase == "finished"


async def test_partitions_for_retention_block(url, truth):
    await sql(
        url, "ALTER TABLE app_states PARTITION BY RANGE COLUMNS (app_name) (PARTITION p VALUES LESS THAN (MAXVALUE))"
    )
    assert found(await legacy.status(url)) == {"partitioned": "blocker"}
