"""HTTP routes that list the interrupts of one app, answer them, and retry an answer's run."""

import asyncio
import contextlib
import dataclasses
import datetime
import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import JSONResponse
from google.adk.runners import Runner
from pydantic import AwareDatetime, BaseModel, Field

from session_store import adk
from session_store.database.transaction import Transaction
from session_store.errors import AlreadyAnsweredError, InvalidInputError
from session_store.events.interrupts import AUTH, CONFIRMATION, INPUT, Sender
from session_store.operations.approvals.interrupts import Interrupt, get_interrupt
from session_store.operations.approvals.listing import list_interrupts
from session_store.operations.paging import DEFAULT_PAGE_SIZE
from session_store.run_seam import current_sender
from session_store.runs.runner import DurableRunner
from session_store.service import ColumnSessionService, unprepared_store_of
from session_store.serving.logins import sender_dependency
from session_store.serving.refusals import refusal, response_to
from session_store.storage.interrupts import index, questions
from session_store.storage.owners import SessionKey
from session_store.telemetry import metrics

_CENTURY_SECONDS = 100 * 365 * 86_400


class ApprovalAnswer(BaseModel):
    user_id: str
    session_id: str
    id: str
    event_id: str | None = Field(None, description="As listed. It is needed if other questions have had this `id`.")
    response: Any


class ApprovalRetry(BaseModel):
    user_id: str
    session_id: str
    run: int = Field(ge=1, lt=2**62)


def approvals_router(runner: Runner, *, answered_by: Callable[..., Any] | None = None) -> APIRouter:
    """Routes for the interrupts of the runner's app: `GET /approvals`, `POST /approvals/answer` and `/approvals/retry`.

    They do not decide who may answer what, so include them behind your own authorisation.

    Args:
        runner: It runs what follows an answer. Only a `DurableRunner` finishes that after a crash, or retries it.
        answered_by: A FastAPI dependency that returns the name of whoever is logged in. It is stored with each answer.

    Returns:
        A router for `FastAPI.include_router`.

    Raises:
        InvalidInputError: The runner's session service is not a `ColumnSessionService`.
    """
    service = cast(ColumnSessionService, runner.session_service)
    store = unprepared_store_of(service)

    @contextlib.asynccontextmanager
    async def keeping_deadlines(app: object) -> Any:
        if isinstance(runner, DurableRunner):
            runner.keep_recovering()
        yield

    logged_in = Depends(sender_dependency(answered_by))
    router = APIRouter(lifespan=keeping_deadlines, dependencies=[logged_in])

    @router.get("/approvals")
    async def list_approvals(
        status: Literal["open", "answered", "failed"] = "open",
        user_id: str | None = None,
        session_id: str | None = None,
        node: str | None = None,
        kind: str | None = None,
        older_than_seconds: Annotated[float | None, Query(ge=0, le=_CENTURY_SECONDS)] = None,
        since: AwareDatetime | None = None,
        until: AwareDatetime | None = None,
        answered_by: str | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
    ) -> Response:
        """Lists the open interrupts, all decisions, or those whose run has failed. The oldest come first."""
        try:
            if status == "open" and (since or until or answered_by is not None):
                raise InvalidInputError("since, until and answered_by are for decisions. Add status=answered.")
            page = await list_interrupts(
                service,
                app_name=runner.app_name,
                user_id=user_id,
                session_id=session_id,
                node=node,
                kind=kind,
                older_than=None if older_than_seconds is None else datetime.timedelta(seconds=older_than_seconds),
                answered=status != "open",
                failed=status == "failed",
                since=since,
                until=until,
                answered_by=answered_by,
                limit=limit,
                cursor=cursor,
            )
        except InvalidInputError as error:
            return refusal(422, "invalid_input", error)
        body = {"items": list(map(_shown, page.items)), "next_cursor": page.next_cursor}
        return Response(json.dumps(body), media_type="application/json")

    def already_answered(interrupt_id: str, detail: str) -> Response:
        metrics.count_if_refusal(AlreadyAnsweredError(interrupt_id, None), metrics.database_attributes(store.database))
        return refusal(409, "already_answered", detail)

    def is_the_only_question(tx: Transaction, key: SessionKey, id: str) -> bool:
        entry = index.find(tx, key, id)
        asked = questions.asked_at(tx, key, id, entry.asked_seq) if entry else []
        return not (entry and asked) or questions.is_same(tx, store.codec, key, id, asked[0], entry)

    @router.post("/approvals/answer")
    async def answer_approval(answer: ApprovalAnswer, sender: Annotated[Sender | None, logged_in]) -> Response:
        """Answers an open interrupt, and returns when the run has ended or asks again."""
        key = SessionKey(runner.app_name, answer.user_id, answer.session_id)
        try:
            interrupt = await get_interrupt(service, **key._asdict(), interrupt_id=answer.id)
        except InvalidInputError as error:
            return refusal(422, "invalid_input", error)
        missing = refusal(404, "not_found", f"The {key} has no interrupt {answer.id!r}.")
        if interrupt is None:
            return missing
        if interrupt.status != "open":
            return already_answered(answer.id, f"Interrupt {answer.id!r} is no longer open.")
        if interrupt.kind not in (INPUT, CONFIRMATION):  # A credential or a tool's result is no approval.
            return refusal(422, "invalid_input", f"Send the reply to an interrupt of kind {interrupt.kind!r} to /run.")
        if answer.event_id is not None:
            interrupt = dataclasses.replace(interrupt, event_id=answer.event_id)
        elif not await store.browse(lambda tx: is_the_only_question(tx, key, answer.id)):
            detail = f"An earlier question has had the id {answer.id!r}. Send the event_id of the one that you answer."
            return already_answered(answer.id, detail)
        try:
            await asyncio.create_task(_send(runner, key, interrupt.reply(answer.response), sender))
        except adk.SessionNotFoundError:
            return missing
        except Exception as error:
            if refused := response_to(error):
                return refused
            raise
        return JSONResponse({"invocation_id": interrupt.invocation_id})

    @router.post("/approvals/retry", status_code=202)
    async def retry_approval(retry: ApprovalRetry) -> Response:
        """Lets the failed run of an answer go on from its step. The answer is not given again."""
        if not isinstance(runner, DurableRunner):
            return refusal(409, "not_retryable", "Only a DurableRunner can retry a run.")
        try:
            run = await runner.retry(user_id=retry.user_id, session_id=retry.session_id, run=retry.run)
        except adk.SessionNotFoundError as error:
            return refusal(404, "not_found", error)
        except Exception as error:
            if refused := response_to(error):
                return refused
            if isinstance(error, InvalidInputError):
                return refusal(409, "not_retryable", error)
            raise
        return JSONResponse({"run": run.number, "status": run.status}, 202)

    return router


async def _send(runner: Runner, key: SessionKey, message: Any, sender: Sender | None) -> None:
    """In a task of its own, so that the sender is set for nothing else."""
    arguments: dict[str, Any] = {"user_id": key.user_id, "session_id": key.session_id, "new_message": message}
    if sender and isinstance(runner, DurableRunner):
        arguments["answered_by"] = sender.name
    current_sender.set(sender and (key, sender))
    async with contextlib.aclosing(runner.run_async(**arguments)) as run:
        async for _ in run:
            pass  # Events may hold credentials, which are not for approvers.


def _shown(interrupt: Interrupt) -> Any:
    if interrupt.kind == AUTH:  # Its arguments hold the client's secret.
        interrupt = dataclasses.replace(interrupt, payload=None, message=None)
    # JSON has no NaN or infinity, and one such payload must not spoil the page.
    return json.loads(json.dumps(vars(interrupt)), parse_constant=lambda _: None)
