"""HTTP routes that list the open interrupts of one app, and answer them."""

import contextlib
import dataclasses
import datetime
import json
from typing import Annotated, Any, cast

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse
from google.adk.runners import Runner
from pydantic import BaseModel

from session_store import adk
from session_store.errors import AlreadyAnsweredError, InvalidInputError
from session_store.events.interrupts import AUTH, CONFIRMATION, INPUT
from session_store.operations.interrupts import Interrupt, list_interrupts
from session_store.operations.paging import DEFAULT_PAGE_SIZE
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.serving.refusals import refusal, response_to
from session_store.storage.interrupts import index
from session_store.storage.owners import SessionKey
from session_store.telemetry import metrics

_CENTURY_SECONDS = 100 * 365 * 86_400


class Answer(BaseModel):
    user_id: str
    session_id: str
    id: str
    response: Any


def approvals_router(runner: Runner) -> APIRouter:
    """Routes that list and answer the interrupts of the runner's app: `GET /approvals` and `POST /approvals/answer`.

    They check nobody's identity, so include them behind your own authentication.

    Args:
        runner: It runs what follows an answer. Only a `DurableRunner` finishes that after a crash.

    Returns:
        A router for `FastAPI.include_router`.

    Raises:
        InvalidInputError: The runner's session service is not a `ColumnSessionService`.
    """
    service = cast(ColumnSessionService, runner.session_service)
    store, router = unprepared_store_of(service), APIRouter()

    @router.get("/approvals")
    async def list_approvals(
        user_id: str | None = None,
        session_id: str | None = None,
        node: str | None = None,
        kind: str | None = None,
        older_than_seconds: Annotated[float | None, Query(ge=0, le=_CENTURY_SECONDS)] = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
    ) -> Response:
        """Lists the open interrupts, oldest first."""
        try:
            page = await list_interrupts(
                service,
                app_name=runner.app_name,
                user_id=user_id,
                session_id=session_id,
                node=node,
                kind=kind,
                older_than=None if older_than_seconds is None else datetime.timedelta(seconds=older_than_seconds),
                limit=limit,
                cursor=cursor,
            )
        except InvalidInputError as error:
            return refusal(422, "invalid_input", error)
        body = {"items": list(map(_shown, page.items)), "next_cursor": page.next_cursor}
        return Response(json.dumps(body), media_type="application/json")

    @router.post("/approvals/answer")
    async def answer_approval(answer: Answer) -> Response:
        """Answers an open interrupt, and returns when the run has ended or asks again."""
        key = SessionKey(runner.app_name, answer.user_id, answer.session_id)
        try:
            interrupt = await _open_interrupt(service, key, answer.id)
        except InvalidInputError as error:
            return refusal(422, "invalid_input", error)
        missing = refusal(404, "not_found", f"The {key} has no interrupt {answer.id!r}.")
        if interrupt is None:
            known = await store.browse(lambda tx: index.find(tx, key, answer.id))
            if not known:
                return missing
            metrics.count_if_refusal(AlreadyAnsweredError(answer.id, None), metrics.database_attributes(store.database))
            return refusal(409, "already_answered", f"Interrupt {answer.id!r} is no longer open.")
        if interrupt.kind not in (INPUT, CONFIRMATION):
            # The reply guards cover no other kind, so a second click would run it twice.
            return refusal(422, "invalid_input", f"Send the reply to an interrupt of kind {interrupt.kind!r} to /run.")
        message = interrupt.reply(answer.response)
        try:
            run = runner.run_async(user_id=key.user_id, session_id=key.session_id, new_message=message)
            async with contextlib.aclosing(run):
                async for _ in run:
                    pass  # Events may hold credentials, which are not for approvers.
        except adk.SessionNotFoundError:
            return missing
        except Exception as error:
            if refused := response_to(error):
                return refused
            raise
        return JSONResponse({"invocation_id": interrupt.invocation_id})

    return router


def _shown(interrupt: Interrupt) -> Any:
    if interrupt.kind == AUTH:  # Its arguments hold the client's secret.
        interrupt = dataclasses.replace(interrupt, payload=None, message=None)
    # JSON has no NaN or infinity, and one such payload must not spoil the page.
    return json.loads(json.dumps(vars(interrupt)), parse_constant=lambda _: None)


async def _open_interrupt(service: ColumnSessionService, key: SessionKey, interrupt_id: str) -> Interrupt | None:
    cursor = None
    while True:
        page = await list_interrupts(service, **key._asdict(), cursor=cursor)
        found = next((each for each in page.items if each.id == interrupt_id), None)
        if found or not (cursor := page.next_cursor):
            return found
