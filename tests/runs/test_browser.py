"""Chromium before two `adk web` processes on one PostgreSQL: ADK's own page, and examples/chat.html."""

import contextlib
from types import SimpleNamespace

import httpx
import pytest
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.routing import Route

from session_store import adk
from tests import servers
from tests.conftest import needing_a_server
from tests.runs.http_support import client_of, listening, two_adk_servers, until
from tests.support import ROOT

PAGE = ROOT / "examples/chat.html"
SERVICES = f"""import sys
sys.path.append({str(ROOT)!r})
import session_store
session_store.register(durable={{"lease_seconds": 4}})
"""
# ADK's page asks for fonts from the internet.
ONLY_THIS_MACHINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    with needing_a_server():
        return servers.find_binary("chromium")


@pytest.fixture(scope="module")
def pair(chromium, postgresql_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    (agents := folder / "agents/chat").mkdir(parents=True)
    (agents / "agent.py").write_text("from tests.runs.http_agents import parrot as root_agent\n")
    (agents.parent / "services.py").write_text(SERVICES)
    with (
        servers.new_database(postgresql_server) as url,
        two_adk_servers(["web"], url, agents.parent, folder) as (ports, processes),
    ):
        yield SimpleNamespace(url=url, folder=folder, ports=ports, processes=processes)


@pytest.fixture
async def page(chromium):
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=ONLY_THIS_MACHINE)
        opened = await browser.new_page()
        opened.set_default_timeout(60_000)
        yield opened
        await browser.close()


class Balancer:
    """Serves the page, and passes all else to one server. Like nginx, it answers 502 while that one is away."""

    def __init__(self, client):
        self.client, self.seen, self.lose_next_answer = client, [], False
        page = Route("/chat.html", lambda request: FileResponse(PAGE))
        self.app = Starlette(routes=[page, Route("/apps/{rest:path}", self._pass_on, methods=["GET", "POST"])])

    async def _pass_on(self, request):
        target, body = f"{request.url.path}?{request.url.query}", await request.body()
        outgoing = self.client.build_request(request.method, target, headers=request.headers.raw, content=body)
        answer = None
        with contextlib.suppress(httpx.TransportError):
            answer = await self.client.send(outgoing, stream=True)
        if answer and self.lose_next_answer:
            self.lose_next_answer, answer = False, await answer.aclose()
        self.seen.append((answer.status_code if answer else 502, request.headers.get("Last-Event-ID")))
        return (
            StreamingResponse(self._body(answer), answer.status_code, answer.headers) if answer else Response(None, 502)
        )

    async def _body(self, answer):
        with contextlib.suppress(httpx.TransportError):
            async with contextlib.aclosing(answer):
                async for chunk in answer.aiter_raw():
                    yield chunk


async def runs_of(pair, user):
    query = "SELECT status, attempts FROM store_runs WHERE user_id = :user ORDER BY create_time"
    return await servers.sql(pair.url, query, user=user)


async def test_adk_web_shows_an_answer_and_its_stop_button_stops_the_run(pair, page):
    async def say(text):
        await page.locator("textarea.chat-input-box").fill(text)
        await page.locator("button", has=page.get_by_text("send", exact=True)).click()

    async def has_runs(second):
        return await runs_of(pair, "user") == [("finished", 1), (second, 1)]

    await page.add_locator_handler(page.get_by_role("button", name="No Thanks"), lambda button: button.click())
    await page.goto(f"http://127.0.0.1:{pair.ports[1]}/dev-ui/?app=chat")
    await say("hello")
    await expect(page.get_by_text("You said: hello").first).to_be_visible()
    if adk.RELEASE < (2, 2):
        return  # Its page has no Stop button.
    (pair.folder / "endless!").touch()
    await say("endless!")
    await until(lambda: has_runs("running"))
    await page.locator("button", has=page.get_by_text("stop", exact=True)).click()
    await until(lambda: has_runs("cancelled"))
    await say("again")
    await expect(page.get_by_text("You said: again").first).to_be_visible()


async def test_the_page_ends_with_the_whole_answer_once_although_its_server_is_killed(pair, page):
    """This ends the first server, so it comes last."""

    async def say(text):
        await page.get_by_label("Message").fill(text)
        await page.get_by_role("button", name="Send").click()

    async def has_met_a_502():
        return any(status == 502 and last_id for status, last_id in balancer.seen)

    async def is_recovered():
        return await runs_of(pair, "alice") == [("running", 2)]

    lines, status, errors = page.locator("#log p"), page.locator("output"), []
    page.on("pageerror", lambda error: errors.append(error))
    text = "<img src=x onerror=alert(1)> one! two! three"
    holds = [pair.folder / name for name in ("one!", "two!", "never!")]
    for hold in holds:
        hold.touch()
    async with client_of(pair.ports[0]) as first, client_of(pair.ports[1]) as second:
        balancer = Balancer(first)
        async with listening(balancer.app, timeout_graceful_shutdown=1) as front:
            await page.goto(str(front.base_url.join("/chat.html")))
            await expect(page.get_by_role("button", name="Send")).to_be_enabled()
            balancer.lose_next_answer = True  # So the page sends its message twice.
            await say(text)
            await expect(lines).to_have_text([text, "You said: <img src=x onerror=alert(1)> one!"])

            pair.processes[0].kill()
            await until(has_met_a_502)
            balancer.client = second
            holds[0].unlink()
            await expect(lines).to_have_text([text, "You said: <img src=x onerror=alert(1)> one! two!"])
            await until(is_recovered)
            holds[1].unlink()
            await expect(status).to_have_text("finished")
            assert await lines.all_text_contents() == [text, f"You said: {text}"]

            await say("never! ends")
            everything = [text, f"You said: {text}", "never! ends", "You said: never!"]
            await expect(lines).to_have_text(everything)
            await page.reload()
            await expect(lines).to_have_text(everything)
            await page.get_by_role("button", name="Stop").click()
            await expect(status).to_have_text("cancelled")
    assert await runs_of(pair, "alice") == [("finished", 2), ("cancelled", 1)]
    assert (await page.locator("#log p *").count(), errors) == (0, [])


def test_the_manual_shows_the_page_as_it_is():
    assert f"```html\n{PAGE.read_text()}```" in (ROOT / "docs/http.md").read_text()
