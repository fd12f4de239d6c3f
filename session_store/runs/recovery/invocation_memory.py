"""What the runs of one invocation tell each other. It is kept for as long as a reply can resume the invocation."""

import dataclasses

from google.adk.sessions.session import Session

from session_store.events.jsontext import dumps, loads


@dataclasses.dataclass
class InvocationMemory:
    # The paths of the nodes that have finished without an output.
    silent_nodes: set[str] = dataclasses.field(default_factory=set)
    # For each idempotency key of the short form that several steps could take, the step that has it.
    claims: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def parse(cls, text: str | None) -> "InvocationMemory":
        silent_nodes, claims = loads(text) if text else ((), {})
        return cls(set(silent_nodes), claims)

    def text(self) -> str | None:
        return dumps([sorted(self.silent_nodes), self.claims]) if self.silent_nodes or self.claims else None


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
