"""The tree of calls inside one run, and what the wrappers in `steps` ask of the run's journal.

A *step* does work: it is a model call or a tool call with its callbacks, another callback, or a user's own node or
agent. The rest, such as a workflow or an `LlmAgent`, only *arranges* steps. A place's *address* is its path in the
tree. It holds names and counts but no arguments, so it is the same in every attempt.
"""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import enum
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

from google.adk.events.event import Event

T = TypeVar("T")


class PlaceKind(enum.StrEnum):
    # A runner: the run's own, or one inside a tool.
    RUN = "run"
    NODE = "node"
    AGENT = "agent"
    # The code of a custom agent.
    CODE = "code"
    # Code that a model has written, in a code executor.
    EXECUTION = "execution"
    MODEL = "model"
    TOOL = "tool"
    CALLBACK = "callback"
    SUMMARY = "summary"
    # A request of `ctx.run_node`. The node that it starts is its sibling, not its child.
    CALL = "call"
    # That of a node, which is its sibling too.
    TIMEOUT = "timeout"
    # The moment when a workflow with a merge gets a node's result.
    RESULT = "result"


class Place:
    def __init__(
        self,
        journal: "StepJournal",
        parent: "Place | None",
        kind: PlaceKind,
        name: str,
        address: str,
        subject: Any,
        *,
        is_step: bool = False,
    ) -> None:
        self.journal, self.parent, self.kind, self.name, self.address = journal, parent, kind, name, address
        # What runs here: a runner, a node's context, an agent or a function call.
        self.subject = subject
        self.is_step = is_step
        self._step_above: Place | None = parent and parent.step
        self.is_in_a_tool: bool = parent is not None and (kind is PlaceKind.TOOL or parent.is_in_a_tool)
        # As inside an `AgentTool`, whose session is never stored.
        self.is_in_an_inner_run: bool = parent is not None and (kind is PlaceKind.RUN or parent.is_in_an_inner_run)
        # Of a step: ADK's `InvocationContext`.
        self.invocation: Any = None
        # Of a node that `ctx.run_node` has started: which call that was.
        self.call = ""
        # How often `ctx.run_node` has been called here.
        self.calls = 0
        self.counts: dict[tuple[PlaceKind, str], int] = {}
        # The addresses of the nodes below it, by their paths.
        self._first_tries: dict[tuple[PlaceKind, str], str] = {}
        # How many nodes and agents are running right below it, and whether two ever were at once.
        self.running, self.has_run_several = 0, False
        # Of a workflow with a merge: held by a node that has ended, until the workflow acts on that.
        self.handover: asyncio.Lock | None = None
        # The calls that count towards `max_llm_calls`, here and below.
        self.model_calls = 0
        # Of the root: the path and the route of each node that no other has followed, and whether it has any edge.
        self.last_nodes: list[tuple[str, Any, bool]] = []
        # Of a tool call: how many calls before it in the model's answer have the same id.
        self.twin = 0
        self.call_ids: dict[str | None, int] = collections.defaultdict(int)

    @property
    def step(self) -> "Place | None":
        """The innermost one at or above this place. As a field it would be a cycle, and keep the session in memory."""
        return self if self.is_step else self._step_above

    def next_address(self, kind: PlaceKind, name: str) -> str:
        label = name if name.isidentifier() else quote(name, safe="", errors="surrogatepass")
        return f"{self.address}/{kind}:{label}#{self.counts.get((kind, name), 0) + 1}"

    def child(self, kind: PlaceKind, name: str, subject: Any = None, *, is_step: bool = False) -> "Place":
        child = Place(self.journal, self, kind, name, self.next_address(kind, name), subject, is_step=is_step)
        self.counts[kind, name] = self.counts.get((kind, name), 0) + 1
        return child

    def child_for_node(self, kind: PlaceKind, name: str, context: Any, *, is_step: bool = False) -> "Place":
        """A retry is numbered after its first try. Among its siblings it comes when its random backoff is over."""
        if context.attempt_count > 1 and (first := self._first_tries.get((kind, context.node_path))):
            child = Place(self.journal, self, kind, name, f"{first}.{context.attempt_count}", context, is_step=is_step)
        else:
            child = self.child(kind, name, context, is_step=is_step)
            self._first_tries[kind, context.node_path] = child.address
        return child

    @property
    def is_beside_others(self) -> bool:
        return self.has_run_several or (self.parent is not None and self.parent.is_beside_others)

    def lineage(self) -> Iterator["Place"]:
        """This place, and those above it up to the root."""
        place: Place | None = self
        while place:
            yield place
            place = place.parent


def in_words(address: str) -> str:
    """For a message: "node checkout > node pay (time 2)" for "/node:checkout#1/node:pay#2"."""
    words = []
    for part in address.split("/")[1:]:
        kind, _, rest = part.partition(":")
        name, _, count = rest.rpartition("#")
        time, _, attempt = count.partition(".")
        which = f" (time {time})" * (time != "1") + f" (try {attempt})" * bool(attempt)
        words.append(f"{kind} {name.partition('%')[0]}".rstrip() + which)
    return " > ".join(words) or "the run"


# Set only inside a durable run.
here: contextvars.ContextVar[Place | None] = contextvars.ContextVar("session_store_place", default=None)


async def within(place: Place | None, items: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
    """Runs a generator at a place. Its consumer stays where it is."""
    try:
        while True:
            token = here.set(place)
            try:
                item = await anext(items)
            except StopAsyncIteration:
                return
            finally:
                here.reset(token)
            yield item
    finally:
        token = here.set(place)
        try:
            await items.aclose()
        finally:
            with contextlib.suppress(ValueError):  # The garbage collector closes a generator in another context.
                here.reset(token)


@dataclasses.dataclass
class Work:
    """One step, as a wrapper describes it to the journal."""

    place: Place
    # Runs it for real. A step with one result yields that.
    run: Callable[[], AsyncGenerator[Any, None]]
    invocation: Any = None
    # What it has changed in ADK's objects so far, and the way to make those changes again.
    effects: Callable[[], dict[str, Any]] = dict
    restore: Callable[[dict[str, Any]], None] = lambda effects: None
    # From the first item for which this holds, the step runs to its end before ADK gets any more. It is then stored
    # as finished together with its event, and before ADK acts on it.
    is_last: Callable[[Any], bool] = lambda item: True
    # Whether its items are events that ADK will store.
    yields_events: bool = False
    # A step that is given something else in a later attempt does not fit the journal.
    input: Any = None
    # The address of its own timeout, if it has one.
    timeout: str = ""
    # Whether a failure may be recorded although the step has started others.
    may_fail_as_a_whole: bool = True
    # Called once it has given its last item without an error, whether it has run or was answered from the journal.
    on_finished: Callable[[], None] = lambda: None


class StepJournal(Protocol):
    # The run's number in its session.
    run: int

    @property
    def is_over(self) -> bool:
        """Once the run has ended, tasks that it left behind are not its steps any more."""

    def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        """Runs a step, or gives the recorded items of one that has finished."""

    def arrange(self, place: Place, events: AsyncGenerator[Event, None], input: Any) -> AsyncGenerator[Event, None]:
        """Runs a node or an agent of ADK's own."""

    async def with_timeout(self, address: str, seconds: float, node: Coroutine[Any, Any, None]) -> None:
        """Runs a node as `asyncio.wait_for` does."""

    async def hand_over(self, place: Place, node: Awaitable[Any]) -> Any:
        """Returns the context of a node that has ended, in the order of the first attempt."""

    async def before_call(self, place: Place, name: str, node_input: Any) -> str:
        """Before `ctx.run_node`, which numbers its nodes in the order of the calls. Returns the call's own name."""

    async def after_call(self, place: Place) -> None: ...

    async def before_code_execution(self, place: Place) -> None: ...

    def begin_invocation(self, place: Place, invocation: Any) -> None: ...

    def has_started(self, address: str) -> bool:
        """Whether an earlier attempt has started this place."""

    def see_agents_input(self, place: Place, session: Any) -> None:
        """The session's last event is the input of an agent that runs as a node. ADK never stores it."""

    def see_unstored(self, place: Place, event: Event) -> None:
        """Before ADK adds an event to the session of an inner run."""

    def is_new_path(self, session: Any, node_path: str) -> bool:
        """Whether no node of the run's invocation has been at this path, or below it."""

    def is_first_at(self, session: Any, node_path: str) -> bool:
        """As above. From now on one has."""

    def has_finished_silently(self, place: Place, node_path: str) -> Awaitable[bool]:
        """Whether an earlier run of the invocation has finished this node, which gave no output."""

    def note_silent_end(self, place: Place, node_path: str) -> None: ...

    def claim(self, short_form: str, step: str) -> bool:
        """Whether this step is the first of the invocation to ask for an idempotency key of this short form."""

    def recall(self, place: Place, what: Any) -> list[Any]:
        """The result that an earlier attempt has noted for this call inside a step, in a list, or else []."""

    def remember(self, place: Place, what: Any, result: Any) -> None: ...

    async def store(self) -> None:
        """Returns once all that has happened so far is stored."""

    async def show_to_plugins(self, place: Place, invocation: Any, event: Event, show: Callable[[], Any]) -> Any:
        """Calls `show` unless the plugins have seen the event in an earlier attempt."""

    def does_not_fit(self, place: Place, reason: str) -> BaseException:
        """Stops the attempt. The caller raises the result."""


class PassingJournal:
    """A `StepJournal` that records nothing, and lets every step run."""

    run, is_over = 0, False

    def perform(self, work: Work) -> AsyncGenerator[Any, None]:
        return within(work.place, work.run())

    def arrange(self, place: Place, events: AsyncGenerator[Event, None], input: Any) -> AsyncGenerator[Event, None]:
        return within(place, events)

    async def with_timeout(self, address: str, seconds: float, node: Coroutine[Any, Any, None]) -> None:
        await asyncio.wait_for(node, seconds)

    async def hand_over(self, place: Place, node: Awaitable[Any]) -> Any:
        return await node

    async def before_call(self, place: Place, name: str, node_input: Any) -> str:
        return name

    async def show_to_plugins(self, place: Place, invocation: Any, event: Event, show: Callable[[], Any]) -> Any:
        return await show()

    def does_not_fit(self, place: Place, reason: str) -> BaseException:
        return RuntimeError(reason)

    def claim(self, short_form: str, step: str) -> bool:
        return True

    def recall(self, place: Place, what: Any) -> list[Any]:
        return []

    def _nothing(self, *_: Any) -> Any:
        return None

    async def _nothing_later(self, *_: Any) -> Any:
        return None

    begin_invocation = has_started = is_new_path = is_first_at = note_silent_end = remember = _nothing
    see_agents_input = see_unstored = _nothing
    after_call = before_code_execution = has_finished_silently = store = _nothing_later
