"""Loads ADK fully in the process that the kit forks the others from."""

import asyncio

from google.adk.agents import LlmAgent
from google.adk.apps import App
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.workflow import START, Workflow

from session_store.testing.support.events import message
from session_store.testing.support.probe import USER
from session_store.testing.support.stub_model import StubModel


def warm_up() -> None:
    """Runs a small workflow. ADK imports modules and builds schemas on first use, which would cost each fork 1 s."""

    def lookup() -> str:
        return "found"

    async def run() -> None:
        agent = LlmAgent(name="agent", model=StubModel(calls={"lookup": {}}), tools=[lookup])
        app = App(name="warm_up", root_agent=Workflow(name="flow", edges=[(START, agent)]))
        runner = Runner(app=app, session_service=InMemorySessionService(), auto_create_session=True)
        async for _ in runner.run_async(user_id=USER, session_id="session", new_message=message("hello", "user")):
            pass

    asyncio.run(run())
