"""Function calls that ADK's `ToolCallIntegrityPlugin` has stamped.

A stamp covers the arguments as Pydantic dumps them, where a set is a list in the order that it had in that process.
"""

from typing import Any

from session_store.adk import STAMPS_KEY
from session_store.events.jsontext import canonical


def has_stamps(custom_metadata: Any) -> bool:
    return isinstance(custom_metadata, dict) and STAMPS_KEY in custom_metadata


def in_any_order(arguments: Any) -> Any:
    """For comparing a copy of a stamped call, whose sets may have another order.

    A list that really is in another order has another stamp, so the two events still differ.
    """
    if isinstance(arguments, dict):
        return dict(zip(arguments, map(in_any_order, arguments.values()), strict=True))
    if isinstance(arguments, list):
        return sorted(map(in_any_order, arguments), key=canonical)
    return arguments
