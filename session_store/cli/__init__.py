"""The `session-store` command. Its modules parse and print; the work is done elsewhere."""

from typing import Any

import click

from session_store.cli import check, compat, demo, replay, upgrade
from session_store.cli.operations import (
    distribute,
    doctor,
    encryption,
    interrupts,
    retention,
    sessions,
    stats,
    transfer,
)
from session_store.errors import InvalidInputError, StoreError
from session_store.terminal import printable

# In the order of the help. Each command imports ADK only when it runs, so that help is instant.
_COMMANDS = [
    demo.demo_command,
    upgrade.status_command,
    upgrade.upgrade_command,
    upgrade.finish_command,
    upgrade.verify_command,
    upgrade.rollback_command,
    upgrade.drop_legacy_command,
    interrupts.pending_command,
    interrupts.decisions_command,
    interrupts.dismiss_command,
    sessions.runs_command,
    sessions.sessions_command,
    sessions.show_command,
    stats.stats_command,
    retention.prune_command,
    retention.erase_user_command,
    doctor.doctor_command,
    encryption.new_key_command,
    encryption.rekey_command,
    distribute.distribute_command,
    transfer.export_command,
    transfer.import_command,
    replay.replay_command,
    replay.check_resume_command,
    compat.schema_command,
    compat.validate_command,
    compat.check_schema_command,
    compat.scan_command,
    check.check_command,
]


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StoreError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, InvalidInputError) else 1)


@click.group(cls=_Commands, commands=_COMMANDS)
@click.version_option(package_name="adk-session-store")
def main() -> None:
    """Store, migrate and inspect Google ADK sessions.

    A URL may come from SESSION_STORE_URL. Exit status: 0 done, 1 the check or job failed, 2 wrong arguments.
    """
