"""The OpenTelemetry metrics that calls record, and the attributes that metrics share with spans.

No attribute holds an app's name, an id or a stored text: callers choose those, and each value would be a new series.
"""

from opentelemetry.metrics import Meter, get_meter

from session_store import adk
from session_store.database.base import Database, original
from session_store.errors import (
    AlreadyAnsweredError,
    DismissedError,
    DuplicateEventError,
    InvalidReplyError,
    QueueFullError,
    SessionBusyError,
)

Attributes = dict[str, str | int]

# In seconds, as the database conventions advise. The default buckets are made for milliseconds.
_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
_REFUSALS: dict[type[BaseException], str] = {
    DuplicateEventError: "duplicate_event",
    InvalidReplyError: "invalid_reply",
    AlreadyAnsweredError: "already_answered",
    DismissedError: "dismissed",
    SessionBusyError: "session_busy",
    QueueFullError: "session_busy",
}


class Instruments:
    def __init__(self, meter: Meter) -> None:
        self.duration = meter.create_histogram(
            "db.client.operation.duration",
            "s",
            "Duration of database client operations.",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )
        self.refused = meter.create_counter(
            "session_store.writes.refused", "{write}", "Writes and runs that were refused, the stale ones included."
        )


# Until the application sets a provider, these do nothing. OpenTelemetry then connects them to it.
meter = get_meter("session_store")
instruments = Instruments(meter)


def database_attributes(database: Database) -> Attributes:
    """Taken from the URL, without its user, password and options. If it lists several hosts, none is named."""
    url = database.engine.url
    query = {name: ",".join(values) for name, values in url.normalized_query.items()}
    host, port = query.get("host", url.host or ""), query.get("port", str(url.port or ""))
    found: Attributes = {"db.system.name": database.engine.name}
    if namespace := "|".join(filter(None, (url.database, database.schema))):
        found["db.namespace"] = namespace
    if host and "," not in host:
        found["server.address"] = host
        if port.isdecimal():
            found["server.port"] = int(port)
    return found


def error_attributes(error: BaseException) -> Attributes:
    """The error's class and the database's error code. Not the message, which could quote users' data."""
    code = error.__cause__ and _status_code(original(error.__cause__))
    return {"error.type": type(error).__name__, **({"db.response.status_code": str(code)} if code else {})}


def _status_code(error: BaseException) -> object:
    """MySQL's error number, PostgreSQL's SQLSTATE, or SQLite's extended result code."""
    if type(error).__module__.startswith(("pymysql.", "asyncmy.")):
        return next((number for number in error.args[:1] if isinstance(number, int)), None)
    return getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorcode", None)


def count_if_refusal(error: BaseException, database: Attributes) -> None:
    if reason := "stale_session" if adk.is_stale(error) else _REFUSALS.get(type(error)):
        instruments.refused.add(1, database | {"session_store.reason": reason})
