"""The purchase behind a login. In examples/: uvicorn purchase_approval.server:api"""

import contextlib
import os
from typing import Annotated

from fastapi import FastAPI, Header

from session_store import ColumnSessionService, DurableRunner
from session_store.runs import approvals_router, runs_router

from .agent import on_interrupt, root_agent

service = ColumnSessionService(os.environ.get("SESSION_STORE_URL", "sqlite:///purchases.db"))
runner = DurableRunner(
    app_name="purchase_approval",
    node=root_agent,
    session_service=service,
    auto_create_session=True,
    on_interrupt=on_interrupt,
)


def logged_in(x_forwarded_user: Annotated[str | None, Header()] = None) -> str | None:
    """Put your own login here, and check who may approve. This one trusts a proxy that always sets the header."""
    return x_forwarded_user


@contextlib.asynccontextmanager
async def lifespan(api: FastAPI):
    async with service, runner:
        yield


api = FastAPI(lifespan=lifespan)
api.include_router(runs_router(runner, answered_by=logged_in))
api.include_router(approvals_router(runner, answered_by=logged_in))
