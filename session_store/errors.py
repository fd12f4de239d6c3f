"""The store's own errors. Where ADK defines one, such as a stale session, ADK's is raised."""


class StoreError(Exception):
    """Base of every error here. The message names the cause and the remedy."""


class InvalidInputError(StoreError, ValueError):
    """An argument, id, event or file cannot be used. Nothing was written."""


class DuplicateEventError(InvalidInputError):
    """The session already has a different event with this id."""


class DatabaseError(StoreError):
    """The database could not be reached, or refused a statement."""


class SchemaError(StoreError):
    """The tables are missing, or belong to another release of this package."""


class DependencyError(StoreError):
    """The installed ADK has changed something that the store relies on."""


class UnreadableEventError(StoreError):
    """A stored row is not an event that the installed ADK can load."""


class EncryptionError(StoreError):
    """A key is missing, or an encrypted value was altered or moved. The message names keys only by their ids."""


class UpgradeError(StoreError):
    """The upgrade from ADK's own tables has not been run, is unfinished, or cannot go on."""


class SessionBusyError(StoreError):
    """Another run holds the session. Nothing was stored.

    Args:
        session_id: The session.
        retry_after: Seconds after which it is worth trying again.
        cause: What is in the way, if it is not another run.
    """

    def __init__(self, session_id: str, retry_after: float, cause: str | None = None) -> None:
        super().__init__(session_id, retry_after, cause)
        self.session_id = session_id
        self.retry_after = retry_after
        self.cause = cause

    def __str__(self) -> str:
        if self.cause:
            return f"The session {self.session_id!r} is busy: {self.cause}. Send the message again later."
        return f"Another run holds the session {self.session_id!r}. Send the message again when it has ended."


class QueueFullError(SessionBusyError):
    """As many runs as `max_waiting_runs` allows are waiting on the session. Nothing was stored."""


class RequestIdReusedError(InvalidInputError):
    """The session has had another message under this request id."""


class RunNotFoundError(InvalidInputError):
    """The session has no run with this number."""


class RunFailedError(StoreError):
    """A run was stopped for the reason given, or has failed where the caller could not get its own error."""


class ReplyRefusedError(StoreError, ValueError):
    """A reply to an interrupt was not stored.

    Attributes:
        interrupt_id: The interrupt that the reply was for.
    """

    interrupt_id: str


class AlreadyAnsweredError(ReplyRefusedError):
    """The interrupt already has a reply, or the question that the reply was made for is no longer open.

    Args:
        interrupt_id: The interrupt that the reply was for.
        retry_after: Seconds after which the same reply may be sent again, or None if waiting will not help.
        invocation_id: The invocation to resume, if the first reply's run may have died.
    """

    def __init__(self, interrupt_id: str, retry_after: float | None, invocation_id: str | None = None) -> None:
        super().__init__(interrupt_id, retry_after, invocation_id)
        self.interrupt_id = interrupt_id
        self.retry_after = retry_after
        self.invocation_id = invocation_id

    def __str__(self) -> str:
        if self.retry_after is None and self.invocation_id is None:
            return (
                f"Interrupt {self.interrupt_id!r} already has another answer, or the run of this one has finished. "
                "Rewind the session to change it."
            )
        again = "" if self.retry_after is None else f"send the reply again in {self.retry_after:.1f} s, or "
        return (
            f"Interrupt {self.interrupt_id!r} is already answered. If that run died, {again}resume it with "
            f"run_async(invocation_id={self.invocation_id!r}) and no message."
        )


class OutdatedReplyError(AlreadyAnsweredError):
    """The question that the reply was made for is no longer open. Another may have taken its id."""

    def __str__(self) -> str:
        return (
            f"The question that this reply to {self.interrupt_id!r} was made for has been answered, changed or "
            "withdrawn. Read the open interrupts again, and answer one of those."
        )


class DismissedError(AlreadyAnsweredError):
    """The interrupt was dismissed, and takes no reply."""

    def __str__(self) -> str:
        return f"Interrupt {self.interrupt_id!r} was dismissed, and takes no reply. Send a new message instead."


class InvalidReplyError(ReplyRefusedError):
    """The reply does not fit its schema. Once stored, it would make ADK reject every later reply too.

    Args:
        interrupt_id: The interrupt that the reply was for.
        fault: The fields that are wrong, without their values.
    """

    def __init__(self, interrupt_id: str, fault: str) -> None:
        super().__init__(interrupt_id, fault)
        self.interrupt_id = interrupt_id
        self.fault = fault

    def __str__(self) -> str:
        return f"The reply to interrupt {self.interrupt_id!r} does not fit its schema ({self.fault}). Correct it."
