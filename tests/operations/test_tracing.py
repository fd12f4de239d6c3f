import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from session_store import ColumnSessionService
from session_store.operations import list_interrupts
from tests.support import KEY, said


async def test_each_operation_is_one_span_without_payloads(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    async with ColumnSessionService("sqlite://") as service:
        session = await service.create_session(**KEY, state={"k": "secret"})
        await service.append_event(session, said("secret", id="secret"))
        with pytest.raises(ValueError, match="secret"):
            await service.append_events(session=session, events=[said("other", id="secret")])
        await service.get_session(**KEY)
        await list_interrupts(service)
    spans = exporter.get_finished_spans()
    names = ["create_session", "append_event", "append_events", "get_session", "list_interrupts"]
    assert [span.name for span in spans] == [f"session_store.{name}" for name in names]
    assert spans[1].attributes == {"db.system.name": "sqlite", "session_store.app_name": "shop", "session.id": "s1"}
    assert (spans[2].status.is_ok, spans[2].attributes["error.type"]) == (False, "DuplicateEventError")
    assert "secret" not in "".join(span.to_json() for span in spans)
