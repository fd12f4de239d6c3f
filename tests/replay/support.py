"""Records conversations with real runs, and notes all real work, so that a test can show that none was done."""

import uuid

from google.adk import Runner
from google.adk.apps import App
from google.adk.artifacts import InMemoryArtifactService
from google.genai import types

from session_store import ColumnSessionService
from session_store.operations import list_interrupts
from session_store.testing.support.stub_model import StubModel

work = []


class Model(StubModel):
    async def generate_content_async(self, llm_request, stream=False):
        work.append("model")
        async for response in super().generate_content_async(llm_request):
            yield response


def runner_for(agent, service):
    app = agent.model_copy(update={"name": "shop"}) if isinstance(agent, App) else App(name="shop", root_agent=agent)
    return Runner(app=app, session_service=service, artifact_service=InMemoryArtifactService())


async def send(runner, session_id, message):
    """Text is sent as it is. Anything else replies to the session's first interrupt."""
    if isinstance(message, str):
        content = types.UserContent(message)
    else:
        content = (await list_interrupts(runner.session_service, session_id=session_id)).items[0].reply(message)
    return [event async for event in runner.run_async(user_id="u", session_id=session_id, new_message=content)]


async def record(url, agent, *messages, state=None, session_id=None):
    session_id = session_id or uuid.uuid4().hex
    async with ColumnSessionService(url) as service:
        await service.create_session(app_name="shop", user_id="u", session_id=session_id, state=state)
        for message in messages:
            await send(runner_for(agent, service), session_id, message)
    work.clear()
    return session_id


def found(report):
    """The verdict and the cause of a report with one group. No real work may have been done for it."""
    assert work == []
    [group] = report.groups
    return group.example.verdict, group.example.cause
