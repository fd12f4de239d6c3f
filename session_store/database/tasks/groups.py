"""Lets writes that arrive together share one commit.

A write that finds no other under way goes at once. Otherwise it joins a group, which is sent on the event loop's
next pass, or as soon as the group before it has committed. No write ever waits for others to arrive.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from session_store.database.tasks.forks import ForkAware
from session_store.database.tasks.locks import Locks

Item = TypeVar("Item")
Result = TypeVar("Result")
# Gives each item's result, or the error that is its own. If it raises, each item is tried alone.
Together = Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]]

_TRY_ALONE: Any = object()


class _Group(Generic[Item]):
    def __init__(self) -> None:
        self.members: dict[asyncio.Future[Any], Item] = {}
        self.task: asyncio.Task[dict[asyncio.Future[Any], Any]] | None = None


class Groups(ForkAware):
    """With `one_at_a_time`, a group takes in members until the one before it has committed."""

    def __init__(self, *, largest: int, one_at_a_time: bool) -> None:
        self._largest = largest
        self._turns = Locks() if one_at_a_time else None
        super().__init__()

    def start_afresh(self) -> None:
        self._open: dict[Hashable, _Group[Any]] = {}
        self._under_way: set[object] = set()

    async def run(
        self, kind: Hashable, item: Item, alone: Callable[[], Awaitable[Result]], together: Together[Item, Result]
    ) -> Result:
        """Only items of one `kind` are grouped. An item must be safe to repeat after its commit."""
        has_company, mark = bool(self._under_way), object()
        self._under_way.add(mark)
        try:
            result: Result | Exception = await self._join(kind, item, together) if has_company else _TRY_ALONE
            if isinstance(result, Exception):
                raise result
            return await alone() if result is _TRY_ALONE else result
        finally:
            self._under_way.discard(mark)

    async def _join(self, kind: Hashable, item: Item, together: Together[Item, Any]) -> Any:
        loop = asyncio.get_running_loop()
        group = self._open.get((loop, kind))
        if group is None or len(group.members) >= self._largest:
            group = self._open[loop, kind] = _Group()
            group.task = loop.create_task(self._send(loop, kind, group, together))
            # A callback, because a task that is cancelled before its first step runs none of its own code.
            group.task.add_done_callback(functools.partial(self._answer, loop, kind, group))
        answer = loop.create_future()
        group.members[answer] = item
        try:
            return await answer
        finally:
            del group.members[answer]
            if answer.cancelled() and not group.members and group.task:
                self._close(loop, kind, group)
                group.task.cancel()

    def _close(self, loop: asyncio.AbstractEventLoop, kind: Hashable, group: _Group[Any]) -> None:
        if self._open.get((loop, kind)) is group:
            del self._open[loop, kind]

    async def _send(
        self, loop: asyncio.AbstractEventLoop, kind: Hashable, group: _Group[Item], together: Together[Item, Any]
    ) -> "dict[asyncio.Future[Any], Any]":
        async with self._turns.held(loop) if self._turns else contextlib.nullcontext():
            self._close(loop, kind, group)
            members = dict(group.members)
            return dict(zip(members, await together(list(members.values())), strict=True))

    def _answer(
        self, loop: asyncio.AbstractEventLoop, kind: Hashable, group: _Group[Any], task: "asyncio.Task[Any]"
    ) -> None:
        self._close(loop, kind, group)
        results = {} if task.cancelled() or task.exception() else task.result()
        for answer in group.members:
            if not answer.done():
                answer.set_result(results.get(answer, _TRY_ALONE))
