"""What the generated tools, nodes and callbacks do: a side effect, and changes of state."""

import asyncio
import uuid

from pydantic_core import to_jsonable_python

from session_store import idempotency_key


class Observer:
    """Is told what a generated agent does. Subclasses override what they need."""

    def effect(self, name, key, **arguments):
        """A side effect, such as a payment. It must count once for each key, and always with the same arguments."""

    def shown(self, event):
        """The plugin has been shown this event."""


def receipt():
    """It is new each time, so it shows when work that was finished is done again, or a result is mixed up."""
    return str(uuid.uuid4())


def act(observer, name, work, context, given=None, *, state=None, label=""):
    """Returns what it has read, so that a wrong state shows in events as well as in the effect."""
    state = context.state if state is None else state
    seen = {key: to_jsonable_python(state.get(key)) for key in work["reads"]}
    plain = to_jsonable_python(given, exclude_none=True)
    observer.effect(name, idempotency_key(context, label), given=plain, type=type(given).__name__, seen=seen)
    for key in work["writes"]:
        if "cart" in key:
            state.get(key, []).append(name)  # In place.
        else:
            state[key] = state.get(key, 0) + 1
    return seen


async def pause(work, times=1):
    await asyncio.sleep(work.get("delay", 0) * times)


# Effects whose names end so are repeated under one key even without a crash: in a retry, or after a reply.
REPEATED = ("_tries", "_begins", "_hangs", "_fails")
NO_STATE = {"reads": [], "writes": []}
