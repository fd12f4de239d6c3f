"""What plain SQL sees, and what the service makes of rows that it did not write."""

import json
import logging
from typing import Any

import pytest
from google.adk.events import Event
from pydantic import BaseModel

from session_store.errors import UnreadableEventError
from tests.servers import sql
from tests.support import KEY, said


def parsed(value, url):
    return value if url.startswith("postgresql") else json.loads(value)


async def test_workflow_fields_have_their_own_columns(url, service, session):
    await service.append_event(session, Event(output=False, route=[1, "a"], node_path="w@1/n@1", isolation_scope="c1"))
    [(seq, node_path, scope, node_info, output, route, overflow)] = await sql(
        url, "SELECT seq, node_path, isolation_scope, node_info, output, route, overflow FROM store_events"
    )
    assert (seq, node_path, scope, overflow) == (1, "w@1/n@1", "c1", None)
    assert [parsed(value, url) for value in (node_info, output, route)] == [{"path": "w@1/n@1"}, False, [1, "a"]]


async def test_nul_in_one_event_leaves_the_plain_columns_readable(url, service, session):
    await service.append_event(session, said("a\0b", author="odd\0one"))
    await service.append_event(session, said("plain"))
    assert await sql(url, "SELECT author FROM store_events ORDER BY seq") == [("odd\ufffdone",), ("agent",)]
    assert (await service.get_session(**KEY)).events[0].author == "odd\0one"


async def test_keys_of_a_later_release_load_with_one_warning_and_stay_stored(url, service, session, caplog):
    unknown = f"later_{url[:5]}"
    for _ in range(2):
        await service.append_event(session, said("hi"))
    actions = json.dumps({"escalate": True, unknown: 1})
    await sql(url, "UPDATE store_events SET actions = :actions", actions=actions)
    with caplog.at_level(logging.WARNING):
        loaded = await service.get_session(**KEY)
        await service.append_event(loaded, said("more"))
    assert [event.actions.escalate for event in loaded.events] == [True, True, None]
    assert len([record for record in caplog.records if unknown in record.message]) == 1
    [(kept,)] = await sql(url, "SELECT actions FROM store_events WHERE seq = 1")
    assert parsed(kept, url) == {"escalate": True, unknown: 1}


async def test_unknown_keys_at_any_depth_do_not_hide_the_rest(url, service, session):
    await service.append_event(session, said("hi"))
    content = json.dumps({"parts": [{"text": "hi", "smell": 1}, {"function_call": {"name": "f", "colour": 2}}]})
    await sql(url, "UPDATE store_events SET content = :c, overflow = :o", c=content, o='{"state": {"x": 1}}')
    [event] = (await service.get_session(**KEY)).events
    assert (event.content.parts[0].text, event.get_function_calls()[0].name) == ("hi", "f")
    assert event.actions.state_delta == {}


async def test_a_damaged_row_is_named(url, service, session):
    await service.append_event(session, said("hi"))
    await sql(url, "UPDATE store_events SET content = :c", c='{"parts": 7}')
    with pytest.raises(UnreadableEventError, match=r"Event 1 of session 's1'.*content\.parts"):
        await service.get_session(**KEY)


async def test_an_append_without_shared_keys_writes_no_shared_row(url, service, session):
    await service.append_event(session, Event(state={"own": 1}))
    assert await sql(url, "SELECT name FROM store_session_states") == [("own",)]
    assert await sql(url, "SELECT name FROM store_user_states UNION ALL SELECT name FROM store_app_states") == []


async def test_infinity_in_a_models_free_form_field_is_kept(service, session):
    class Scores(BaseModel):
        by_name: dict[str, Any]

    scores = Scores(by_name={"best": [float("inf")], "none": None})
    await service.append_event(session, Event(output=scores, state={"k": scores}))
    loaded = await service.get_session(**KEY)
    assert loaded.events[0].output == loaded.state["k"] == scores.model_dump()
