"""The routes for approvers, behind a login."""

import contextlib
import importlib
import sys
from typing import Annotated

import httpx
import pytest
from fastapi import FastAPI, Header
from google.adk.runners import Runner

from session_store import DurableRunner
from session_store.runs import approvals_router
from tests.approvals.support import invoices, record, until
from tests.runs.support import WHERE, asked, durable, until_statuses
from tests.support import ROOT

KIM = {"X-Forwarded-User": "kim"}


def login(x_forwarded_user: Annotated[str | None, Header()] = None):
    return x_forwarded_user


@contextlib.asynccontextmanager
async def client_of(api):
    transport = httpx.ASGITransport(api, raise_app_exceptions=False)
    async with api.router.lifespan_context(api), httpx.AsyncClient(transport=transport, base_url="http://t") as client:
        yield client


@contextlib.asynccontextmanager
async def behind_a_login(runner):
    api = FastAPI()
    api.include_router(approvals_router(runner, answered_by=login))
    async with runner, client_of(api) as client:
        yield client


async def listed(client, **query):
    return (await client.get("/approvals", params=query, headers=KIM)).raise_for_status().json()["items"]


@pytest.mark.parametrize("kind", [Runner, DurableRunner])
@pytest.mark.parametrize("names_the_event", [True, False])
async def test_a_click_counts_once_and_under_the_logins_name(service, session, kind, names_the_event):
    runner = kind(app_name="shop", node=invoices(paid := []), session_service=service)
    await asked(runner)
    async with behind_a_login(runner) as client:
        [seen] = await listed(client)
        click = WHERE | {"id": "approve", "response": True, "answered_by": "director"}
        click |= {"event_id": seen["event_id"]} if names_the_event else {}
        senders = ({}, {"X-Forwarded-User": "deadline"}, KIM, KIM)
        codes = [(await client.post("/approvals/answer", json=click, headers=each)).status_code for each in senders]
        assert (codes, paid) == ([401, 403, 200, 409], [20])
        click |= {"event_id": (await listed(client))[0]["event_id"]}
        (await client.post("/approvals/answer", json=click, headers=KIM)).raise_for_status()
        decisions = await listed(client, status="answered", answered_by="kim", since="2020-01-01T00:00:00Z")
    assert ([each["message"] for each in decisions], paid) == (["Pay 20?", "Pay 9000?"], [20, 9000])


async def test_an_approval_whose_run_failed_is_listed_and_retried(url, service, session):
    runner = durable(service, invoices(paid := [], [20], [RuntimeError("The bank is down.")]))
    await asked(runner)
    async with behind_a_login(runner) as client:
        click = WHERE | {"id": "approve", "response": True}
        assert (await client.post("/approvals/answer", json=click, headers=KIM)).status_code == 500
        [failed] = await listed(client, status="failed")
        assert (failed["answer"], failed["answered_by"], failed["outcome"]) == ({"result": True}, "kim", "failed")
        retry = WHERE | {"run": failed["run"]}
        assert (await client.post("/approvals/retry", json=retry)).status_code == 401
        assert (await client.post("/approvals/retry", json=retry, headers=KIM)).status_code == 202
        await until_statuses(url, "finished", "finished")
        assert (await client.post("/approvals/retry", json=retry, headers=KIM)).json()["reason"] == "not_retryable"
        assert (await listed(client, status="failed"), paid) == ([], [20])


async def test_the_examples_server_announces_a_purchase_and_records_its_approver(sqlite_url, monkeypatch, capsys):
    monkeypatch.setenv("SESSION_STORE_URL", sqlite_url)
    monkeypatch.syspath_prepend(ROOT / "examples")
    for name in [name for name in sys.modules if name.startswith("purchase_approval")]:
        monkeypatch.delitem(sys.modules, name)
    server = importlib.import_module("purchase_approval.server")

    async def announced():
        return [each for each in await listed(client) if each["deadline"]]

    async with client_of(server.api) as client:
        runs = "/apps/purchase_approval/users/u/sessions/s/runs"
        await client.post(runs, json={"newMessage": {"parts": [{"text": "1200"}]}}, headers=KIM)
        [question] = await until(announced)
        reply = {"id": question["id"], "name": question["name"], "response": {"approved": True}}
        await client.post(runs, json={"newMessage": {"parts": [{"functionResponse": reply}]}}, headers=KIM)
        await until_statuses(sqlite_url, "finished", "finished")
        assert await record(server.service, "answered_by", "outcome") == [("kim", "finished")]
    assert "told the manager: Approve a purchase of 1200.00?" in capsys.readouterr().out
