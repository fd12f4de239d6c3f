"""The upgrade, approvals, durable runs and replay on an encrypted store with attachments."""

import pytest

from session_store import ColumnSessionService, DurableRunner, legacy, operations
from session_store.errors import AlreadyAnsweredError, EncryptionError
from tests.legacy.support import PICKLED, WITH_JSON, assert_holds, key_of, kind_of, old_rows, restore
from tests.protection.support import NEW, OLD, SECRET, a_file, id_of, sends, with_keys
from tests.runs.support import Gate, asked, crash, durable, held_at, payment
from tests.servers import sql
from tests.support import KEY, ROOT, approval_runner, cli, cli_json, reply_to, run_turn, said


@pytest.fixture(autouse=True)
def keys_in_the_environment(monkeypatch):
    monkeypatch.setenv("SESSION_STORE_KEYS", OLD)


async def key_ids(url):
    return list((await cli_json("rekey", url, "--dry-run"))["rows"])


@pytest.mark.parametrize("fixtures", [PICKLED, WITH_JSON], ids=["pickled", "json"])
async def test_upgrade_verify_rekey_and_rollback(url, fixtures, monkeypatch):
    truth = await restore(fixtures[kind_of(url)], url)
    carol = KEY | {"user_id": "carol"}
    upgraded = await cli("upgrade", url)
    assert "Verified" in upgraded.output and "stay in clear text" in upgraded.output
    assert await key_ids(url) == [id_of(OLD)]
    await assert_holds(url, truth)

    monkeypatch.setenv("SESSION_STORE_KEYS", f"{NEW},{OLD}")
    await cli_json("rekey", url)
    monkeypatch.delenv("SESSION_STORE_KEYS")
    for command in (legacy.verify, legacy.drop_legacy):
        with pytest.raises(EncryptionError, match=id_of(NEW)):
            await command(url)
    assert (await legacy.status(url)).phase == "finished"

    monkeypatch.setenv("SESSION_STORE_KEYS", NEW)
    async with ColumnSessionService(url, min_attachment_bytes=100) as service:
        session = await service.create_session(**carol, state={"user:card": SECRET})
        await service.append_events(session, [said(SECRET), sends(a_file(300))])
        assert (await legacy.rollback(url)).counts["events_written_back"] == 2
        assert (await legacy.verify(url)).differences.rows == []
        old = await old_rows(url)
        assert SECRET in str(old["events"]) and SECRET in str(old["user_states"])
        assert (await legacy.upgrade(url)).ok
        assert (await service.get_session(**carol)).events == session.events


async def test_the_bridge_encrypts_our_side_and_mirrors_in_clear_text(url):
    truth = await restore(WITH_JSON[kind_of(url)], url)
    await legacy.upgrade(url, live=True)
    async with ColumnSessionService(url, min_attachment_bytes=100) as service:
        session = await service.get_session(**key_of(truth["sessions"][0]))
        await service.append_events(session, [said(SECRET, state={"n": SECRET}), sends(a_file(300))])
        assert (await service.get_session(**key_of(truth["sessions"][0]))).events == session.events
    assert SECRET in str(await sql(url, "SELECT event_data FROM events"))
    assert (await legacy.finish(url)).ok
    assert await key_ids(url) == [id_of(OLD)]


async def test_a_durable_approval_is_listed_guarded_and_replayed(url):
    key, agent = KEY | {"app_name": "purchase_approval"}, ROOT / "examples/purchase_approval"
    async with ColumnSessionService(url, min_attachment_bytes=100) as service:
        await service.create_session(**key)
        runner = DurableRunner(app_name=key["app_name"], node=approval_runner(service).agent, session_service=service)
        *_, question = await run_turn(runner, key, "A laptop for 1200")
        [waiting] = (await operations.list_interrupts(service)).items
        assert "1200" in waiting.message.replace(",", "")
        assert (await cli("check-resume", agent, url)).exit_code == 0
        await run_turn(runner, key, reply_to(question, approved=True))
        with pytest.raises(AlreadyAnsweredError):
            await run_turn(runner, key, reply_to(question, approved=True))
    replayed = await cli("replay", agent, url)
    assert replayed.exit_code == 0 and "same: 1" in replayed.output
    assert await key_ids(url) == [id_of(OLD)]


@pytest.mark.parametrize("keys", [[], [NEW]], ids=["none", "wrong"])
async def test_a_replica_without_the_key_leaves_a_run_to_one_that_has_it(url, service, session, keys):
    gate = Gate()
    dying = durable(service, payment(gate))
    await crash(url, dying, await held_at(gate, dying, (await asked(dying)).reply(True)), gate)
    async with with_keys(url, *keys) as lacking:
        replica = durable(lacking, payment(gate))
        for call in [*(replica.recover() for _ in range(4)), run_turn(replica, KEY, "another message")]:
            with pytest.raises(EncryptionError, match=id_of(OLD)):
                await call
    [run] = await durable(service, payment(gate)).recover()
    assert (run.status, run.attempts) == ("finished", 2)
