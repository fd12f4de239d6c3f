"""Runs Python programs in forks of a process that has imported ADK, because that import takes seconds."""

import gc
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.released import source


class Ended(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_forked(arguments, folder=".", variables=None, stdin=""):
    """Does what `python ARGUMENTS` does in `folder`. The arguments begin with a file, or with `-m` and a module."""
    with tempfile.TemporaryDirectory() as temporary:
        streams = [Path(temporary, name) for name in ("stdin", "stdout", "stderr")]
        streams[0].write_text(stdin, "utf-8")
        given = (list(map(str, arguments)), folder, variables or {}, streams)
        process = multiprocessing.get_context("fork").Process(target=_be_the_program, args=given)
        process.start()
        process.join()
        return Ended(process.exitcode, *(stream.read_text("utf-8") for stream in streams[1:]))


def _be_the_program(arguments, folder, variables, streams):
    for number, stream in enumerate(streams):
        os.dup2(os.open(stream, os.O_RDWR | os.O_CREAT), number)
    sys.stdin = os.fdopen(0, encoding="utf-8", closefd=False)
    os.chdir(folder)
    os.environ.update(variables)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


class Python:
    """Runs programs, one at a time, on the `session_store` in a folder."""

    def __init__(self, source_folder):
        self._process = source.start(source_folder, "-m", __name__)
        assert self._process.stdout.readline().strip() == str(source_folder)

    def run(self, *arguments, **options):
        """Takes what `run_forked` takes. Returns what the program printed, which must exit with 0."""
        print(json.dumps([arguments, options], default=str), file=self._process.stdin, flush=True)
        ended = Ended(*json.loads(self._process.stdout.readline()))
        assert ended.status == 0, ended.stdout + ended.stderr
        return ended.stdout

    def close(self):
        self._process.communicate()


def serve():
    import session_store
    from session_store import ColumnSessionService, legacy, operations  # noqa: F401

    gc.freeze()
    print(Path(session_store.__file__).parents[1], flush=True)
    for line in sys.stdin:
        arguments, options = json.loads(line)
        print(json.dumps(run_forked(arguments, **options)), flush=True)


if __name__ == "__main__":
    serve()
