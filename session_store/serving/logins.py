"""Takes the sender of a reply from the user's own login, and never from the request's body."""

from collections.abc import Callable
from typing import Annotated, Any

from fastapi import Depends, HTTPException

from session_store.errors import InvalidInputError
from session_store.events.interrupts import Sender
from session_store.operations.approvals.interrupts import checked_sender


def sender_dependency(login: Callable[..., Any] | None) -> Callable[..., Any]:
    """With a login, no answer is taken without a name."""

    async def nobody() -> None:
        return None

    async def sender(name: Annotated[Any, Depends(login or nobody)]) -> Sender | None:
        if login and name is None:
            raise HTTPException(401, "Nobody is logged in.")
        if login and not isinstance(name, str):
            raise InvalidInputError(f"The dependency answered_by returns {type(name).__name__}. Let it return a str.")
        try:
            return checked_sender(name)
        except InvalidInputError as error:
            raise HTTPException(403, str(error)) from None

    return sender
