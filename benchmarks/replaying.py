"""`replay` and `check_resume`, beside the time that ADK takes to run the same sessions in memory."""

import resource

from google.adk import Runner, Workflow
from google.adk.agents import LlmAgent
from google.adk.events import RequestInput
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import InMemorySessionService
from google.genai import types

from benchmarks import peers
from benchmarks.workload import milliseconds
from session_store import ColumnSessionService
from session_store.replay import Verdict, check_resume, replay

TURNS = 10
# The two sides take turns, so that a slow minute of the machine hits both.
SESSIONS_AT_ONCE = 100


class Clerk(BaseLlm):
    """Calls its tool for every other message."""

    model: str = "stub"

    async def generate_content_async(self, llm_request, stream=False):
        text = llm_request.contents[-1].parts[0].text or ""
        call = types.Part.from_function_call(name="find_order", args={"query": text})
        content = types.ModelContent(call if text.startswith("where") else "It arrives today.")
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1, candidates_token_count=1)
        yield LlmResponse(content=content, usage_metadata=usage)


def find_order(query: str, tool_context):
    tool_context.state["last_query"] = query
    return {"status": "shipped"}


def approval():
    def hold():
        return "held"

    def ask():
        yield RequestInput(interrupt_id="ask", response_schema=bool)

    def pay():
        return "paid"

    return Workflow(name="refund", edges=[("START", hold, ask, pay)])


async def converse(runner, ids, messages):
    for id in ids:
        for message in messages:
            async for _ in runner.run_async(user_id="u", session_id=id, new_message=message):
                pass


async def beside_adk(server_url, sessions, root, stored_messages, timed_messages, check, verdict):
    times = {"ours": 0.0, "ADK in memory": 0.0}
    async with peers.empty_database(server_url) as url, ColumnSessionService(url) as service:
        for batch in range(sessions // SESSIONS_AT_ONCE):
            memory, app, ids = InMemorySessionService(), f"app{batch}", list(map(str, range(SESSIONS_AT_ONCE)))
            runner = Runner(app_name=app, node=root, session_service=memory, auto_create_session=True)
            recording = await milliseconds(converse(runner, ids, stored_messages))
            for id in ids:
                recorded = await memory.get_session(app_name=app, user_id="u", session_id=id)
                session = await service.create_session(app_name=app, user_id="u", session_id=id)
                await service.append_events(session, recorded.events)
            times["ADK in memory"] += (
                await milliseconds(converse(runner, ids, timed_messages)) if timed_messages else recording
            )

            async def checked(app=app, ids=ids):
                assert (await check(root, url, app_name=app)).counts == {verdict: len(ids)}

            times["ours"] += await milliseconds(checked())
            if batch == 0:
                first_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - first_peak) / 1024
    return times | {"ours ÷ ADK": times["ours"] / times["ADK in memory"], "MB more after the first 100": growth}


async def run(kind, server_url, rounds):
    chat = [types.UserContent("where is it?" if turn % 2 else "thanks") for turn in range(TURNS)]
    agent = LlmAgent(name="clerk", model=Clerk(), tools=[find_order], output_key="answer")
    yield "Replaying 200 ten-turn sessions", await beside_adk(server_url, 200, agent, chat, [], replay, Verdict.SAME)
    answer = types.FunctionResponse(id="ask", name="adk_request_input", response={"result": True})
    replies = [types.UserContent(types.Part(function_response=answer))]
    row = await beside_adk(server_url, 1000, approval(), chat[:1], replies, check_resume, Verdict.RESUMES)
    yield "Checking 1,000 waiting sessions", row
