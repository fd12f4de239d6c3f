"""A home-grown 1.x session service, and the change that lets it resume 2.x workflows.

`ChatSessionService` is the team's code as it was. `upgrade` and `downgrade` go into an Alembic revision of
theirs, and `WorkflowSessionService` shows the two methods that change.
"""

import json
import uuid

import sqlalchemy as sa
from alembic import op
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import ListSessionsResponse
from sqlalchemy.dialects import mysql

from session_store import own_tables

TABLES = [
    "CREATE TABLE chats (app_name TEXT, user_id TEXT, id VARCHAR(128) PRIMARY KEY)",
    """CREATE TABLE chat_events (chat_id VARCHAR(128), place INTEGER, id TEXT, invocation_id TEXT, author TEXT,
       content TEXT, state_delta TEXT, PRIMARY KEY (chat_id, place))""",
]


class ChatSessionService(BaseSessionService):
    def __init__(self, engine: sa.Engine):
        self.engine = engine

    def run(self, statement, **values):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.mappings().all() if result.returns_rows else []

    def to_row(self, event):
        content = event.content.model_dump_json(exclude_none=True) if event.content else None
        row = {"id": event.id, "invocation_id": event.invocation_id, "author": event.author, "content": content}
        return row | {"state_delta": json.dumps(event.actions.state_delta)}

    def own_fields(self, row):
        fields = {name: row[name] for name in ("id", "invocation_id", "author")}
        content = json.loads(row["content"] or "null")
        return fields | {"content": content, "actions": {"state_delta": json.loads(row["state_delta"])}}

    def to_event(self, row):
        return Event(**self.own_fields(row))

    async def create_session(self, *, app_name, user_id, state=None, session_id=None):
        session = Session(app_name=app_name, user_id=user_id, id=session_id or str(uuid.uuid4()))
        self.run("INSERT INTO chats VALUES (:app, :user, :id)", app=app_name, user=user_id, id=session.id)
        if state:
            await self.append_event(session, Event(author="user", actions={"state_delta": state}))
        return session

    async def list_sessions(self, *, app_name, user_id=None):
        rows = self.run("SELECT * FROM chats WHERE app_name = :app", app=app_name)
        return ListSessionsResponse(sessions=[Session(**row) for row in rows if user_id in (None, row["user_id"])])

    async def get_session(self, *, app_name, user_id, session_id, config=None):
        listed = await self.list_sessions(app_name=app_name, user_id=user_id)
        for session in (each for each in listed.sessions if each.id == session_id):
            for row in self.run("SELECT * FROM chat_events WHERE chat_id = :id ORDER BY place", id=session_id):
                await super().append_event(session, self.to_event(row))
            return session
        return None

    async def delete_session(self, *, app_name, user_id, session_id):
        self.run("DELETE FROM chat_events WHERE chat_id = :id", id=session_id)
        self.run("DELETE FROM chats WHERE id = :id", id=session_id)

    async def append_event(self, session, event):
        await super().append_event(session, event)
        if not event.partial:
            row = self.to_row(event) | {"chat_id": session.id, "place": len(session.events)}
            self.run(f"INSERT INTO chat_events ({', '.join(row)}) VALUES (:{', :'.join(row)})", **row)
        return event


COLUMNS = ("node_info", "output", "route", "isolation_scope", "overflow")


def upgrade():
    for name in COLUMNS:
        op.add_column("chat_events", sa.Column(name, sa.Text().with_variant(mysql.LONGTEXT(), "mysql", "mariadb")))


def downgrade():
    for name in COLUMNS:
        op.drop_column("chat_events", name)


class WorkflowSessionService(ChatSessionService):
    def to_row(self, event):
        # `actions` is not named: the table keeps only its state delta, so the whole of it overflows.
        return super().to_row(event) | own_tables.to_columns(event, stored={"id", "invocation_id", "author", "content"})

    def to_event(self, row):
        return own_tables.from_columns(row, **self.own_fields(row))
