"""Rewrites docs/reference.md from the docstrings and the commands' help: `python -m scripts.write_reference`."""

import importlib
import inspect
from pathlib import Path

import griffe
from griffe import ParameterKind as Kind

from scripts import public_api
from session_store.cli import main

TARGET = Path(__file__).parent.parent / "docs" / "reference.md"
_INTRODUCTION = """# Reference

Everything that is public: the Python API, then the [commands](#commands). `python -m scripts.write_reference` writes
this page from the docstrings and the help texts."""
_WIDTH = 100
_HEADINGS = {"parameters": "Args", "raises": "Raises", "attributes": "Attributes"}
_STARS = {Kind.var_positional: "*", Kind.var_keyword: "**"}


def code(text):
    # Not "python": the tests run every such block in the manual.
    return f"```py\n{text}\n```"


def written_argument(argument, module):
    """As in the source, but a default that is a named number or text shows its value."""
    default = argument.default
    if isinstance(default, griffe.ExprName):
        value = getattr(importlib.import_module(module.path), default.name)
        default = repr(value) if isinstance(value, int | float | str) else default
    if stars := _STARS.get(argument.kind):
        return f"{stars}{argument.name}: {argument.annotation}"
    return f"{argument.name}: {argument.annotation}" + (f" = {default}" if default else "")


def written_arguments(function):
    arguments = public_api.arguments_of(function)
    kinds, parts = [each.kind for each in arguments], [written_argument(each, function.module) for each in arguments]
    if Kind.keyword_only in kinds and Kind.var_positional not in kinds:
        parts.insert(kinds.index(Kind.keyword_only), "*")
    if Kind.positional_only in kinds:
        parts.insert(kinds.count(Kind.positional_only), "/")
    return parts


def signature(start, arguments, end=""):
    line = f"{start}({', '.join(arguments)}){end}"
    return line if len(line) <= _WIDTH else "\n".join([f"{start}(", *(f"    {a}," for a in arguments), f"){end}"])


def one_line(text):
    return " ".join(text.split())


def documentation(documented):
    for kind, value in public_api.sections_of(documented):
        if kind == "text":
            yield value
        elif kind in ("returns", "yields"):
            [result] = value
            # griffe takes a first word before a colon for the result's name.
            yield f"**{kind.title()}:** {one_line(': '.join(filter(None, [result.name, result.description])))}"
        else:
            yield f"**{_HEADINGS[kind]}:**"
            names = [each.annotation if kind == "raises" else each.name for each in value]
            yield "\n".join(f"- `{n}`: {one_line(each.description)}" for n, each in zip(names, value, strict=True))


def function_section(function):
    if function.is_function:
        start = f"{'async def' if 'async' in function.labels else 'def'} {function.name}"
        yield code(signature(start, written_arguments(function), f" -> {function.returns}"))
    else:
        yield code(assignment(function))  # A property.
    yield from documentation(function)


def assignment(attribute):
    annotation = f": {attribute.annotation}" if attribute.annotation else ""
    shows_value = attribute.value and not (annotation and isinstance(attribute.value, griffe.ExprCall))
    return attribute.name + annotation + (f" = {attribute.value}" if shows_value else "")  # Not `field(...)`.


def class_section(cls):
    members = public_api.members(cls)
    methods = {member.name: member for member in members if public_api.is_method(member)}
    fields = [member for member in members if member.name not in methods]
    constructor = methods.pop("__init__", None)
    bases = [base for base in map(str, cls.bases) if not base.startswith("_")]
    lines = [signature(f"class {cls.name}", bases) if bases else f"class {cls.name}"]
    lines += [f"    {assignment(field)}" for field in fields]
    lines += ["", signature(cls.name, written_arguments(constructor))] if constructor else []
    yield code("\n".join(lines))
    yield from documentation(cls)
    yield from documentation(constructor) if constructor else ()
    yield "\n".join(f"- `{field.name}`: {one_line(field.docstring.value)}" for field in fields if field.docstring)
    for method in methods.values():
        yield f"#### {cls.name}.{method.name}"
        yield from function_section(method)


def module_section(module):
    yield f"## {module.path}"
    yield module.docstring.value
    for definition in public_api.exports(module):
        yield f"### {definition.name}"
        if definition.is_class:
            yield from class_section(definition)
        elif definition.is_function:
            yield from function_section(definition)
        else:
            yield code(assignment(definition))
            yield definition.docstring and one_line(definition.docstring.value)


def placeholder(parameter):
    choices = "|".join(getattr(parameter.type, "choices", ()))
    return parameter.metavar or choices or parameter.name.upper()


def option_line(option):
    names = " / ".join([*option.opts, *option.secondary_opts])
    notes = [option.help]
    notes += [f"Default: {option.default}."] if option.show_default else []
    notes += ["Required."] if option.required else []
    return f"- `{names if option.is_flag else f'{names} {placeholder(option)}'}`: {' '.join(filter(None, notes))}"


def command_section(name, command):
    """Laid out here, because click's own layout changes between its releases."""
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments and not each.hidden]
    usage = [placeholder(each) if each.required or each.metavar else f"[{placeholder(each)}]" for each in arguments]
    help_text = inspect.cleandoc(command.help).replace("\b\n", "")
    yield f"### session-store {name}"
    yield f"```text\nUsage: {' '.join(['session-store', name, '[OPTIONS]', *usage])}\n\n{help_text}\n```"
    yield "\n".join(map(option_line, options))


def page():
    blocks = [_INTRODUCTION]
    for module in public_api.MODULES:
        blocks += module_section(module)
    blocks += ["## Commands", inspect.cleandoc(main.help)]
    for name in main.list_commands(None):
        blocks += command_section(name, main.get_command(None, name))
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    TARGET.write_text(page(), "utf-8")
