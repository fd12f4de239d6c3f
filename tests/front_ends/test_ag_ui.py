"""The manual's recipe for ag-ui-adk, as printed, in two servers on one PostgreSQL."""

import asyncio
import json

import httpx
import pytest

from session_store import ColumnSessionService
from tests import servers
from tests.front_ends.support import Order, post, printed, serving
from tests.runs.http_support import until


@pytest.fixture(scope="module")
def pair(folder, shared_url):
    with serving(folder, shared_url, *[printed("ag_ui_adk")] * 2) as started:
        yield started


async def send(server, *orders):
    """A client sends its thread's whole history each time. Returns the text of the answer."""
    messages = [{"id": each.word, "role": "user", "content": each.word} for each in orders]
    request = {"threadId": orders[0].word, "runId": "run", "messages": messages}
    response = await post(server.url, json=request | {"state": {}, "tools": [], "context": [], "forwardedProps": {}})
    events = [json.loads(line[5:]) for line in response.text.splitlines() if line.startswith("data:")]
    assert events[-1]["type"] == "RUN_FINISHED", events[-1]
    return "".join(each["delta"] for each in events if each["type"] == "TEXT_MESSAGE_CONTENT")


async def runs_of(url, order):
    query = "SELECT app_name, user_id, status FROM store_runs WHERE session_id = :id ORDER BY number"
    return await servers.sql(url, query, id=order.word)


async def test_a_thread_goes_on_on_another_replica_and_a_seen_message_does_not_run(pair, order, shared_url):
    second = Order()
    answers = [await send(pair[0], order), await send(pair[1], order), await send(pair[1], order, second)]
    assert (answers, len(order.payments), len(second.payments)) == ([order.answer, "", second.answer], 1, 1)
    assert [status for *_, status in await runs_of(shared_url, order)] == ["finished"] * 2


async def test_a_message_sent_to_two_replicas_at_once_pays_once(pair, order, shared_url):
    both = await order.held(asyncio.gather(*(send(server, order) for server in pair)))
    order.release()
    assert order.answer in await both
    assert (len(order.payments), len(await runs_of(shared_url, order))) == (1, 1)


async def test_after_a_kill_in_the_tool_the_other_replica_finishes_the_run(pair, order, shared_url):
    """This ends the first server."""

    async def has_finished():
        return (await runs_of(shared_url, order))[0][2] == "finished"

    order.kills_its_server()
    with pytest.raises(httpx.TransportError):
        await send(pair[0], order)
    assert await send(pair[1], order) == ""
    await until(has_finished)
    [(app_name, user_id, _)] = await runs_of(shared_url, order)
    async with ColumnSessionService(shared_url) as service:
        session = await service.get_session(app_name=app_name, user_id=user_id, session_id=order.word)
    said = [event.content.parts[0].text for event in session.events if event.content and event.content.parts[0].text]
    assert (said, len(order.payments), len(set(order.payments))) == ([order.word, order.answer], 2, 1)
