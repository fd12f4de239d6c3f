"""Every public name, argument and flag of the release is still there. `surface.txt` lists them."""

from pathlib import Path

import click
import pytest

from session_store import ColumnSessionService, errors
from tests.released import source, surface

RELEASED = set(Path(__file__).with_name("surface.txt").read_text().splitlines())


def test_nothing_public_is_gone_or_changed():
    assert surface.broken(RELEASED, surface.promises()) == []


def test_the_list_is_the_releases_own(released_source):
    assert set(source.run(released_source, "-m", "tests.released.surface").splitlines()) == RELEASED


async def test_attributes_that_only_an_instance_has(sqlite_url):
    answered, invalid = errors.AlreadyAnsweredError("a", 1.5), errors.InvalidReplyError("b", "why")
    assert (answered.interrupt_id, answered.retry_after, invalid.interrupt_id, invalid.fault) == ("a", 1.5, "b", "why")
    async with ColumnSessionService(sqlite_url) as service:
        assert service.db_engine.name == "sqlite"


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, new=2, *, c=3, newer=4: None, False),
        (lambda a=0, b=1, c=3: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=2, *, c=3: None, True),
        (lambda a, *, b=1, c=3: None, True),
        (lambda a, new=0, b=1, *, c=3: None, True),
        (lambda a, b=1, *, c=3, new: None, True),
        (lambda renamed, b=1, *, c=3: None, True),
    ],
)
def test_only_additions_to_a_function_pass(changed, breaks):
    before = set(surface.of_function("f", lambda a, b=1, *, c=3: None))
    assert bool(surface.broken(before, set(surface.of_function("f", changed)))) == breaks


def test_only_additions_to_a_command_pass():
    def with_options(*names, **settings):
        return set(surface.of_command("c", click.Command("c", params=[click.Option([n], **settings) for n in names])))

    before = with_options("--a")
    assert surface.broken(before, with_options("--new", "--a")) == []
    for changed in (with_options("--b"), with_options("--a", is_flag=True), with_options("--a", required=True)):
        assert surface.broken(before, changed)
