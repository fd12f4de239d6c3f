"""With `legacy/` deleted and the plain `Store` in the bridge's place, every operation still works."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT

EVERY_OPERATION = """
import asyncio, datetime, importlib.util, io, sys
from google.adk.events import Event
from session_store import ColumnSessionService, operations
from tests.support import KEY, approval_runner, run_turn

assert importlib.util.find_spec("session_store.legacy") is None

async def main(service):
    async def ids():
        return sorted(each.id for each in (await service.list_sessions(app_name="shop")).sessions)

    await service.create_session(**KEY, state={"user:tier": "gold", "app:open": True})
    await run_turn(approval_runner(service), KEY, "1200")
    [waiting] = (await operations.list_interrupts(service)).items
    assert (await run_turn(approval_runner(service), KEY, waiting.reply({"approved": True})))[-1].output
    assert len((await operations.page_events(service, **KEY)).items) == len((await service.get_session(**KEY)).events)

    exported = io.BytesIO()
    await operations.export_sessions(service, exported)
    await service.delete_session(**KEY)
    assert await service.get_session(**KEY) is None
    assert (await operations.import_sessions(service, io.BytesIO(exported.getvalue())))["sessions"] == 1

    old = await service.create_session(app_name="shop", user_id="bob", session_id="old")
    await service.append_event(old, Event(timestamp=1))
    await service.create_session(app_name="shop", user_id="bob", session_id="new", state={"user:k": 1})
    assert (await operations.prune(service, older_than=datetime.timedelta(days=1)))["sessions"] == 1
    assert await ids() == ["new", "s1"]

    assert await operations.erase_user(service, user_id="alice") == {"sessions": 1, "files": 0}
    assert await service.get_user_state(app_name="shop", user_id="alice") == {}
    [left] = (await operations.page_sessions(service)).items
    assert left.state == {"app:open": True, "user:k": 1}
    await service.delete_app(app_name="shop")
    assert await ids() == []
    assert (await service.create_session(app_name="shop", user_id="bob")).state == {}

asyncio.run(main(ColumnSessionService(sys.argv[1])))
"""


def test_every_operation_works_without_the_bridge(url, tmp_path):
    for folder in ("session_store", "alembic"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("legacy"))
    service = tmp_path / "session_store" / "service.py"
    seam, plain = "legacy.bridge import BridgedStore", "storage.store import Store as BridgedStore"
    service.write_text(service.read_text().replace(seam, plain))
    command, environment = [sys.executable, "-c", EVERY_OPERATION, url], os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
