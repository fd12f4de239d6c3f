"""Pushes to the trigger routes of two ADK servers on one PostgreSQL."""

import asyncio
import base64
import json
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI
from google.adk.cli.trigger_routes import TriggerRouter

from session_store import ColumnSessionService, DurableRunner
from session_store.adk import triggers
from session_store.errors import DependencyError
from session_store.serving.triggers import count_once
from tests import servers
from tests.front_ends.shop import clerk
from tests.front_ends.support import Order, adk_server, post, serving
from tests.runs.http_support import until


@pytest.fixture(scope="module")
def pair(folder, shared_url):
    with serving(folder, shared_url, *[adk_server(trigger_sources=["pubsub", "eventarc"])] * 2) as started:
        yield started


@pytest.fixture
async def runner(shared_url):
    async with ColumnSessionService(shared_url) as service:
        yield DurableRunner(app_name="shop", agent=clerk(), session_service=service)


def wrapped(order, **more):
    data = base64.b64encode(json.dumps({"order": order.word}).encode()).decode()
    return {"message": {"data": data, "messageId": order.word} | more, "subscription": f"projects/p/s/{order.word}"}


def pubsub(order, **more):
    return "pubsub", {"json": wrapped(order, **more)}


def pubsub_through_eventarc(order):
    return "eventarc", {"json": wrapped(order), "headers": {"ce-id": order.word, "ce-source": f"//{order.word}"}}


def without_headers(order):
    return "eventarc", {"json": wrapped(order)}


def structured(order):
    return "eventarc", {"json": {"id": order.word, "source": f"//{order.word}", "data": {"order": order.word}}}


def of_a_file(order, id="1"):
    headers = {"ce-id": id, "ce-source": f"//{order.word}"}
    return "eventarc", {"json": {"id": "bucket/file/7", "order": order.word}, "headers": headers}


async def push(server, message):
    source, request = message
    return (await post(f"{server.url}/apps/shop/trigger/{source}", **request)).status_code


async def runs_of(url, order):
    query = "SELECT user_id, session_id, status FROM store_runs WHERE user_id LIKE :user"
    return await servers.sql(url, query, user=f"%{order.word}")


@pytest.mark.parametrize("form", [pubsub, pubsub_through_eventarc, without_headers, structured, of_a_file])
async def test_deliveries_at_once_during_the_run_and_after_it_pay_once(pair, order, form):
    at_once = await order.held(asyncio.gather(*(push(server, form(order)) for server in pair * 2)))
    during = asyncio.ensure_future(push(pair[1], form(order)))
    done, _ = await asyncio.wait([at_once, during], timeout=0.2)
    order.release()
    statuses = [*await at_once, await during, await push(pair[0], form(order))]
    assert (done, statuses, len(order.payments)) == (set(), [200] * 6, 1)


async def test_other_messages_are_not_taken_for_redeliveries(pair, order):
    _, elsewhere = pubsub(order)
    elsewhere["json"]["subscription"] += "-audit"
    messages = [
        pubsub(order),
        pubsub(order, messageId="2"),
        ("pubsub", elsewhere),
        of_a_file(order),
        of_a_file(order, "2"),
    ]
    messages += [pubsub(order, messageId=None)] * 2
    assert [await push(pair[0], message) for message in messages] == [200] * 7
    assert len(set(order.payments)) == 7


async def test_the_order_of_attributes_does_not_count_but_other_data_is_refused(pair, order):
    sent = [{"a": "1", "b": "2"}, {"b": "2", "a": "1"}, {"a": "other"}]
    assert [await push(pair[0], pubsub(order, attributes=each)) for each in sent] == [200, 200, 500]
    assert len(order.payments) == 1


@pytest.mark.parametrize("id", ["1", None])
async def test_adks_retries_after_a_rate_limit_go_on_from_the_step(pair, order, id):
    order.fails_with(*["429 RESOURCE_EXHAUSTED"] * 3)
    assert (await push(pair[0], pubsub(order, messageId=id)), len(order.payments)) == (200, 1)


async def test_a_failed_run_is_not_acknowledged_and_its_redelivery_goes_on(pair, order, shared_url, runner):
    order.fails_with("down", "down")
    assert [await push(pair[n % 2], pubsub(order)) for n in range(4)] == [500, 500, 200, 200]
    [(user_id, session_id, status)] = await runs_of(shared_url, order)
    session = await runner.session_service.get_session(app_name="shop", user_id=user_id, session_id=session_id)
    said = [event.content.parts[0].text for event in session.events if event.content and event.content.parts[0].text]
    assert (status, said[1:], len(order.payments)) == ("finished", [order.answer], 1)


async def test_a_cancelled_run_is_acknowledged_and_not_run_again(pair, order, shared_url, runner):
    paying = await order.held(push(pair[0], pubsub(order)))
    [(user_id, session_id, _)] = await runs_of(shared_url, order)
    await runner.cancel(user_id=user_id, session_id=session_id)
    assert (await paying, await push(pair[1], pubsub(order)), len(order.payments)) == (200, 200, 1)


async def test_a_run_that_was_given_up_waits_for_an_operator(pair, order, shared_url, runner):
    order.fails_with("down")
    await push(pair[0], pubsub(order))
    [(user_id, session_id, _)] = await runs_of(shared_url, order)
    await servers.sql(shared_url, "UPDATE store_runs SET status = 'given_up' WHERE session_id = :id", id=session_id)
    assert await push(pair[0], pubsub(order)) == 500
    await runner.retry(user_id=user_id, session_id=session_id)
    assert (await push(pair[0], pubsub(order)), len(order.payments)) == (200, 1)
    await runner.close()


async def test_waiting_redeliveries_keep_no_other_message_out(pair, order):
    """These servers run two triggers at once."""
    paying = await order.held(push(pair[0], pubsub(order)))
    waiting = asyncio.gather(*(push(pair[0], pubsub(order)) for _ in range(3)))
    await asyncio.sleep(0.3)
    assert await push(pair[0], pubsub(Order())) == 200
    order.release()
    assert [await paying, *await waiting] == [200] * 4


async def test_after_a_kill_in_the_tool_the_redelivery_meets_the_recovery(pair, order, shared_url):
    """This ends the first server."""

    async def is_paying_again():
        return len(order.payments) == 2

    paying = await order.held(push(pair[0], pubsub(order)))
    pair[0].process.kill()
    with pytest.raises(httpx.TransportError):
        await paying
    redelivery = asyncio.ensure_future(push(pair[1], pubsub(order)))
    await until(is_paying_again)
    assert not redelivery.done()
    order.release()
    assert (await redelivery, await push(pair[1], pubsub(order))) == (200, 200)
    first, again = order.payments
    assert (again, [status for *_, status in await runs_of(shared_url, order)]) == (first, ["finished"])


@pytest.fixture
def probed_afresh():
    triggers._router.cache_clear()
    yield
    triggers._router.cache_clear()


def test_a_server_does_not_start_if_adks_triggers_have_changed(monkeypatch, probed_afresh):
    monkeypatch.setattr(TriggerRouter, "_run_agent_with_retry", lambda *_, **__: asyncio.sleep(0))
    with pytest.raises(DependencyError, match="how its triggers run an agent"):
        count_once(SimpleNamespace(trigger_sources=["pubsub"]), FastAPI())


def test_a_server_does_not_start_with_a_trigger_that_is_new_to_us(monkeypatch, probed_afresh):
    monkeypatch.setattr(TriggerRouter, "VALID_TRIGGER_SOURCES", ["pubsub", "eventarc", "kafka"])
    with pytest.raises(DependencyError, match="kafka"):
        count_once(SimpleNamespace(trigger_sources=["kafka"]), FastAPI())
