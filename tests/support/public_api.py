"""Spells out the public API, one fact a line: `python -m tests.support.public_api`.

The SDK's modules are here because providers, which are released apart from the core, import them.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil

import click

from ort_core.cli import main
from ort_provider_cpu import provider

SDK = ["compiling", "dtypes", "errors", "kernels", "onnx_export", "rewriter", "stepwise", "values"]
MODULES = ["ort_bridge", *(f"ort_bridge.{name}" for name in SDK)]
MODULES += [
    "ort_core",
    *(f"ort_core.{name}" for name in ("backend", "compat", "errors", "testing")),
]
PACKAGES = ["ort_bridge.geometry", "ort_bridge.patterns"]
PLAIN = bool | int | float | str | tuple | enum.Enum | None


def parameters(function):
    """Names, kinds and defaults; no annotations."""
    items = []
    for item in inspect.signature(function).parameters.values():
        bare = str(item.replace(annotation=item.empty, default=item.empty))
        if item.kind is item.KEYWORD_ONLY and not any(text.startswith("*") for text in items):
            items.append("*")
        default = repr(item.default) if isinstance(item.default, PLAIN) else "..."
        items.append(bare if item.default is item.empty else f"{bare}={default}")
    return f"({', '.join(items)})"


def members(kind):
    if issubclass(kind, enum.Enum):
        yield from (f".{name} = {member.value!r}" for name, member in kind.__members__.items())
        return
    if issubclass(kind, BaseException):
        yield f" < {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ort_")]
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield parameters(kind)
    elif any(inspect.isfunction(vars(base).get("__init__")) for base in ours):
        yield parameters(kind.__init__)
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f".{name}{parameters(member) if is_method else ''}"


def public_names(module):
    """`__all__`, or else what the module defines itself."""
    names = []
    for statement in ast.parse(inspect.getsource(module)).body:
        match statement:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                names.append(name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.append(name)
    return getattr(module, "__all__", [name for name in names if not name.startswith("_")])


def modules():
    yield from MODULES
    for package in PACKAGES:
        yield package
        found = pkgutil.iter_modules(importlib.import_module(package).__path__)
        yield from (f"{package}.{item.name}" for item in found if not item.name.startswith("_"))


def facts():
    seen = {}
    for module in map(importlib.import_module, modules()):
        for name in sorted(public_names(module)):
            item, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(item):
                yield path + parameters(item)
            elif not inspect.isclass(item) or not item.__module__.startswith("ort_"):
                yield path
            elif seen.setdefault(item, path) != path:
                yield f"{path} is {seen[item]}"
            else:
                yield from (path + fact for fact in ("", *members(item)))
    context = click.Context(main)
    for name in main.list_commands(context):
        for item in main.get_command(context, name).params:
            flags = item.opts + item.secondary_opts
            is_option = isinstance(item, click.Option)
            yield from (f"ort {name} {flag if is_option else flag.upper()}" for flag in flags)
    yield from (f"provider cpu: {option.name}" for option in provider.options)


if __name__ == "__main__":
    print(*facts(), sep="\n")
