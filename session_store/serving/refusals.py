"""Gives a refused request its HTTP status."""

import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.responses import JSONResponse

from session_store import adk
from session_store.errors import (
    AlreadyAnsweredError,
    DatabaseError,
    InvalidInputError,
    InvalidReplyError,
    QueueFullError,
    RequestIdReusedError,
    RunNotFoundError,
    SessionBusyError,
)
from session_store.events.ids import MAX_ID_BYTES, is_storable_id
from session_store.events.jsontext import for_text_column

logger = logging.getLogger("session_store")
_MEANING_BY_STATUS = {
    404: "There is no such app, session or run.",
    409: "The session or the run is not in the state for it.",
    422: "The request is wrong, or its Idempotency-Key has been used for another message.",
    429: "Too many runs are waiting on the session.",
    503: "The database is away.",
}


class RefusalBody(BaseModel):
    """`detail` is for people, and `reason` for programs."""

    detail: str
    reason: str


class Refused(Exception):
    """Raised by a route, with the arguments of `refusal`."""


def response_to(error: Exception) -> JSONResponse | None:
    """None if the error is not a refusal. It may come from the middle of a run."""
    if isinstance(error, Refused):
        return refusal(*error.args)
    if isinstance(error, InvalidReplyError):
        return refusal(422, "invalid_reply", error)
    if isinstance(error, RequestIdReusedError):
        return refusal(422, "request_id_reused", error)
    if isinstance(error, AlreadyAnsweredError):
        return refusal(409, "already_answered", error, error.retry_after)
    if isinstance(error, QueueFullError):
        return refusal(429, "queue_full", error, error.retry_after)
    if isinstance(error, SessionBusyError):
        return refusal(409, "session_busy", error, error.retry_after)
    return refusal(409, "stale_session", error) if adk.is_stale(error) else None


def refusal(status: int, reason: str, detail: object, retry_after: float | None = None) -> JSONResponse:
    headers = None if retry_after is None else {"Retry-After": str(max(1, math.ceil(retry_after)))}
    return JSONResponse({"detail": for_text_column(str(detail)), "reason": reason}, status, headers)


def checked_request_id(idempotency_key: str | None) -> str | None:
    if idempotency_key is None or (idempotency_key and is_storable_id(idempotency_key)):
        return idempotency_key
    raise Refused(422, "invalid_input", f"Idempotency-Key must have 1 to {MAX_ID_BYTES} bytes. Use a UUID.")


class RefusingRoute(APIRoute):
    """For a route that waits for no run, so that each error is about the request itself."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def refusing(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:10])
                return refusal(422, "invalid_input", "; ".join(faults))
            except (adk.SessionNotFoundError, RunNotFoundError) as error:
                return refusal(404, "not_found", error)
            except DatabaseError as error:
                logger.warning("A request got the status 503: %s", error)
                return refusal(503, "unavailable", "The database is away. Send the request again.", retry_after=5)
            except Exception as error:
                if refused := response_to(error):
                    return refused
                if isinstance(error, InvalidInputError):
                    return refusal(422, "invalid_input", error)
                raise

        return refusing


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For OpenAPI. A `model` would get the media type of its route, which may be a stream."""
    content = {"application/json": {"schema": RefusalBody.model_json_schema()}}
    return {status: {"description": _MEANING_BY_STATUS[status], "content": content} for status in statuses}
