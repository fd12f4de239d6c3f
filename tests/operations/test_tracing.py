import pytest
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from session_store import ColumnSessionService
from session_store.errors import DatabaseError
from session_store.operations import list_interrupts
from tests.legacy.support import kind_of
from tests.servers import sql
from tests.support import KEY, said


@pytest.fixture
def exporter(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter


async def test_each_operation_is_one_span_without_payloads(exporter):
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
    ids = {"session_store.app_name": "shop", "session.id": "s1"}
    assert spans[1].attributes == {"db.system.name": "sqlite", "db.operation.name": "append_event"} | ids
    assert (spans[2].status.is_ok, spans[2].attributes["error.type"]) == (False, "DuplicateEventError")
    assert "secret" not in "".join(span.to_json() for span in spans)


async def test_a_span_names_the_database_and_its_code_for_an_error(url, exporter):
    parsed, kind = sa.make_url(url), kind_of(url)
    drivers = {"sqlite": ["aiosqlite"], "postgresql": ["asyncpg", "psycopg"], "mysql": ["aiomysql", "asyncmy"]}
    no_such_table = {"sqlite": "1", "postgresql": "42P01", "mysql": "1146"}
    server = {"server.address": parsed.host, "server.port": parsed.port} if parsed.host else {}
    for driver in drivers[kind]:
        async with ColumnSessionService(parsed.set(drivername=f"{kind}+{driver}")) as service:
            await service.prepare_tables()
            await sql(url, "ALTER TABLE store_interrupts RENAME TO gone")
            with pytest.raises(DatabaseError):
                await list_interrupts(service=service)
            await sql(url, "ALTER TABLE gone RENAME TO store_interrupts")
        assert exporter.get_finished_spans()[-1].attributes == server | {
            "db.system.name": kind,
            "db.namespace": parsed.database,
            "db.operation.name": "list_interrupts",
            "db.response.status_code": no_such_table[kind],
            "error.type": "DatabaseError",
        }
