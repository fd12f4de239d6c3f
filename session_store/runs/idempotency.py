"""A key for a side effect that is the same when a cut-off step runs again.

A key is made from the step's *place*. That has a short form, which needs no journal and so also holds under a plain
`Runner`: a tool call's id, or a node's path. Where several steps would share a short form, all but the first get a
long one, from their address.
"""

import hashlib
import json
from typing import Any

from google.adk.agents import ParallelAgent
from google.adk.agents.context import Context
from google.adk.workflow import Workflow

from session_store.adk.execution import invocation_of
from session_store.errors import InvalidInputError
from session_store.intercept.places import Place, PlaceKind, here


def idempotency_key(context: Context, effect: str = "") -> str:
    """A key to give a payment provider, so that it carries out a repeated request only once.

    It is the same in every attempt at one step, and differs between steps: for each session, invocation, node, tool
    call, callback and pass of a loop.

    Args:
        context: The `ctx` of a node or a custom agent, or the context of a tool or a callback.
        effect: A name that tells several side effects of one step apart.

    Returns:
        32 hexadecimal digits.

    Raises:
        InvalidInputError: Under a plain `Runner`, the model has given two calls of one answer the same id.
    """
    place = here.get()
    step = place and place.step
    # Inside an `AgentTool`, the context has a session and an invocation that are new in each attempt.
    invocation = _outermost_step(step).invocation if step and _is_nested(step) else _invocation(context)
    session = invocation.session
    parts = [session.app_name, session.user_id, session.id, invocation.invocation_id, key_place(step, context), effect]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def key_place(step: Place | None, context: Any) -> Any:
    path = getattr(context, "node_path", None) or ""
    if step is None:
        return _place_of_call(_invocation(context), getattr(context, "function_call_id", None), None) or path
    if _is_nested(step):
        outer = _outermost_step(step)
        return [_own_place(outer), _relative(step, outer)]
    if step.kind is PlaceKind.TOOL:
        return _own_place(step)
    if step.kind is PlaceKind.NODE:
        tool = next((each for each in step.lineage() if each.kind is PlaceKind.TOOL), None)
        if tool is None:
            return path
        long_form: Any = [_own_place(tool), _relative(step, tool)]
    else:
        long_form = _own_place(step)
        if _may_run_beside_others(step, path):  # Which of them asks first can differ between attempts.
            return long_form
    return path if step.journal.claim(path, json.dumps(long_form)) else long_form


def _own_place(step: Place) -> Any:
    if step.kind is PlaceKind.TOOL and (place := _place_of_call(step.invocation, step.subject.id, step.twin)):
        return place
    return step.subject.node_path if step.kind is PlaceKind.NODE else [step.journal.run, step.address]


def _place_of_call(invocation: Any, call_id: str | None, twin: int | None) -> list[Any] | None:
    """The id, and which of the invocation's calls with that id it is. Some models use one id for all calls."""
    counted, place = 0, None
    for event in invocation.session.events if call_id else ():
        is_ours = event.invocation_id == invocation.invocation_id
        if is_ours and (found := sum(call.id == call_id for call in event.get_function_calls())):
            if place is None or (event.branch, event.author) == (invocation.branch, invocation.agent.name):
                place = counted, found
            counted += found
    if place is None:  # A tool that is itself a node has no stored call, and a random id.
        return None
    if twin is None and place[1] > 1:
        raise InvalidInputError(
            f"The model has given {place[1]} calls the id {call_id!r}, so they would get the same idempotency key. "
            "Use DurableRunner, which tells them apart."
        )
    return [call_id, place[0] + (twin or 0) + 1]


def _relative(step: Place, outer: Place) -> str:
    """A node that is tried again after an error is the same step, so a node counts by its path and not its attempt."""
    names = []
    for place in step.lineage():
        if place is outer:
            break
        is_node = place.kind is PlaceKind.NODE
        names.append(f"{place.subject.node_path} {place.call}" if is_node else place.address.rpartition("/")[2])
    return "/".join(reversed(names))


def _invocation(context: Any) -> Any:
    return invocation_of(context) if isinstance(context, Context) else context


def _is_nested(step: Place) -> bool:
    return any(place.kind is PlaceKind.RUN and place.parent and place.step for place in step.lineage())


def _outermost_step(step: Place) -> Place:
    """The step that has started the outermost runner inside the run."""
    *_, outer = (place.step for place in step.lineage() if place.kind is PlaceKind.RUN and place.step)
    return outer


def _may_run_beside_others(step: Place, path: str) -> bool:
    return any(
        isinstance(place.subject, ParallelAgent)
        or (place.is_step and place is not step)
        or (not path and isinstance(getattr(place.subject, "node", None), Workflow))
        for place in step.lineage()
    )
