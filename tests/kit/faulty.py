"""Our service, which passes every check, with exactly one fault added."""

import asyncio
import contextlib
import functools
from pathlib import Path

from google.adk.events import Event
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from sqlalchemy import make_url

from session_store import ColumnSessionService


def without(path):
    """Resets one field of every event to its default."""

    def lose(events):
        *parents, name = path.split(".")
        for event in events:
            owner, blank = event, Event()
            for parent in parents:
                owner, blank = getattr(owner, parent), getattr(blank, parent)
            setattr(owner, name, getattr(blank, name))
        return events

    return lose


def changing(name, change):
    return lambda events: [e.model_copy(update={name: change(getattr(e, name))}) for e in events]


def route_as_text(actions):
    return actions if actions.route is None else actions.model_copy(update={"route": str(actions.route)})


def without_thought_signatures(content):
    for part in content.parts if content else ():
        part.thought_signature = None
    return content


LOSSES = {
    "events_without_content": lambda events: [event for event in events if event.content],
    "falsy_output": changing("output", lambda output: output or None),
    "truthy_output": changing("output", lambda output: None if output else output),
    "route_type": changing("actions", route_as_text),
    "append_order": lambda events: events[::-1],
    "thought_signature": changing("content", without_thought_signatures),
    "beyond_100_events": lambda events: events[-100:],
}


class Losing:
    """`loss` is a key of LOSSES, or the path of a field."""

    def __init__(self, *arguments, loss):
        super().__init__(*arguments)
        self.lose = LOSSES.get(loss) or without(loss)

    async def get_session(self, **arguments):
        session = await super().get_session(**arguments)
        if session:
            session.events = self.lose(session.events)
        return session


class Lossy(Losing, ColumnSessionService):
    pass


class LossyMemory(Losing, InMemorySessionService):
    pass


@functools.cache
def lossy_memory(loss):
    """Far quicker, for checks that stay in one process."""
    return LossyMemory(loss=loss)


def forgets_output_for(url):
    return Lossy(url, loss="node_info.output_for")


class IgnoresConfig(ColumnSessionService):
    async def get_session(self, config=None, **key):
        return await super().get_session(**key)


class OverwritesOnCreate(ColumnSessionService):
    async def create_session(self, *, app_name, user_id, session_id=None, state=None):
        if session_id:
            await self.delete_session(app_name=app_name, user_id=user_id, session_id=session_id)
        return await super().create_session(app_name=app_name, user_id=user_id, session_id=session_id, state=state)


class NeverDeletes(ColumnSessionService):
    async def delete_session(self, **key):
        pass


class ListsEveryone(ColumnSessionService):
    async def list_sessions(self, *, app_name, user_id=None):
        return await super().list_sessions(app_name=app_name)


class ListsNewestFirst(ColumnSessionService):
    async def list_sessions(self, **arguments):
        listed = await super().list_sessions(**arguments)
        listed.sessions.reverse()
        return listed


class StoresPartialEvents(ColumnSessionService):
    async def append_event(self, session, event):
        return await super().append_event(session, event.model_copy(update={"partial": None}))


class DropsSharedState(ColumnSessionService):
    async def append_event(self, session, event):
        delta = event.actions.state_delta
        event.actions.state_delta = {key: value for key, value in delta.items() if ":" not in key}
        return await super().append_event(session, event)


class SplitsBatches(ColumnSessionService):
    async def append_events(self, session, events):
        return [await self.append_event(session, event) for event in events]


class SwallowsRefusals(ColumnSessionService):
    async def append_event(self, session, event):
        with contextlib.suppress(ValueError):
            await super().append_event(session, event)
        return event


class ChangesTheHandleFirst(ColumnSessionService):
    async def append_event(self, session, event):
        session.state.update(event.actions.state_delta)
        return await super().append_event(session, event)


class GivesNewIds(ColumnSessionService):
    async def append_event(self, session, event):
        return await super().append_event(session, event.model_copy(update={"id": Event.new_id()}))


class SortsByTimestamp(ColumnSessionService):
    async def get_session(self, **arguments):
        session = await super().get_session(**arguments)
        if session:
            session.events.sort(key=lambda event: (event.timestamp, event.id))
        return session


class ReadsTwice(ColumnSessionService):
    async def get_session(self, **arguments):
        session = await super().get_session(**arguments)
        if session:
            await asyncio.sleep(0.01)
            session.events = (await super().get_session(**arguments)).events
        return session


class KeepsItsFirstLoop(ColumnSessionService):
    loop = None

    async def append_event(self, session, event):
        self.loop = self.loop or asyncio.get_running_loop()
        if self.loop is not asyncio.get_running_loop():
            raise RuntimeError("attached to a different loop")
        return await super().append_event(session, event)


class StuckAfterCancellation(ColumnSessionService):
    busy = False

    async def _alone(self, call):
        if self.busy:
            raise RuntimeError("another operation is in progress")
        self.busy = True
        await asyncio.sleep(0.005)
        result = await call()
        self.busy = False
        return result

    async def create_session(self, **arguments):
        return await self._alone(functools.partial(super().create_session, **arguments))

    async def append_event(self, session, event):
        return await self._alone(functools.partial(super().append_event, session, event))


class StaleWhenNew(SqliteSessionService):
    async def create_session(self, **arguments):
        session = await super().create_session(**arguments)
        session.last_update_time -= 1
        return session


class StaleAfterAnAppend(ColumnSessionService):
    async def append_event(self, session, event):
        return await super().append_event(session.model_copy(deep=True), event)


class StaleWhenLoaded(SqliteSessionService):
    async def get_session(self, **arguments):
        session = await super().get_session(**arguments)
        if session:
            session.last_update_time -= 1
        return session


class LoadsNoEvents(ColumnSessionService):
    async def get_session(self, config=None, **key):
        return await super().get_session(**key, config=GetSessionConfig(num_recent_events=0))


class CannotDelete(SqliteSessionService):
    async def delete_session(self, **key):
        raise NotImplementedError


class StartsAlone(ColumnSessionService):
    """Like a service whose set-up is a bare CREATE TABLE, which only one of several can win."""

    def __init__(self, url):
        super().__init__(url)
        self.marker = Path(url.removeprefix("sqlite:///")).with_suffix(".set-up")

    async def create_session(self, **arguments):
        self.marker.touch(exist_ok=False)
        return await super().create_session(**arguments)


def leaks_its_url(url):
    raise ConnectionError(f"cannot reach {url}; tried the password {make_url(url).password}")
