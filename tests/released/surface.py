"""Prints the public surface of the `session_store` that Python finds, one promise for each line."""

import dataclasses
import importlib
import inspect
import typing

from session_store import errors, legacy
from session_store.cli import main

PACKAGES = ["", ".operations", ".legacy", ".own_tables", ".compat", ".testing"]
REQUIRES = " requires "
_PUBLIC_SPECIAL_METHODS = {"__aenter__", "__aexit__"}


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("session_store")


def of_function(path, function):
    yield f"{path} is {'async' if inspect.iscoroutinefunction(function) else 'called directly'}"
    arguments = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(arguments):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{path} takes any {each.kind.description} arguments"
            continue
        if each.kind is not each.KEYWORD_ONLY:
            yield f"{path} takes {each.name} at position {position}"
        if each.kind is not each.POSITIONAL_ONLY:
            yield f"{path} takes {each.name} by keyword"
        if each.default is each.empty:
            yield f"{path}{REQUIRES}{each.name}"
        else:
            yield f"{path} defaults {each.name} to {each.default!r}"


def of_value(path, value):
    if inspect.isfunction(value):
        yield from of_function(path, value)
    elif isinstance(value, bool | int | str | tuple):
        yield f"{path} equals {value!r}"
    else:
        yield f"{path} can be read"


def of_members(path, cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    yield from (f"{path}.{name} can be read" for name in fields)
    yield from (f"{path} unpacks {name} at position {n}" for n, name in enumerate(getattr(cls, "_fields", ())))
    for name in {name for base in filter(is_ours, cls.__mro__) for name in vars(base)} - set(fields):
        if not name.startswith("_") or name in _PUBLIC_SPECIAL_METHODS:
            yield from of_value(f"{path}.{name}", getattr(cls, name))


def of_class(path, cls):
    for base in cls.__mro__:
        if not base.__name__.startswith("_") and base.__name__ not in ("object", "ABC"):
            yield f"{path} is a {base.__name__}"
    if inspect.isfunction(cls.__init__):
        yield from of_function(path, cls.__init__)
    yield from of_members(path, cls)


def of_result(path, annotation):
    """The members of a type that callers receive, whatever it is called and whether or not it is exported."""
    if is_ours(annotation):
        yield from of_members(path, annotation)
        for name, hint in typing.get_type_hints(annotation).items():
            yield from of_result(f"{path}.{name}", hint)
    for item in typing.get_args(annotation):
        yield from of_result(f"{path}[]", item)


def of_command(path, command):
    yield f"{path} is a command"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        for name in [f"argument {arguments.index(each)}"] if each in arguments else each.opts + each.secondary_opts:
            takes = "no value" if getattr(each, "is_flag", False) else f"{each.nargs} {each.type.name}"
            yield f"{path} has {name}, which takes {takes}"
            yield from (f"{path} accepts {choice} for {name}" for choice in getattr(each.type, "choices", ()))
            if each.multiple:
                yield f"{path} accepts {name} many times"
            if each.envvar:
                yield f"{path} reads {name} from {each.envvar}"
            if each.required:
                yield f"{path}{REQUIRES}{name}"
            # How click marks "no default", and a flag that is off, differs between its releases.
            if isinstance(each.default, str | int | float) and each.default is not False:
                yield f"{path} defaults {name} to {each.default!r}"


def promises():
    modules = [importlib.import_module(f"session_store{package}") for package in PACKAGES]
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    public |= {f"{errors.__name__}.{name}": value for name, value in vars(errors).items() if is_ours(value)}
    found = set(of_result("session_store.legacy.upgrade()", typing.get_type_hints(legacy.upgrade)["return"]))
    for path, value in public.items():
        found.update(of_class(path, value) if is_ours(value) else of_value(path, value))
    found.update(of_command("session-store", main))
    for name in main.list_commands(None):
        found.update(of_command(f"session-store:{name}", main.get_command(None, name)))
    return found


def broken(released, current):
    """The promises that are gone, and the arguments that a call of the release would now lack."""
    known = {line.split()[0] for line in released}
    gone = {line for line in released - current if REQUIRES not in line}
    return sorted(gone | {line for line in current - released if REQUIRES in line and line.split()[0] in known})


if __name__ == "__main__":
    print("\n".join(sorted(promises())))
