"""Gives each operation a span and records its duration. Spans carry ids, and never a payload or an error's message."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, ParamSpec, TypeVar

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from session_store.events.ids import is_storable_id
from session_store.telemetry import metrics

P = ParamSpec("P")
T = TypeVar("T")
_W3C = TraceContextTextMapPropagator()
_NOT_TRACING = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)


def traced(name: str) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Decorates a method of the service, or a function that takes the service first."""

    def decorate(operation: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        named: metrics.Attributes = {"db.operation.name": name}

        @functools.wraps(operation)
        async def observed(*arguments: P.args, **keywords: P.kwargs) -> T:
            service = arguments[0] if arguments else keywords.get("service")
            database: metrics.Attributes = getattr(service, "_database_attributes", {})
            attributes, provider, started = database | named, trace.get_tracer_provider(), time.perf_counter()
            try:
                if isinstance(provider, _NOT_TRACING):
                    return await operation(*arguments, **keywords)
                with _span(provider, name, attributes | _ids(arguments, keywords)):
                    return await operation(*arguments, **keywords)
            except BaseException as error:
                attributes |= metrics.error_attributes(error)
                metrics.count_if_refusal(error, database)
                raise
            finally:
                metrics.instruments.duration.record(time.perf_counter() - started, attributes)

        return observed

    return decorate


@contextlib.contextmanager
def _span(provider: trace.TracerProvider, name: str, attributes: metrics.Attributes) -> Iterator[None]:
    with _tracer(provider).start_as_current_span(
        f"session_store.{name}",
        kind=trace.SpanKind.CLIENT,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield
        except Exception as error:
            span.set_attributes(metrics.error_attributes(error))
            span.set_status(trace.StatusCode.ERROR)
            raise


def current_trace() -> str | None:
    """The current span as a W3C `traceparent`, if there is one."""
    carrier: dict[str, str] = {}
    _W3C.inject(carrier)
    return carrier.get("traceparent")


def run_span(run: Any, first_trace: str | None) -> contextlib.AbstractContextManager[object]:
    """For an attempt that does not run under its caller's span. It links to the first attempt, or to the request."""
    first = trace.get_current_span(_W3C.extract({"traceparent": first_trace or ""}, Context())).get_span_context()
    attributes = _ids((), {"app_name": run.app_name, "session_id": run.session_id})
    return _tracer(trace.get_tracer_provider()).start_as_current_span(
        "session_store.run",
        attributes=attributes | {"session_store.run.number": run.number, "session_store.run.attempt": run.attempts},
        links=[trace.Link(first)] if first.is_valid else [],
        record_exception=False,
        set_status_on_exception=False,
    )


@functools.lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("session_store")


def _ids(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> metrics.Attributes:
    session = keywords.get("session", arguments[1] if len(arguments) > 1 else None)
    found: dict[str, Any] = {
        "session_store.app_name": keywords.get("app_name", getattr(session, "app_name", None)),
        "session.id": keywords.get("session_id", getattr(session, "id", None)),
    }
    return {name: value for name, value in found.items() if is_storable_id(value)}
