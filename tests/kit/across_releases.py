"""Steps that test_across_releases.py runs under each ADK release. Each prints its findings as JSON."""

import asyncio
import functools
import json
import os
import pickle
import sys
from pathlib import Path

from google.adk.sessions.sqlite_session_service import SqliteSessionService

from session_store import ColumnSessionService
from session_store.testing.checks.fields import VARIANTS, EventSampler
from session_store.testing.restarts.legs import RunSetup
from session_store.testing.restarts.scenario import ScenarioRun
from session_store.testing.running.run_check import SCENARIOS
from session_store.testing.support.comparing import as_plain, differences
from session_store.testing.support.events import event


def key(folder, name):
    return {"app_name": folder.name, "user_id": "user", "session_id": name}


def scenario_runs(url, folder, scenario):
    """On our service, and on one of ADK's, which shows whether ADK itself can resume across the two releases."""
    services = {
        "ours": functools.partial(ColumnSessionService, url),
        "adk": functools.partial(SqliteSessionService, str(folder / "adk.db")),
    }
    where = key(folder, scenario.name)
    return {name: ScenarioRun(scenario, RunSetup(s, scenario.build, where)) for name, s in services.items()}


async def write_every_field(url, folder):
    events = [EventSampler(variant).event() for variant in range(VARIANTS)]
    sent = as_plain(events)
    async with ColumnSessionService(url) as service:
        session = await service.create_session(**key(folder, "fields"))
        await service.append_events(session, events)
    return sent


def common_part(value, other):
    """Leaves out the fields that only one of the two releases has."""
    if isinstance(value, dict) and isinstance(other, dict):
        return {name: common_part(item, other[name]) for name, item in value.items() if name in other}
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return [common_part(*pair) for pair in zip(value, other, strict=True)]
    return value


async def lost_fields(url, folder, sent, *, appending):
    async with ColumnSessionService(url) as service:
        session = await service.get_session(**key(folder, "fields"))
        loaded = as_plain(session.events[: len(sent)])
        if appending:
            await service.append_event(session, event("from another release"))
            sent, loaded = common_part(sent, loaded), common_part(loaded, sent)
    return list(differences(sent, loaded, "events"))


def write(url, folder):
    histories = {}
    for name, scenario in SCENARIOS.items():
        for service, scenario_run in scenario_runs(url, folder, scenario).items():
            scenario_run.problem(last=1)
            histories[name, service] = scenario_run.history
    (folder / "written").write_bytes(pickle.dumps((asyncio.run(write_every_field(url, folder)), histories)))


def read(url, folder):
    sent, histories = pickle.loads((folder / "written").read_bytes())
    found = {"lost": asyncio.run(lost_fields(url, folder, sent, appending=True)), "resumed": [], "failed": {}}
    for name, scenario in SCENARIOS.items():
        both = scenario_runs(url, folder, scenario)
        for service, scenario_run in both.items():
            scenario_run.history = histories[name, service]
        if (problem := both["ours"].problem(first=2)) is None:
            found["resumed"].append(name)
        elif both["adk"].problem(first=2) is None:
            found["failed"][name] = problem
    return found


def read_again(url, folder):
    sent, _ = pickle.loads((folder / "written").read_bytes())
    return asyncio.run(lost_fields(url, folder, sent, appending=False))


if __name__ == "__main__":
    step = {"write": write, "read": read, "read-again": read_again}[sys.argv[1]]
    print(json.dumps(step(os.environ["SESSION_STORE_URL"], Path(sys.argv[2]))))
