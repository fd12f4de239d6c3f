"""HTTP routes that start, follow, stop and retry the runs of the session in their path."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

from fastapi import APIRouter, Depends, FastAPI, Header, Path, Query, Response
from google.adk.agents.run_config import RunConfig, StreamingMode  # type: ignore[attr-defined, unused-ignore]
from google.adk.events.event import Event
from google.adk.sessions.state import State
from google.genai import types
from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.alias_generators import to_camel

from session_store import adk
from session_store.errors import InvalidInputError, RunNotFoundError
from session_store.events.interrupts import Sender
from session_store.runs.following.follower import Follower
from session_store.runs.runner import DurableRunner, follower_of
from session_store.serving.event_streams import EventStreamResponse, event_stream
from session_store.serving.logins import sender_dependency
from session_store.serving.refusals import Refused, RefusingRoute, checked_request_id, documented

# The runner of the app with this name, if it is served.
FindRunner = Callable[[str], Awaitable[DurableRunner | None]]
_Number = Annotated[int, Path(ge=1, lt=2**62, description="The run's number.")]
_After = Annotated[str | None, Query(description="The id of the last event that the client has got.")]
_LastEventId = Annotated[str | None, Header(description="The stream's last `id:`. It wins over `after`.")]


class _CamelCase(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, from_attributes=True, extra="forbid")


class NewRun(_CamelCase):
    """As for ADK's /run_sse, without the ids that the path has."""

    new_message: types.Content | None = None
    state_delta: dict[str, Any] | None = None
    invocation_id: str | None = None
    streaming: bool | None = None
    custom_metadata: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.new_message.parts if self.new_message else self.invocation_id):
            raise ValueError("give a newMessage with parts, or only the invocationId to resume")
        if any(key.startswith((State.APP_PREFIX, State.USER_PREFIX)) for key in self.state_delta or ()):
            raise ValueError("stateDelta takes no app: or user: key, which would change other sessions too")
        return self


class RunStatus(_CamelCase):
    """How a run stands. Times are in seconds since the epoch."""

    number: int
    kind: Literal["run", "live", "rewind"]
    status: Literal["waiting", "running", "abandoned", "finished", "failed", "cancelled", "given_up"]
    invocation_id: str | None
    attempts: int
    create_time: float
    end_time: float | None
    error: str | None


class CancelResult(_CamelCase):
    """False if the run had ended already."""

    cancelled: bool


class _Session(NamedTuple):
    runner: DurableRunner
    # The user's and the session's id, as the runner takes them.
    ids: dict[str, Any]

    async def run(self, number: int | None) -> RunStatus:
        if run := await self.runner.get_run(**self.ids, run=number):
            return RunStatus.model_validate(run)
        raise RunNotFoundError(f"The session {self.ids['session_id']!r} has no run{f' {number}' if number else ''}.")

    async def follower(self, number: int | None, after: str | None) -> Follower:
        return await follower_of(self.runner, run=number, after=after, **self.ids)

    async def ended_run(self, number: int) -> dict[str, Any] | None:
        """None if it has been retried or deleted since its last event."""
        run = await self.runner.get_run(**self.ids, run=number)
        if run is None or run.status in ("waiting", "running", "abandoned"):
            return None
        return RunStatus.model_validate(run).model_dump(by_alias=True)


def runs_router(
    runner: DurableRunner,
    *others: DurableRunner,
    run_config: RunConfig | None = None,
    answered_by: Callable[..., Any] | None = None,
) -> APIRouter:
    """Routes to start, follow, stop and retry runs, under `/apps/{app_name}/users/{user_id}/sessions/{session_id}`.

    They check nobody's identity, so include them behind your own authentication. From the app's start on, the runners
    keep recovering abandoned runs.

    Args:
        runner: The runner of the app.
        *others: The runners of further apps.
        run_config: For each run that the routes start. A request can set `streaming`, and add to `custom_metadata`.
        answered_by: A FastAPI dependency that returns the name of whoever is logged in. It is stored with each reply.

    Returns:
        A router for `FastAPI.include_router`.

    Raises:
        InvalidInputError: A runner is not a `DurableRunner`, or two have the same app.
        DependencyError: The installed ADK has changed what it keeps from clients.
    """
    runners = (runner, *others)
    by_app = {each.app_name: each for each in runners if isinstance(each, DurableRunner)}
    if len(by_app) < len(runners):
        raise InvalidInputError("runs_router takes one DurableRunner for each app.")

    async def find(app_name: str) -> DurableRunner | None:
        return by_app.get(app_name)

    @contextlib.asynccontextmanager
    async def recovering(app: FastAPI) -> AsyncIterator[None]:
        for each in runners:
            each.keep_recovering()
        yield

    router = APIRouter(lifespan=recovering)
    router.include_router(routes(find, run_config or RunConfig(), answered_by))
    return router


def routes(find: FindRunner, run_config: RunConfig, answered_by: Callable[..., Any] | None = None) -> APIRouter:
    adk.client_view()
    router = APIRouter(prefix="/apps/{app_name}/users/{user_id}/sessions/{session_id}", route_class=RefusingRoute)

    async def in_the_path(app_name: str, user_id: str, session_id: str) -> _Session:
        runner = await find(app_name)
        # Early releases of ADK name a runner after its `App`, whose sessions are not those in the path.
        if runner is None or runner.app_name != app_name:
            raise Refused(404, "not_found", f"These routes serve no app {app_name!r}.")
        return _Session(runner, {"user_id": user_id, "session_id": session_id})

    Session = Annotated[_Session, Depends(in_the_path)]

    @router.post("/runs", status_code=202, responses=documented(404, 409, 422, 429, 503))
    async def start_run(
        session: Session,
        request: NewRun,
        response: Response,
        sender: Annotated[Sender | None, Depends(sender_dependency(answered_by))],
        idempotency_key: Annotated[str | None, Header(description="A repeat returns the first request's run.")] = None,
    ) -> RunStatus:
        """Stores the request, and returns. Any replica carries it out, in its turn."""
        run = await session.runner.start(
            **session.ids,
            request_id=checked_request_id(idempotency_key),
            answered_by=sender.name if sender else None,
            new_message=request.new_message,
            state_delta=request.state_delta,
            invocation_id=request.invocation_id,
            run_config=_config_for(request, run_config),
        )
        response.headers["Location"] = f"runs/{run.number}"
        return RunStatus.model_validate(run)

    @router.get("/runs/last", responses=documented(404, 422, 503))
    async def get_last_run(session: Session) -> RunStatus:
        """Says how the session's last run stands."""
        return await session.run(None)

    @router.get("/runs/{run}", responses=documented(404, 422, 503))
    async def get_run(session: Session, run: _Number) -> RunStatus:
        """Says how a run stands."""
        return await session.run(run)

    @router.post("/runs/cancel", responses=documented(404, 422, 503))
    async def cancel_current_run(session: Session) -> CancelResult:
        """Cuts off the session's first run that has not ended, for good."""
        if not (cancelled := await session.runner.cancel(**session.ids)):
            await session.run(None)
        return CancelResult(cancelled=cancelled)

    @router.post("/runs/{run}/cancel", responses=documented(404, 422, 503))
    async def cancel_run(session: Session, run: _Number) -> CancelResult:
        """Cuts off a running or a waiting run for good."""
        if not (cancelled := await session.runner.cancel(**session.ids, run=run)):
            await session.run(run)
        return CancelResult(cancelled=cancelled)

    @router.post("/runs/{run}/retry", status_code=202, responses=documented(404, 409, 422, 503))
    async def retry_run(session: Session, run: _Number) -> RunStatus:
        """Lets the session's last run go on from the step at which it failed, or was given up."""
        await session.run(run)
        try:
            return RunStatus.model_validate(await session.runner.retry(**session.ids, run=run))
        except InvalidInputError as error:
            raise Refused(409, "not_retryable", str(error)) from None

    # FastAPI documents the default status of a stream as plain text. Any other status can have a model.
    stream = functools.partial(router.get, status_code=204, response_class=EventStreamResponse)
    of_a_run = {"model": Event | RunStatus, "description": "An `Event` in each message, and a `RunStatus` in `end`."}
    of_a_session = {"model": Event, "description": "An `Event` in each message."}

    @stream(
        "/runs/{run}/events",
        response_description="The client has had `end`, and nothing more will come.",
        responses={200: of_a_run} | documented(404, 422),
    )
    async def follow_run(
        session: Session, run: _Number, after: _After = None, last_event_id: _LastEventId = None
    ) -> Response:
        """Streams a run's stored events, and then its live ones, until it ends."""
        follow, ended_run = functools.partial(session.follower, run), functools.partial(session.ended_run, run)
        return await event_stream(follow, after, last_event_id, ended_run)

    @stream("/events", response_description="Not used.", responses={200: of_a_session} | documented(404, 422))
    async def follow_session(session: Session, after: _After = None, last_event_id: _LastEventId = None) -> Response:
        """Streams the session's stored events, and then its live ones."""
        return await event_stream(functools.partial(session.follower, None), after, last_event_id)

    return router


def _config_for(request: NewRun, base: RunConfig) -> RunConfig:
    changes: dict[str, Any] = {}
    if request.streaming is not None:
        changes["streaming_mode"] = StreamingMode.SSE if request.streaming else StreamingMode.NONE
    if request.custom_metadata:
        changes["custom_metadata"] = request.custom_metadata | (base.custom_metadata or {})
    return base.model_copy(update=changes)
