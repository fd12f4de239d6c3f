"""One OpenTelemetry span for each operation. Spans carry ids, and never a payload or an error's message."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, ParamSpec, TypeVar

from opentelemetry import trace

from session_store.events.ids import is_storable_id

P = ParamSpec("P")
T = TypeVar("T")


def traced(name: str) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Decorates a method of the service, or a function that takes the service first."""

    def decorate(operation: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        @functools.wraps(operation)
        async def in_span(*arguments: P.args, **keywords: P.kwargs) -> T:
            provider = trace.get_tracer_provider()
            if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
                return await operation(*arguments, **keywords)
            with _span(provider, name, _attributes(arguments, keywords)):
                return await operation(*arguments, **keywords)

        return in_span

    return decorate


@contextlib.contextmanager
def _span(provider: trace.TracerProvider, name: str, attributes: dict[str, str]) -> Iterator[None]:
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
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise


@functools.lru_cache(maxsize=1)
def _tracer(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("session_store")


def _attributes(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, str]:
    service, session, *_ = *arguments, None, None
    service, session = keywords.get("service", service), keywords.get("session", session)
    found: dict[str, Any] = {
        "db.system.name": getattr(getattr(service, "db_engine", None), "name", None),
        "session_store.app_name": keywords.get("app_name", getattr(session, "app_name", None)),
        "session.id": keywords.get("session_id", getattr(session, "id", None)),
    }
    return {name: value for name, value in found.items() if is_storable_id(value)}
