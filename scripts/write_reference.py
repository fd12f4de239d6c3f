"""Rewrites docs/reference.md from the docstrings and the commands' help: `python -m scripts.write_reference`."""

import ast
import importlib
import inspect
from pathlib import Path

from scripts import public_api
from scripts.public_api import Function
from session_store.cli import main

TARGET = Path(__file__).parent.parent / "docs" / "reference.md"
_INTRODUCTION = """# Reference

Everything that is public: the Python API, then the [commands](#commands). `python -m scripts.write_reference` writes
this page from the docstrings and the help texts."""
_WIDTH = 100


def code(text):
    # Not "python": the tests run every such block in the manual.
    return f"```py\n{text}\n```"


def written_arguments(function):
    """Each argument as in the source, but a default that is a named number or text shows its value."""
    given, module = function.node.args, importlib.import_module(function.module)

    def written(argument, default=None, stars=""):
        text = stars + ast.unparse(argument)
        if isinstance(default, ast.Name) and isinstance(value := getattr(module, default.id), int | float | str):
            default = ast.Constant(value)
        return f"{text} = {ast.unparse(default)}" if default else text

    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(written, positional, defaults))
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        parts.append(written(given.vararg, stars="*") if given.vararg else "*")
    parts += map(written, given.kwonlyargs, given.kw_defaults)
    parts += [written(given.kwarg, stars="**")] if given.kwarg else []
    return [part for part in parts if part not in ("self", "cls")]


def signature(start, arguments, end=""):
    line = f"{start}({', '.join(arguments)}){end}"
    return line if len(line) <= _WIDTH else "\n".join([f"{start}(", *(f"    {a}," for a in arguments), f"){end}"])


def documentation(docstring):
    prose, sections = public_api.split_docstring(docstring)
    yield prose
    for heading, section in sections.items():
        if heading in ("Returns", "Yields"):
            yield f"**{heading}:** {' '.join(section.split())}"
        else:
            yield f"**{heading}:**"
            yield "\n".join(f"- `{name}`: {text}" for name, text in public_api.entries_of(section))


def function_section(function):
    node = function.node
    result = ast.unparse(node.returns)
    if public_api.is_property(node):
        yield code(f"{function.name}: {result}")
    else:
        start = f"{'async def' if isinstance(node, ast.AsyncFunctionDef) else 'def'} {function.name}"
        yield code(signature(start, written_arguments(function), f" -> {result}"))
    yield from documentation(function.docstring)


def class_section(cls):
    members = public_api.members(cls)
    methods = {member.name: member for member in members if isinstance(member.node, Function)}
    fields = [member for member in members if member.name not in methods]
    constructor = methods.pop("__init__", None)
    bases = [base for base in map(ast.unparse, cls.node.bases) if not base.startswith("_")]
    lines = [signature(f"class {cls.name}", bases) if bases else f"class {cls.name}"]
    lines += [f"    {written_field(field)}" for field in fields]
    lines += ["", signature(cls.name, written_arguments(constructor))] if constructor else []
    yield code("\n".join(lines))
    yield from documentation(cls.docstring)
    yield from documentation(constructor.docstring if constructor else "")
    yield "\n".join(f"- `{field.name}`: {text}" for field in fields if (text := field_docstring(field)))
    for method in methods.values():
        yield f"#### {cls.name}.{method.name}"
        yield from function_section(method)


def written_field(field):
    if isinstance(field.node, ast.AnnAssign) and isinstance(field.node.value, ast.Call):
        return f"{field.name}: {ast.unparse(field.node.annotation)}"  # Without `dataclasses.field(...)`.
    return ast.unparse(field.node)


def field_docstring(field):
    classes = [node for node in public_api.tree_of(field.module).body if isinstance(node, ast.ClassDef)]
    [owner] = [node for node in classes if field.node in node.body]
    return public_api.docstring_after(field.node, owner.body)


def module_section(module):
    yield f"## {module}"
    yield ast.get_docstring(public_api.tree_of(module))
    for definition in public_api.exports(module):
        yield f"### {definition.name}"
        if isinstance(definition.node, ast.ClassDef):
            yield from class_section(definition)
        elif isinstance(definition.node, Function):
            yield from function_section(definition)
        else:
            yield code(ast.unparse(definition.node))
            yield definition.docstring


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
