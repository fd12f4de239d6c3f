"""A team's 1.x service, with a tenant column and a foreign key to its users. It runs on ADK 1.x and 2.x.

Usage: team_service.py URL USER SESSION TEXT. Takes one turn, and prints the session's texts and state.
"""

import asyncio
import json
import sys
import uuid

import sqlalchemy as sa
from google.adk.agents import BaseAgent
from google.adk.events import Event, EventActions
from google.adk.runners import Runner
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import ListSessionsResponse
from google.genai import types
from models import chat_events, chats, users


class ChatService(BaseSessionService):
    """It stores no times, and keeps `user:` keys in its table of users."""

    def __init__(self, url, tenant="acme"):
        self.engine, self.tenant = sa.create_engine(url, poolclass=sa.NullPool), tenant

    def run(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(statement)
            return result.mappings().all() if result.returns_rows else []

    def to_row(self, event):
        content = event.content.model_dump(mode="json", exclude_none=True) if event.content else None
        return {"id": event.id, "invocation_id": event.invocation_id, "author": event.author, "content": content}

    def own_fields(self, row):
        return {name: row[name] for name in ("id", "invocation_id", "author", "content")}

    def to_event(self, row):
        return Event(**self.own_fields(row))

    def chats_of(self, app_name, user_id):
        return self.run(chats.select().filter_by(tenant=self.tenant, app_name=app_name, user_id=user_id))

    def save_state(self, session):
        shared = {name: value for name, value in session.state.items() if name.startswith("user:")}
        own = {name: value for name, value in session.state.items() if name not in shared}
        self.run(chats.update().filter_by(id=session.id).values(state=own))
        self.run(users.update().filter_by(id=session.user_id).values(state=shared))

    async def create_session(self, *, app_name, user_id, state=None, session_id=None):
        key = {"app_name": app_name, "user_id": user_id}
        self.run(chats.insert().values(**key, id=(id := session_id or str(uuid.uuid4())), tenant=self.tenant, state={}))
        session = await self.get_session(**key, session_id=id)
        session.state.update(state or {})
        self.save_state(session)
        return session

    async def list_sessions(self, *, app_name, user_id):
        found = self.chats_of(app_name, user_id)
        return ListSessionsResponse(sessions=[Session(app_name=app_name, user_id=user_id, id=r["id"]) for r in found])

    async def get_session(self, *, app_name, user_id, session_id, config=None):
        for chat in (row for row in self.chats_of(app_name, user_id) if row["id"] == session_id):
            [user] = self.run(users.select().filter_by(id=user_id))
            rows = self.run(chat_events.select().filter_by(chat_id=session_id).order_by("place"))
            state, events = chat["state"] | user["state"], list(map(self.to_event, rows))
            return Session(app_name=app_name, user_id=user_id, id=session_id, state=state, events=events)
        return None

    async def delete_session(self, *, app_name, user_id, session_id):
        self.run(chats.delete().filter_by(id=session_id))

    async def append_event(self, session, event):
        await super().append_event(session, event)
        if not event.partial:
            self.run(chat_events.insert().values(chat_id=session.id, **self.to_row(event)))
            self.save_state(session)
        return event


class WorkflowService(ChatService):
    def to_row(self, event):
        from session_store.own_tables import to_columns

        return super().to_row(event) | to_columns(event, stored={"id", "invocation_id", "author", "content"})

    def to_event(self, row):
        from session_store.own_tables import from_columns

        return from_columns(row, **self.own_fields(row))


def create_user(service, app_name, user_id):
    if not service.run(users.select().filter_by(id=user_id)):
        service.run(users.insert().values(id=user_id, state={}))


class Echo(BaseAgent):
    async def _run_async_impl(self, ctx):
        text = ctx.user_content.parts[0].text
        content = types.Content(role="model", parts=[types.Part(text=text.upper())])
        actions = EventActions(state_delta={"last": text, "user:last": text})
        yield Event(author=self.name, invocation_id=ctx.invocation_id, content=content, actions=actions)


async def turn(url, user, session_id, text):
    service, key = ChatService(url), {"user_id": user, "session_id": session_id}
    create_user(service, "shop", user)
    if not await service.get_session(app_name="shop", **key):
        await service.create_session(app_name="shop", **key)
    runner = Runner(app_name="shop", agent=Echo(name="echo"), session_service=service)
    async for _ in runner.run_async(**key, new_message=types.Content(role="user", parts=[types.Part(text=text)])):
        pass
    session = await service.get_session(app_name="shop", **key)
    print(json.dumps([[event.content.parts[0].text for event in session.events], session.state]))


open_service = ChatService
if __name__ == "__main__":
    asyncio.run(turn(*sys.argv[1:]))
