"""The users and apps that the kit works under, for a service that takes only those that exist."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from google.adk.sessions import BaseSessionService, Session

from session_store.testing.support.services import KitUsageError, OpenService, awaited, describe_error, new_service

_CreateUser = Callable[[Any, str, str], Any]


class KitUsers(NamedTuple):
    first: str = "user"
    second: str = "second"
    # Never given a session.
    stranger: str = "stranger"


class UserNotCreated(KitUsageError):
    """The team's function has failed, and not their service."""


def with_users(
    open_service: OpenService, *, create: Callable[[Any, str, str], Any] | None = None, ids: Sequence[str] = ()
) -> OpenService:
    """For a service that takes only users or apps that exist, as with a foreign key to your own table.

    Args:
        open_service: Opens a new service on the same storage.
        create: A module-level function, plain or async. The kit calls `create(service, app_name, user_id)` before it
            creates a session. It must do nothing for an app or a user that exists, also beside another call.
        ids: Three users, which the kit takes in place of names of its own.

    Returns:
        What to give the kit as `open_service`.

    Raises:
        KitUsageError: `ids` has other than three different ids.
    """
    if ids and (isinstance(ids, str) or not len(ids) == len(set(ids)) == len(KitUsers._fields)):
        raise KitUsageError("name three different users, or none")
    return _WithUsers(open_service, create, KitUsers(*ids))


@dataclasses.dataclass(frozen=True)
class _WithUsers:
    # Under this name `inspect.unwrap` finds it.
    __wrapped__: OpenService = dataclasses.field(repr=False)
    create: _CreateUser | None
    users: KitUsers

    async def __call__(self) -> BaseSessionService:
        service = await new_service(self.__wrapped__)
        if self.create:
            _create_users_first(service, self.create)
        return service


def _create_users_first(service: BaseSessionService, create: _CreateUser) -> None:
    create_session, created = service.create_session, set()

    async def after_its_user(*, app_name: str, user_id: str, **rest: Any) -> Session:
        if (app_name, user_id) not in created:
            try:
                await awaited(create(service, app_name, user_id))
            except Exception as error:
                raise UserNotCreated(f"the function that creates a user raised {describe_error(error)}") from None
            created.add((app_name, user_id))
        return await create_session(app_name=app_name, user_id=user_id, **rest)

    service.create_session = after_its_user  # type: ignore[method-assign]


def users_of(open_service: OpenService) -> KitUsers:
    return open_service.users if isinstance(open_service, _WithUsers) else KitUsers()
