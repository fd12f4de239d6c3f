"""ADK's real TypeScript SDK, on its own tables and through its own JSON."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.genai import types

from session_store import ColumnSessionService
from session_store.operations import list_interrupts
from tests import node
from tests.support import KEY, cli_json, run_turn

pytestmark = pytest.mark.old_releases


class Echo(BaseLlm):
    async def generate_content_async(self, llm_request, stream=False):
        seen = [part.text for content in llm_request.contents for part in content.parts if part.text]
        yield LlmResponse(content=types.ModelContent(" | ".join(seen)))


async def test_its_tables_and_its_json_load_whole(postgresql_url, sqlite_url, tmp_path):
    node.install(
        tmp_path,
        "@google/adk@2.0.0",
        *(f"@mikro-orm/{name}@6.6.17" for name in ("core", "postgresql", "reflection")),
        "zod@4",
    )
    shutil.copy(Path(__file__).with_name("typescript_app.mjs"), tmp_path)
    in_utc = os.environ | {"TZ": "UTC"}
    subprocess.run(["node", "typescript_app.mjs", postgresql_url], cwd=tmp_path, env=in_utc, check=True)
    file = tmp_path / "sessions.json"
    theirs = {session["id"]: session for session in json.loads(file.read_text())}

    assert (await cli_json("validate", file))["findings"] == []
    await cli_json("upgrade", postgresql_url)
    await cli_json("import", sqlite_url, file)

    for url in postgresql_url, sqlite_url:
        async with ColumnSessionService(url) as service:
            chat, flow = [await service.get_session(**KEY | {"session_id": id}) for id in ("chat", "flow")]
            for session in chat, flow:
                times = {event["id"]: event["timestamp"] / 1000 for event in theirs[session.id]["events"]}
                assert {event.id: event.timestamp for event in session.events} == times
                assert session.state == theirs[session.id]["state"]
            assert chat.state["user:homeCity"] == {"cityName": "Oslo"}
            [answer] = [e for e in chat.events if e.content and e.content.parts[0].text == "done"]
            assert answer.content.parts[1].inline_data.data == b"\xfb\xff\xbe\xff\x00\x01"
            assert answer.usage_metadata.total_token_count == 9
            [routed] = [event for event in flow.events if event.actions.route]
            assert (routed.actions.route, routed.output) == ("big", {"orderId": 0})
            assert {e.custom_metadata["other_sdk"]["error_type"] for e in flow.events if e.error_code} == {"TypeError"}
            assert [each.session_id for each in (await list_interrupts(service)).items] == ["chat"]

            runner = Runner(
                app_name="shop", agent=LlmAgent(name="desk", model=Echo(model="e")), session_service=service
            )
            [reply] = await run_turn(runner, KEY | {"session_id": "chat"}, "and now?")
            seen = reply.content.parts[0].text.split(" | ")
            assert ("Oslo was saved." in reply.content.parts[0].text, "save" in seen, "pay" in seen) == (
                True,
                False,
                True,
            )
