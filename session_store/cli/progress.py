"""Shows a long command's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
from collections.abc import Iterator

from session_store.telemetry.progress import OnProgress, logged_progress
from session_store.terminal import printable


def shown_progress(*, name_steps: bool = True) -> contextlib.AbstractContextManager[OnProgress]:
    return _bar() if sys.stderr.isatty() else logged_progress(name_steps=name_steps)


@contextlib.contextmanager
def _bar() -> Iterator[OnProgress]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TaskID

    steps: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:

        def show(step: str, done: int, total: int) -> None:
            if step not in steps:
                steps[step] = bar.add_task(escape(printable(step)), total=None)
            for name, task in steps.items():
                bar.update(task, visible=name == step)
            bar.update(steps[step], completed=done, total=total or None)

        yield show
