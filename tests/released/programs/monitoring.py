"""docs/monitoring.md: the names of metrics, spans and attributes, on which dashboards and alerts are built."""

import asyncio
import sys

from google.adk.events import Event
from google.adk.runners import Runner
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from session_store import ColumnSessionService
from session_store.errors import DuplicateEventError
from tests.released.programs.agents.shop.agent import root_agent, send
from tests.released.shell import raises

reader, exporter, tracers = InMemoryMetricReader(), InMemorySpanExporter(), TracerProvider()
tracers.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(tracers)
metrics.set_meter_provider(MeterProvider([reader]))


def collect():
    scopes = [scope for resource in reader.get_metrics_data().resource_metrics for scope in resource.scope_metrics]
    return {metric.name: metric.data.data_points for scope in scopes for metric in scope.metrics}


async def main():
    async with ColumnSessionService(sys.argv[1], pool_size=3, max_overflow=1) as service:
        session = await service.create_session(app_name="shop", user_id="alice", session_id="42")
        await service.append_event(session, Event(id="e", output=1))
        with raises(DuplicateEventError):
            await service.append_event(session, Event(id="e", output=2))
        await send(Runner(app_name="shop", node=root_agent, session_service=service), "42", "500")
        async with asyncio.timeout(60):
            while "session_store.interrupts.open" not in (points := await asyncio.to_thread(collect)):
                await asyncio.sleep(0.1)
        return points


def values(name, attribute):
    return {point.attributes[attribute]: point.value for point in points[name]}


points = asyncio.run(main())
assert values("session_store.writes.refused", "session_store.reason") == {"duplicate_event": 1}
assert values("session_store.interrupts.open", "session_store.interrupt.kind")["input"] == 1
assert values("session_store.interrupts.oldest_age", "session_store.interrupt.kind")["input"] > 0
assert [point.value for point in points["session_store.runs.abandoned"]] == [0]
assert set(values("db.client.connection.count", "db.client.connection.state")) == {"used", "idle"}
assert 4 in values("db.client.connection.max", "db.client.connection.pool.name").values()
timed = {
    (point.attributes["db.operation.name"], point.attributes.get("error.type", "").rpartition(".")[2])
    for point in points["db.client.operation.duration"]
}
assert {("create_session", ""), ("append_event", ""), ("append_event", "DuplicateEventError")} <= timed

span = next(span for span in exporter.get_finished_spans() if span.name == "session_store.append_event")
expected = {"db.system.name": "sqlite", "db.operation.name": "append_event", "session_store.app_name": "shop"}
assert (expected | {"session.id": "42"}).items() <= span.attributes.items()
assert span.kind is trace.SpanKind.CLIENT and span.attributes["db.namespace"].endswith("sessions.db")
