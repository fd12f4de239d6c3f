"""What is stored and how it is timed."""

import gc
import random
import statistics
import time

from google.adk import Workflow
from google.adk.events import Event
from google.adk.workflow import FunctionNode
from google.genai import types

_WORDS = ["order", "parcel", "refund", "today", "please", "arrived"]


def events(count):
    """Chat text, tool calls, tool results with a state delta, and workflow outputs, in turn: about 0.5 KB each."""
    rng, made = random.Random(count), []
    for number in range(count):
        words, call = " ".join(rng.choices(_WORDS, k=24)), {"id": f"call-{number // 4}", "name": "find_order"}
        parts = [
            types.Part(text=words),
            types.Part(function_call=call | {"args": {"query": words, "limit": 5}}),
            types.Part(function_response=call | {"response": {"note": words, "lines": [{"qty": 2}]}}),
        ]
        fields = {"output": {"summary": words, "total": 19.99}, "route": "next", "node_path": f"shop@1/step@{number}"}
        if number % 4 < 3:
            fields = {"content": types.Content(role="model", parts=[parts[number % 4]])}
            fields |= {"state": {"order": number}} if number % 4 == 2 else {}
        made.append(Event(author="agent", invocation_id=f"e-{number // 8}", **fields))
    return made


def _note(node_input):
    return {"note": " ".join(_WORDS * 4)}


def ten_nodes(step=_note):
    return Workflow(name="ten", edges=[("START", *(FunctionNode(func=step, name=f"n{n}") for n in range(10)))])


async def new_session(service, user="u"):
    created = await service.create_session(app_name="bench", user_id=user)
    # sqlspec on SQLite calls the handle from its own create_session stale.
    return await service.get_session(**key_of(created))


def key_of(session):
    return {"app_name": session.app_name, "user_id": session.user_id, "session_id": session.id}


async def append_all(service, session, batch):
    for event in batch:
        # The built-in services order by time and take it for their revision.
        event.timestamp = time.time()
        await service.append_event(session, event)


async def milliseconds(work, per=1, clock=time.perf_counter):
    gc.collect()
    started = clock()
    await work
    return 1000 * (clock() - started) / per


async def interleaved(measure, contenders, rounds):
    """The median for each contender. They take turns in a new order each round, after one round to warm up."""
    rng, samples = random.Random(0), {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name in rng.sample(list(contenders), len(contenders)):
            samples[name].append(await measure(contenders[name]))
    return {name: statistics.median(taken[1:]) for name, taken in samples.items()}
