"""Who may read a new SQLite file, and when its log is checkpointed."""

import contextlib
import os
import sqlite3

import pytest

from session_store import ColumnSessionService
from session_store.database.sqlite import checkpoints
from tests.support import KEY, said


@pytest.mark.parametrize("url", ["sqlite:///{}/new.db", "sqlite:///file:{}/new.db?uri=true"])
async def test_only_its_owner_can_read_a_new_file(tmp_path, url):
    async with ColumnSessionService(url.format(tmp_path)) as service:
        await service.create_session(**KEY)
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["new.db", "new.db-wal", "new.db-shm"], 0o600)


async def test_an_existing_file_keeps_its_mode(tmp_path):
    (file := tmp_path / "shared.db").touch()
    file.chmod(0o660)
    async with ColumnSessionService(f"sqlite:///{file}") as service:
        await service.create_session(**KEY)
    assert file.stat().st_mode & 0o777 == 0o660


async def test_the_log_stays_small_and_nobody_can_write_during_a_checkpoint(tmp_path, monkeypatch):
    file, connect, could_write = tmp_path / "s.db", sqlite3.connect, []

    def before(statement):
        if "wal_checkpoint" in statement:
            with contextlib.closing(connect(file, timeout=0)) as writer:
                try:
                    could_write.append(bool(writer.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    could_write.append(False)

    def watched(*arguments, **options):
        (connection := connect(*arguments, **options)).set_trace_callback(before)
        return connection

    monkeypatch.setattr(checkpoints, "HAS_THE_RACE", True)
    monkeypatch.setattr(sqlite3, "connect", watched)
    async with ColumnSessionService(f"sqlite:///{file}") as service:
        session, sizes = await service.create_session(**KEY), []
        for _ in range(200):
            await service.append_event(session, said("x" * 100_000))
            sizes.append(os.path.getsize(f"{file}-wal"))
    assert (set(could_write), len(could_write) > 2) == ({False}, True)
    assert max(sizes) < 1.2 * checkpoints.LOG_BYTES
