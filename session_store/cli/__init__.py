"""The `session-store` command. Its modules parse and print; the work is done elsewhere."""

import importlib
from typing import Any

import click

from session_store.cli.output import printable
from session_store.errors import InvalidInputError, StoreError

# A module loads when its command runs, and imports ADK only inside a command, so that help is instant.
_MODULE_BY_COMMAND = {
    "demo": "demo",
    **dict.fromkeys(("status", "upgrade", "finish", "verify", "rollback", "drop-legacy"), "upgrade"),
    **dict.fromkeys(("pending", "sessions", "show", "prune", "erase-user", "export", "import"), "operations"),
    "schema": "compat",
    "validate": "compat",
    "check-schema": "compat",
    "scan": "compat",
    "check": "check",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        module = importlib.import_module(f"{__name__}.{_MODULE_BY_COMMAND[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_") + "_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StoreError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InvalidInputError) else 1)


@click.group(cls=_Commands)
@click.version_option(package_name="adk-session-store")
def main() -> None:
    """Store, migrate and inspect Google ADK sessions.

    A URL may come from SESSION_STORE_URL. Exit status: 0 done, 1 the check or job failed, 2 wrong call.
    """
