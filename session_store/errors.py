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


class UnreadableEventError(StoreError):
    """A stored row is not an event that the installed ADK can load."""


class UpgradeError(StoreError):
    """The move from ADK's own tables has not happened yet, or cannot go on."""
