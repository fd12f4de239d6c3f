"""How a check fails or is skipped."""

import contextlib
from collections.abc import Iterator
from typing import Any

from session_store.testing.support.comparing import as_plain, differences, join_problems
from session_store.testing.support.services import describe_error


class CheckFailed(Exception):
    """The message says what came back wrong."""


class CheckSkipped(Exception):
    """The message says why the check cannot apply."""


def expect(what: str, actual: Any, expected: Any) -> None:
    if problems := list(differences(as_plain(expected), as_plain(actual), what)):
        raise CheckFailed(join_problems(problems))


@contextlib.contextmanager
def expect_error(what: str, error_class: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_class:
        return
    except Exception as error:
        raise CheckFailed(f"{what} raised {describe_error(error)}, not {error_class.__name__}") from error
    raise CheckFailed(f"{what} did not raise {error_class.__name__}")


def adk_attribute_or_skip(owner: object, name: str) -> Any:
    """Returns an attribute that only later ADK releases have, or skips the check if it is missing."""
    if not hasattr(owner, name):
        raise CheckSkipped(f"this ADK release has no {name}")
    return getattr(owner, name)
