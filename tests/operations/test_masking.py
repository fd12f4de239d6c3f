import json
import typing

import pytest
from google.adk.agents import LlmAgent
from google.adk.auth import auth_credential, auth_tool
from google.adk.auth.auth_tool import AuthConfig
from google.adk.events import Event, EventActions
from google.genai import types
from google.oauth2.credentials import Credentials
from pydantic import BaseModel
from pydantic.alias_generators import to_camel

from session_store import ColumnSessionService
from session_store.events.flatten import DEEPEST
from session_store.operations.masking import CLEAR_FIELDS, MASK, SECRET_FIELDS, masked
from session_store.replay import Verdict, replay
from tests.replay.support import Model, record
from tests.support import KEY, cli, cli_json

SESSION = ["--app", "shop", "--user", "alice", "--session", "s1"]
CONFIG = AuthConfig.model_validate(
    {
        "auth_scheme": {"type": "apiKey", "in": "header", "name": "X-Key"},
        "credential_key": "crm",
        "raw_auth_credential": {"auth_type": "oauth2", "oauth2": {"client_id": "me", "client_secret": "hush-secret"}},
    }
)


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)


def adk_fields():
    """A scheme only describes an API."""
    left = [each for module in (auth_credential, auth_tool) for each in vars(module).values()]
    left = [each for each in left if isinstance(each, type) and issubclass(each, BaseModel)]
    seen = set()
    while left:
        if (model := left.pop()) not in seen:
            seen.add(model)
            for name, field in model.model_fields.items():
                yield name, field
                left += [] if name == "auth_scheme" else models_in(field.annotation)


def test_every_field_of_adks_auth_models_is_classed():
    fields = list(adk_fields())
    assert {"private_key", "function_call_id", "password"} <= dict(fields).keys()
    assert dict(fields).keys() - SECRET_FIELDS - CLEAR_FIELDS == set()
    assert {name for name, field in fields if not field.repr} <= SECRET_FIELDS
    assert not SECRET_FIELDS & CLEAR_FIELDS


@pytest.mark.parametrize("name", sorted(SECRET_FIELDS))
def test_a_secret_field_is_masked_in_every_spelling_and_wrapping(name):
    wrappings = [
        lambda value: [{"deep": value}],
        json.dumps,
        lambda value: json.dumps({"inner": json.dumps(value)}),
        lambda value: json.dumps(json.dumps(value)),
        lambda value: f"Here:\n```json\n{json.dumps(value, indent=2)}\n```",
        lambda value: f"The tool returned {value!r}",
        lambda value: json.dumps(value)[:-1],
    ]
    for key in (name, to_camel(name), f"user:{name}", name.upper()):
        for wrap in wrappings:
            shown = json.dumps(masked(wrap({"kept": "plain", key: "hush\"'hush"})))
            assert ("hush" in shown, "plain" in shown, MASK in shown) == (False, True, True), shown


@pytest.mark.parametrize(
    "value",
    [
        {"next_page_token": "a", "total_token_count": 3, "use_id_token": True, "password": None, "token": ""},
        {"type": "object", "properties": {"password": {"type": "string"}}},
        {"auth_type": "oauth2", "oauth2": {"clientId": "me", "authUri": "https://login"}},
        '{ "a" :\n1.0, "b": NaN } and {"cut',
        '{"' * 100_000,
        "The Bearer of https://host:8080/a?q=token&pageToken=2, says me@host",
    ],
    ids=range(6),
)
def test_what_is_no_credential_stays_as_it_is(value):
    assert masked(value) == value


def test_secrets_that_have_no_known_name():
    assert masked({"authType": "http", "extra": "hush"}) == {"authType": "http", "extra": MASK}
    assert masked({"state": {"adk_apiKey_1_": "hush"}}) == {"state": {"adk_apiKey_1_": MASK}}
    assert masked({"X-Api-Key": "a", "Authorization": "b"}) == {"X-Api-Key": MASK, "Authorization": MASK}
    assert masked('{"a":' * 100_000) == MASK


@pytest.mark.parametrize(
    "value",
    [
        *({name: "hush"} for name in ("rapt_token", "apiKeyString", "session_token", "aws_secret_access_key")),
        *({name: "hush"} for name in ("Set-Cookie", "webhookSecret", "sessionResumptionHandle")),
        types.LiveServerSessionResumptionUpdate(new_handle="hush").to_json_dict(),
        types.LiveConnectConfig(session_resumption={"handle": "hush"}).to_json_dict(),
        Credentials("hush", refresh_token="hush", client_secret="hush", rapt_token="hush").to_json(),
        "GET https://host/path?page=2&key=hush&X-Goog-Signature=hush#access_token=hush failed",
        "postgresql://me:hush@host/db",
        "sent Bearer hush.hush.hush.hush",
        "-----BEGIN RSA PRIVATE KEY-----\nhush+/\nhush=\n-----END RSA PRIVATE KEY-----",
    ],
    ids=range(14),
)
def test_credentials_from_outside_adks_auth_models(value):
    shown = json.dumps(masked(value))
    assert ("hush" in shown, MASK in shown) == (False, True), shown


def call(id, name, **args):
    part = types.Part(function_call=types.FunctionCall(id=id, name=name, args=args))
    return Event(author="agent", message=part, long_running_tool_ids={id})


def reply(id, name, **response):
    part = types.Part(function_response=types.FunctionResponse(id=id, name=name, response=response))
    return Event(author="user", content=types.Content(role="user", parts=[part]))


@pytest.fixture
async def secrets(service, session):
    config = CONFIG.model_dump(mode="json", by_alias=True, exclude_none=True)
    state = {"crm": "hush-bare", "user:cache": json.dumps({"token": "hush-cached"}), "city": "Oslo"}
    for event in (
        Event(author="agent", actions=EventActions(requested_auth_configs={"c": CONFIG}, state_delta=state)),
        call("a1", "adk_request_credential", authConfig=config),
        reply("a1", "adk_request_credential", result="hush-reply"),
        call("a2", "adk_request_credential", authConfig=config),
        call("i1", "adk_request_input", message='Use {"apiKey": "hush-message"}?'),
        call("i2", "adk_request_input"),
        reply("i2", "adk_request_input", password="hush-answer"),
        Event(author="agent", live_session_resumption_update={"new_handle": "hush-handle"}),
        Event(author="agent", output={"refreshToken": "hush-output"}, error_message="{'id_token': 'hush-error'}"),
    ):
        await service.append_event(session, event)


@pytest.mark.parametrize(
    "command",
    [
        ["show", *SESSION],
        ["show", *SESSION, "--full"],
        ["show", *SESSION, "--json"],
        ["pending"],
        ["pending", "--json"],
        ["pending", "--answered"],
        ["pending", "--answered", "--json"],
    ],
    ids=" ".join,
)
async def test_commands_mask_unless_asked(url, secrets, command):
    shown = (await cli(*command, url)).stdout
    assert ("hush" in shown, MASK in shown) == (False, True), shown
    whole = (await cli(*command, url, "--show-credentials")).stdout
    assert ("hush" in whole, MASK in whole) == (True, False)


async def test_the_rest_of_a_session_shows_and_an_export_is_whole(url, secrets):
    shown = await cli_json("show", url, *SESSION)
    assert shown["state"] == {"crm": MASK, "user:cache": json.dumps({"token": MASK}), "city": "Oslo"}
    assert shown["open_interrupts"] == ["a2", "i1"]
    config = shown["events"][0]["actions"]["requested_auth_configs"]["c"]
    assert (config["auth_scheme"]["name"], config["raw_auth_credential"]["oauth2"]["client_id"]) == ("X-Key", "me")
    export = (await cli("export", url, "-")).stdout
    assert all(f"hush-{each}" in export for each in ("bare", "cached", "secret", "reply", "answer", "output"))
    assert MASK not in export


@pytest.mark.parametrize("flags", [[], ["--show-credentials"]], ids=["masked", "asked"])
async def test_dismiss_masks_unless_asked(url, secrets, flags):
    dismissed = await cli_json("dismiss", url, *SESSION, "--interrupt", "a2", *flags)
    assert ("hush-secret" in json.dumps(dismissed)) == bool(flags)


async def test_the_deepest_value_that_can_be_stored_is_masked(sqlite_url):
    value = {"password": "hush"}
    for _ in range(DEEPEST - 5):
        value = [value]
    async with ColumnSessionService(sqlite_url, max_depth=DEEPEST) as service:
        await service.append_event(await service.create_session(**KEY), Event(output=value))
    assert MASK in (await cli("show", sqlite_url, *SESSION, "--full")).stdout


async def test_a_replay_compares_credentials_and_does_not_print_them(sqlite_url):
    def agent(token):
        def log_in(callback_context):
            callback_context.state["access_token"] = token

        return LlmAgent(name="clerk", model=Model(says="hello"), before_agent_callback=log_in)

    await record(sqlite_url, agent("hush-old"), "hi")
    for asked in (False, True):
        report = await replay(agent("hush-new"), sqlite_url, show_credentials=asked)
        assert (report.counts, "hush" in json.dumps(report.to_dict())) == ({Verdict.DIFFERS: 1}, asked)
