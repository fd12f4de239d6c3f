"""The `error` of a run that has finished because no edge takes a node's route. ADK leaves no trace of that."""

import re
from typing import Any

from session_store.events.jsontext import dumps, for_text_column
from session_store.terminal import shortened

_SENTENCE = re.compile(r"No edge from the node (.*?) takes ", re.DOTALL)


def sentence(node_path: str, route: Any) -> str:
    taken = "a result without a route" if route is None else f"the route {shortened(dumps(route), 200)}"
    return for_text_column(f"No edge from the node {node_path} takes {taken}")


def node_in(error: str | None) -> str | None:
    found = _SENTENCE.match(error or "")
    return found[1] if found else None
