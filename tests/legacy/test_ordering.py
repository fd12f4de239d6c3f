"""Events with one time, as ADK 1.0 stored a whole turn on MySQL, come out in the order of the conversation."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from session_store import ColumnSessionService, legacy
from session_store.database.connect import opened
from session_store.legacy.adk_tables.ordering import Gist, order
from session_store.legacy.reading import read_sessions
from session_store.storage.whole import ReadOptions
from tests.legacy.support import PICKLED, key_of, kind_of, old_append, restore
from tests.servers import sql


@st.composite
def conversations(draw, ids=("unique", "reused")):
    """Turns of a message, rounds of parallel calls with their results, and an answer. Each event has its second."""
    gists, numbers, reused = [], itertools.count(), draw(st.sampled_from(ids)) == "reused"
    for turn, rounds in enumerate(draw(st.lists(st.lists(st.integers(1, 2), max_size=3), min_size=1, max_size=4))):
        gists.append(Gist(turn, from_user=True))
        for width in rounds:
            calls = tuple(str(place if reused else next(numbers)) for place in range(width))
            gists += [Gist(turn, calls=calls), Gist(turn, results=calls)]
        gists.append(Gist(turn))
    steps = draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=len(gists), max_size=len(gists)))
    return list(zip(itertools.accumulate(steps, initial=1.0), gists, strict=False))


def ordered(events, keep_ties):
    epochs, gists = zip(*events, strict=True)
    places = order(epochs, [(epoch,) for epoch in epochs], gists, keep_ties=keep_ties)
    assert sorted(places) == list(range(len(events)))
    return [events[place] for place in places]


@given(conversations().flatmap(st.permutations), st.booleans())
def test_no_result_comes_before_its_call(events, keep_ties):
    found = ordered(events, keep_ties)
    assert [epoch for epoch, _ in found] == sorted(epoch for epoch, _ in events)
    called = set()
    for _, gist in found:
        assert called >= set(gist.results)
        called |= set(gist.calls)


@given(conversations(["unique"]).flatmap(st.permutations))
def test_each_turn_stays_together_and_each_call_is_followed_by_its_result(events):
    turns = [list(turn) for _, turn in itertools.groupby((gist for _, gist in ordered(events, False)), lambda g: g[0])]
    assert len(turns) == len({gist.invocation for _, gist in events})
    for first, *between, last in turns:
        assert (first.from_user, last) == (True, Gist(last.invocation))
        assert [gist.calls for gist in between[::2]] == [gist.results for gist in between[1::2]]


@given(conversations())
def test_an_order_that_the_database_kept_stays(events):
    assert ordered(events, True) == events


def test_a_result_in_the_second_pass_of_the_repeated_hour_follows_its_call():
    possible, gists = [(10.0, 3610.0), (3599.0, 7199.0)], [Gist(results=("c",)), Gist(calls=("c",))]
    assert order([10.0, 3599.0], possible, gists, keep_ties=False) == [1, 0]


@pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True, ids=["on-postgresql", "on-mysql"])
async def test_an_upgrade_and_an_export_put_a_call_before_its_result(url):
    session = next(each for each in (await restore(PICKLED[kind_of(url)], url))["sessions"] if not each["events"])
    # Both their ids and their order of writing are the wrong way round.
    for id, kind in (("a", "function_response"), ("b", "function_call")):
        await old_append(url, session, id=id)
        content = json.dumps({"role": "model", "parts": [{kind: {"name": "pay"}}]})
        await sql(url, "UPDATE events SET author = 'bot', content = :content WHERE id = :id", content=content, id=id)
    async with opened(url) as database:
        [exported] = [each async for each in read_sessions(database, ReadOptions(**key_of(session)))]
    assert (await legacy.upgrade(url)).ok
    async with ColumnSessionService(url) as service:
        upgraded = await service.get_session(**key_of(session))
    assert [event.id for event in upgraded.events] == [event.id for event in exported.events] == ["b", "a"]
