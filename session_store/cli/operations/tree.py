"""Draws each invocation of a workflow as a tree of its nodes, for `session-store show`."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from session_store.events.documents import Document
from session_store.events.interrupts import function_calls, function_responses, signals_of
from session_store.terminal import as_time

# Deeper nodes are drawn at this depth, with the rest of their path.
_MOST_LEVELS = 30


@dataclasses.dataclass
class Node:
    """One run of a node. A node that has left no event, and has no child that did, is not known."""

    name: str
    # The time of the event before its first, of the same invocation. ADK stores none for a node's start.
    start: float
    end: float
    attempts: int = 0
    route: Any = None
    # The code of the error that is its last event.
    error: str | None = None
    # Each has the interrupt's id, the function's name and arguments, and a status of "open" or "closed".
    questions: list[Document] = dataclasses.field(default_factory=list)
    children: dict[str, "Node"] = dataclasses.field(default_factory=dict)

    def as_document(self) -> Document:
        return vars(self) | {"children": [child.as_document() for child in self.children.values()]}


def trees_of(events: list[Document], waiting: set[str]) -> dict[str, Node]:
    """By invocation, for those in which a node has others below it. Each root stands for the invocation itself."""
    roots: dict[str, Node] = {}
    questions: dict[str, Document] = {}
    failed: dict[int, bool] = collections.defaultdict(lambda: True)
    for event in events:
        time, path = event["timestamp"], event["node_info"]["path"]
        node = root = roots.setdefault(event["invocation_id"], Node(event["invocation_id"], time, time))
        before, root.end = root.end, time
        if event["author"] == "user":
            for reply in function_responses(event):
                questions.get(reply["id"], {})["status"] = "answered"
        elif path:
            for name in path.split("/", _MOST_LEVELS):
                node = node.children.setdefault(name, Node(name, min(before, time), time))
                node.end = time
            node.attempts += failed[id(node)]
            node.error = event.get("error_code")
            failed[id(node)] = node.error is not None
            node.route = event["actions"].get("route", node.route)
            asks = signals.asks if (signals := signals_of(event)) else {}
            for call in (call for call in function_calls(event) if call["id"] in asks):
                questions[call["id"]] = call | {"status": "closed"}
                node.questions.append(questions[call["id"]])
    for interrupt_id in waiting & questions.keys():
        questions[interrupt_id]["status"] = "open"
    return {name: root for name, root in roots.items() if any(each.children for each in root.children.values())}


def draw(root: Node, shown: Callable[[Any], str]) -> Iterator[str]:
    yield f"Invocation {root.name}"
    yield from _below(root, "", shown)


def _below(parent: Node, margin: str, shown: Callable[[Any], str]) -> Iterator[str]:
    for place, node in enumerate(parent.children.values(), start=1):
        branch, inside = ("`- ", "   ") if place == len(parent.children) else ("|- ", "|  ")
        facts = [node.name, as_time(node.end), f"{max(node.end - node.start, 0):.1f} s"]
        facts += [f"{node.attempts} attempts"] * (node.attempts > 1)
        facts += [] if node.route is None else [f"route {shown(node.route)}"]
        facts += [f"ERROR {node.error}"] if node.error else []
        yield margin + branch + "  ".join(facts)
        for question in node.questions:
            arguments = question.get("args") or {}
            label = "WAITING for" if question["status"] == "open" else question["status"]
            asked = shown(arguments.get("message") or question.get("name"))
            yield f"{margin}{inside}  {label} {question['id']}: {asked}"
            payload = arguments.get("payload") if question.get("name") == "adk_request_input" else arguments
            if question["status"] == "open" and payload is not None:
                yield f"{margin}{inside}  payload {shown(payload)}"
        yield from _below(node, margin + inside, shown)
