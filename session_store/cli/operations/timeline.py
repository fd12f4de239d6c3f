"""Formats one session for `session-store show`."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from google.adk.sessions.session import Session

from session_store.cli.operations.tree import draw, trees_of
from session_store.cli.output import say_json
from session_store.events.documents import Document
from session_store.events.flatten import WIDEST_LIMITS, flatten
from session_store.events.interrupts import signals_of
from session_store.events.jsontext import dumps
from session_store.operations.masking import masked
from session_store.storage.runs.run_rows import RunInfo, Status
from session_store.terminal import as_time, shortened

_VALUE_CHARACTERS = 200


def was_cut_off(run: RunInfo) -> bool:
    """A run that recovery has finished does not count, and neither does one that was cancelled while it waited."""
    if run.status == Status.FAILED:
        return " " in (run.error or "")  # It was stopped for this reason. Otherwise `error` is an exception's class.
    return run.status in (Status.ABANDONED, Status.GIVEN_UP) or (run.status == Status.CANCELLED and run.attempts > 0)


def _document(session: Session, show_credentials: bool) -> Document:
    """Masked as a whole, because an auth request in one event names the state key that another fills."""
    events = [flatten(event, WIDEST_LIMITS) for event in session.events]
    document = {"state": session.state, "events": events}
    return document if show_credentials else masked(document)


def describe(
    session: Session, standing: Document, waiting: set[str], cut_off: list[RunInfo], full: bool, show_credentials: bool
) -> Iterator[str]:
    def shown(value: Any) -> str:
        text = value if isinstance(value, _Unquoted) else dumps(value)
        return text if full else shortened(text, _VALUE_CHARACTERS)

    marks: dict[int, list[str]] = {}
    for run in cut_off:
        why = ". ".join(filter(None, ["recovery has yet to finish it" * (run.status == Status.ABANDONED), run.error]))
        mark = f"      CUT OFF run {run.number}, {run.status}" + (f": {why}" if why else "")
        marks.setdefault(len(session.events) if run.end_seq is None else run.end_seq, []).append(mark)

    yield f"Session {session.id} of {session.user_id} in {session.app_name}: {len(session.events)} events"
    yield _in_words(standing, shown)
    for node in standing["asks_twice"]:
        yield f"ASKS TWICE: {node} has several open approvals, and each that is given runs what follows."
    events = _document(session, show_credentials)["events"]
    for root in trees_of(events, waiting).values():
        yield from ("", *draw(root, shown))
    yield from ("", *marks.get(0, ()))
    last_asked = {id: seq for seq, event in enumerate(events, start=1) for id in _asked(event)}
    for seq, event in enumerate(events, start=1):
        yield f"{seq:>4}  {as_time(event['timestamp'])}  {event['node_info']['path'] or event['author']}"
        still_open = {id for id in waiting if last_asked.get(id) == seq}
        for label, value in _details(event, still_open):
            yield f"      {label:<8}{shown(value)}"
        yield from marks.get(seq, ())


def _in_words(standing: Document, shown: Callable[[Any], str]) -> str:
    where = "at" if standing["outcome"] in ("waiting", "failed", "stopped", "answered") else "after"
    words = [standing["outcome"].upper()]
    words += [f" {where} {standing['node']}"] if standing["node"] else []
    words += [f" since {as_time(standing['since'])}"] if standing["since"] else []
    return "".join(words) + (f": {shown(_Unquoted(standing['reason']))}" if standing["reason"] else "")


class _Unquoted(str):
    """Text that is printed as it is, not as JSON."""


def _asked(event: Document) -> set[str]:
    signals = signals_of(event)
    return set(signals.asks) if signals else set()


def _details(event: Document, still_open: set[str]) -> Iterator[tuple[str, Any]]:
    asked = _asked(event)
    for part in event.get("content", {}).get("parts", ()):
        if call := part.get("function_call"):
            label = "WAITING" if call.get("id") in still_open else "paused" if call.get("id") in asked else "call"
            arguments = call.get("args") or {}
            yield label, _Unquoted(f"{call.get('name')} {dumps(arguments.get('message') or arguments)}")
            if call.get("id") in asked:
                yield "id", _Unquoted(call["id"])
                yield from [("payload", arguments["payload"])] if arguments.get("payload") is not None else []
        elif response := part.get("function_response"):
            yield "reply" if event["author"] == "user" else "result", response.get("response")
        elif "text" in part:
            yield "thought" if part.get("thought") else "text", _Unquoted(part["text"])
        else:
            yield "part", _Unquoted(", ".join(part))
    actions = event["actions"]
    for label, value in (
        ("route", actions.get("route")),
        ("output", event.get("output")),
        ("state", actions.get("state_delta")),
        ("rewind", actions.get("rewind_before_invocation_id")),
    ):
        if value is not None:
            yield label, value
    if errors := [event[name] for name in ("error_code", "error_message") if name in event]:
        yield "ERROR", _Unquoted(": ".join(errors))


def show_json(
    session: Session, standing: Document, waiting: set[str], cut_off: list[RunInfo], show_credentials: bool
) -> None:
    fields = {name: getattr(session, name) for name in ("id", "app_name", "user_id", "last_update_time")}
    fields |= _document(session, show_credentials)
    runs = list(map(dataclasses.asdict, cut_off))
    trees = {name: root.as_document()["children"] for name, root in trees_of(fields["events"], waiting).items()}
    say_json(fields | standing | {"open_interrupts": sorted(waiting), "cut_off_runs": runs, "trees": trees})
