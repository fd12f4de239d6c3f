import itertools

from google.adk.events import Event

from session_store.operations import page_events, page_sessions
from tests.support import KEY, approval_runner, asks, cli, cli_json, run_turn, said


async def every_page(listing, service, **filters):
    items, cursor = [], None
    while True:
        page = await listing(service, **filters, limit=2, cursor=cursor)
        items += page.items
        if not (cursor := page.next_cursor):
            return items


async def test_pages_of_sessions_miss_and_repeat_nothing(service):
    made = []
    for n, (app, user, id) in enumerate(itertools.product(["a", "b", "B"], ["u", "é"], ["1", "2"])):
        session = await service.create_session(app_name=app, user_id=user, session_id=id, state={"user:k": user})
        await service.append_event(session, Event(timestamp=n * 7 % 3, state={"n": n}))
        made.append((session.last_update_time, app, user, id))
    for app, user, newest_first, (after, before) in itertools.product(
        [None, "b"], [None, "é"], [True, False], [(None, None), (1, None), (1, 2)]
    ):
        filters = {"app_name": app, "user_id": user, "updated_after": after, "updated_before": before}
        found = await every_page(page_sessions, service, **filters, newest_first=newest_first)
        wanted = [
            m for m in made if app in (None, m[1]) and user in (None, m[2]) and (after or 0) <= m[0] < (before or 9)
        ]
        assert [(s.last_update_time, s.app_name, s.user_id, s.id) for s in found] == sorted(
            wanted, reverse=newest_first
        )
    [oldest] = (await page_sessions(service, app_name="a", newest_first=False, limit=1)).items
    assert oldest.state == {"n": 0, "user:k": "u"}
    assert (await page_sessions(service, with_state=False)).items[0].state == {}


async def test_pages_of_events(service, session):
    routes = [1, "1", True, ["x", 1], None, None, "other", "other", "other", 1]
    await service.append_events(
        session,
        [
            Event(
                route=route,
                invocation_id=f"i{seq % 2}",
                node_path=f"w@1/n{seq % 3}@1",
                error_code="E" if seq == 5 else None,
            )
            for seq, route in enumerate(routes, start=1)
        ],
    )

    async def seqs(**filters):
        return [seq for seq, _ in await every_page(page_events, service, **KEY, **filters)]

    assert [event for _, event in await every_page(page_events, service, **KEY)] == session.events
    assert await seqs(after_seq=7) == [8, 9, 10]
    assert await seqs(after_seq=5, newest_first=True) == [10, 9, 8, 7, 6]
    assert await seqs(invocation_id="i0", node="n1") == [4, 10]
    assert await seqs(node="w@1/n0@1") == [3, 6, 9]
    assert [await seqs(route=route) for route in (1, "1", True)] == [[1, 4, 10], [2], [3]]
    assert await seqs(errors_only=True) == [5]


SHOW = ["--app", "shop", "--user", "alice", "--session", "s1"]


async def test_show_is_a_timeline(url, service, session):
    await run_turn(approval_runner(service), KEY, "1200")
    await service.append_event(await service.get_session(**KEY), Event(error_code="Boom", error_message="it broke"))
    lines = [" ".join(line.split()) for line in (await cli("show", url, *SHOW)).stdout.splitlines()]
    for wanted in ('route "large"', 'output {"amount":1200.0}', "ERROR Boom: it broke", "text 1200"):
        assert wanted in lines
    assert 'WAITING adk_request_input "Approve a purchase of 1200.00?"' in lines
    assert any(line.endswith("purchase_approval@1/check_amount@1") for line in lines)
    assert len((await cli_json("show", url, *SHOW))["open_interrupts"]) == 1
    assert (await cli("show", url, *SHOW[:-1], "absent")).exit_code == 1


async def test_stored_text_stays_text_in_every_command(url, service):
    hostile = "[red]x[/red]\x1b[2J\x9b\u202e\r\n"
    session = await service.create_session(app_name=hostile, user_id=hostile, session_id=hostile)
    await service.append_event(session, said(hostile + "\ud800", author=hostile, output=hostile, error_message=hostile))
    await service.append_event(session, asks(hostile, hostile, node_path=hostile))
    show = ["show", "--app", hostile, "--user", hostile, "--session", hostile]
    for command in (["sessions"], ["pending"], show):
        for form in ([], ["--json"]):
            printed = (await cli(*command, *form, url, color=True)).stdout
            assert "[red]x[/red]" in printed
            assert printed.replace("\n", "").isprintable()


async def test_the_sessions_command_pages(url, service):
    for id in "123":
        session = await service.create_session(**KEY | {"session_id": id})
        await service.append_event(session, Event(timestamp=int(id)))
    first = await cli_json("sessions", url, "--limit", 2, "--older-than", "1d")
    second = await cli_json("sessions", url, "--limit", 2, "--cursor", first["next_cursor"])
    assert [each["id"] for each in first["sessions"] + second["sessions"]] == list("321")
    assert (await cli_json("sessions", url, "--newer-than", "1d"))["sessions"] == []
    assert (await cli("sessions", url, "--older-than", "90")).exit_code == 2
