"""Imported by the process from which writers are forked, so that each of them starts at once."""

import gc
import importlib

from session_store.testing.processes.warm_up import warm_up

for module in ("tests.faults.writer", "session_store.legacy.bridge", "aiomysql", "aiosqlite", "asyncpg"):
    importlib.import_module(module)
for dialect, module in {"mysql": "server", "postgresql": "server", "sqlite": "file"}.items():
    importlib.import_module(f"session_store.database.{dialect}.{module}")
    importlib.import_module(f"sqlalchemy.dialects.{dialect}")
warm_up()
gc.freeze()
