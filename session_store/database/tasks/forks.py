"""Lets a forked child start afresh, without the locks, threads and connections that belong to its parent."""

import ctypes
import os
import weakref


class ForkAware:
    """`start_afresh` runs when the object is made, and again in a child just after a fork."""

    def __init__(self) -> None:
        self.start_afresh()
        _aware.add(self)

    def start_afresh(self) -> None:
        raise NotImplementedError


_aware: "weakref.WeakSet[ForkAware]" = weakref.WeakSet()


def never_free(inherited: object) -> None:
    """Even at exit. A driver closes a connection when it is freed, and that would end the parent's too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _in_child() -> None:
    for each in list(_aware):
        each.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
