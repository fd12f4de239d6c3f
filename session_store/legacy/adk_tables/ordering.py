"""Orders a session's events where the database has not kept the order of writing.

They are sorted by time. But ADK 1.0 kept whole seconds on MySQL, so a whole turn may have one time. Such ties are
settled by what the events say: a user's message opens its invocation, and a tool's result follows its call.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from session_store.legacy.adk_tables import decode


class Gist(NamedTuple):
    """What an event says about its place. A call is known by its id, or else by its tool's name."""

    invocation: Hashable = None
    from_user: bool = False
    calls: tuple[str, ...] = ()
    results: tuple[str, ...] = ()


def gist_of(row: decode.OldRow) -> Gist:
    """It never raises: the copy reports what is wrong with a row."""

    def named(*spellings: str) -> tuple[str, ...]:
        found = [part[name] for part in (content or {}).get("parts") or () for name in spellings if part.get(name)]
        return tuple(str(each.get("id") or each.get("name")) for each in found)

    try:
        author, content = decode.author_and_content(row)
        calls, results = named("function_call", "functionCall"), named("function_response", "functionResponse")
    except (ValueError, AttributeError, TypeError):
        return Gist(row["invocation_id"])
    return Gist(row["invocation_id"], author == "user", calls, results)


def is_in_doubt(possible: Sequence[tuple[float, ...]]) -> bool:
    """Whether events with these possible times have a tie, or one in the hour that repeats with daylight saving."""
    return len(set(possible)) < len(possible) or any(len(each) > 1 for each in possible)


def order(
    epochs: Sequence[float | None], possible: Sequence[tuple[float, ...]], gists: Sequence[Gist], *, keep_ties: bool
) -> list[int]:
    """The events' places in these lists, in the order of the conversation. `gists` may be empty unless `is_in_doubt`.

    With `keep_ties`, the lists' own order settles ties, as long as no result comes before its call.
    """
    times = [epoch or 0.0 for epoch in epochs]
    places = sorted(range(len(times)), key=times.__getitem__)
    if not gists:
        return places
    if not keep_ties:
        places = list(_with_ties_settled(places, times, gists))
    unanswered: Counter[str] = Counter()
    # The repeated hour counts as one moment, because a result from its second pass may look earlier than its call.
    moments = itertools.groupby(places, lambda place: None if len(possible[place]) > 1 else times[place])
    return [place for _, moment in moments for place in _calls_first(list(moment), gists, unanswered)]


def _with_ties_settled(places: list[int], times: list[float], gists: Sequence[Gist]) -> Iterator[int]:
    spans: dict[Hashable, tuple[float, float, int]] = {}
    for place in places:
        start, _, first = spans.get(gists[place].invocation, (times[place], 0.0, place))
        spans[gists[place].invocation] = start, times[place], first
    # Of two invocations at one moment, the one that began earlier goes first, or else the one that ends earlier.
    by_turn = sorted(places, key=lambda place: (times[place], spans[gists[place].invocation]))
    unanswered: Counter[str] = Counter()
    for _, tied in itertools.groupby(by_turn, lambda place: (times[place], gists[place].invocation)):
        for place in _as_in_a_turn(list(tied), gists, unanswered):
            _note(gists[place], unanswered)
            yield place


def _as_in_a_turn(tied: list[int], gists: Sequence[Gist], unanswered: Counter[str]) -> list[int]:
    """The user's message, results of earlier calls, each call with its result, the rest, and calls still running."""
    messages, calls, rest = [], [], []
    results: dict[str, list[int]] = defaultdict(list)
    for place in tied:
        gist = gists[place]
        if gist.from_user:
            messages.append(place)
        elif gist.calls:
            calls.append(place)
        elif gist.results:
            results[gist.results[0]].append(place)
        else:
            rest.append(place)
    earlier = [waiting.pop() for call, waiting in results.items() if unanswered[call]]
    pairs: list[int] = []
    running: list[int] = []
    for place in calls:
        answers = [results[call].pop() for call in gists[place].calls if results.get(call)]
        (pairs if answers else running).extend([place, *answers])
    return [*messages, *earlier, *pairs, *itertools.chain(*results.values()), *rest, *running]


def _calls_first(moment: list[int], gists: Sequence[Gist], unanswered: Counter[str]) -> Iterator[int]:
    """Holds back each result whose call is still to come in this moment."""
    to_come = Counter(call for place in moment for call in gists[place].calls)
    held: dict[str, list[int]] = defaultdict(list)
    stack = moment[::-1]
    while stack:
        gist = gists[place := stack.pop()]
        if awaited := [call for call in gist.results if to_come[call] and not unanswered[call]]:
            held[awaited[0]].append(place)
            continue
        yield place
        _note(gist, unanswered)
        to_come.subtract(gist.calls)
        stack += reversed([place for call in gist.calls for place in held.pop(call, ())])
    yield from itertools.chain(*held.values())  # Events that each hold the call that another answers.


def _note(gist: Gist, unanswered: Counter[str]) -> None:
    unanswered.update(gist.calls)
    for call in gist.results:
        unanswered[call] = max(unanswered[call] - 1, 0)
