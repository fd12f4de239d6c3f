"""When the current task last asked the database, so that the rows it holds can be judged by the rules of that time."""

import contextvars
import math

# By `time.perf_counter`.
asked_at: contextvars.ContextVar[float] = contextvars.ContextVar("session_store_asked_at", default=math.inf)
