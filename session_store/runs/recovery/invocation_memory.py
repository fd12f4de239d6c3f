"""What the runs of one invocation tell each other. It is kept for as long as a reply can resume the invocation."""

from collections.abc import Awaitable, Callable

from google.adk.sessions.session import Session

from session_store.events.jsontext import dumps, loads
from session_store.intercept.places import Place
from session_store.runs.idempotency import key_place
from session_store.runs.recovery.records import LineKind, Pending, Recorded


class InvocationMemory:
    """`read` gets an invocation's id, and gives the text that its earlier runs have left."""

    def __init__(self, recorded: Recorded, pending: Pending, read: Callable[[str], Awaitable[str | None]]) -> None:
        self._pending, self._read = pending, read
        # The paths of the nodes that have finished without an output: in earlier runs, and in this one.
        self._silent_earlier: set[str] = set()
        self._silent_now: set[str] = set()
        # For each idempotency key of the short form that several steps could take, the step that has it.
        self._claims: dict[str, str] = dict(map(tuple, recorded.others[LineKind.CLAIM]))
        self._unread: str | None = None
        # Whether earlier runs have left anything. Known after `read`.
        self.is_inherited = False

    def inherit_from(self, invocation_id: str) -> None:
        self._unread = invocation_id

    async def read(self) -> None:
        if self._unread:
            if text := await self._read(self._unread):
                silent_nodes, claims = loads(text)
                self._silent_earlier, self.is_inherited = set(silent_nodes), True
                self._claims |= claims
            self._unread = None

    async def text_to_keep(self) -> str | None:
        await self.read()
        silent_nodes = self._silent_earlier | self._silent_now
        return dumps([sorted(silent_nodes), self._claims]) if silent_nodes or self._claims else None

    async def has_finished_silently(self, place: Place, node_path: str) -> bool:
        await self.read()
        return node_path in self._silent_earlier and not place.is_in_a_tool

    def note_silent_end(self, place: Place, node_path: str) -> None:
        if not place.is_in_a_tool:
            self._silent_now.add(node_path)

    async def claim_path(self, place: Place) -> None:
        """Nodes that tools start can have equal paths. The first to start keeps the key that is made from the path."""
        if place.is_in_a_tool:
            await self.read()
            key_place(place, place.subject)

    def claim(self, short_form: str, step: str) -> bool:
        if short_form not in self._claims:
            self._claims[short_form] = step
            self._pending.add(LineKind.CLAIM, short_form, step)
        return self._claims[short_form] == step


def awaits_a_reply(session: Session, invocation_id: str) -> bool:
    """Whether the invocation has an unanswered question, or a task agent that may be waiting for the next message."""
    answered: set[str | None] = set()
    for event in reversed(session.events):
        if event.invocation_id == invocation_id:
            if event.isolation_scope or (event.long_running_tool_ids or set()) - answered:
                return True
            if event.author == "user":
                answered.update(reply.id for reply in event.get_function_responses())
    return False
