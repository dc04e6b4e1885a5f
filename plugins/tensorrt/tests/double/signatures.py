"""Holds a double to the typed signatures in the docstrings of TensorRT's bindings."""

import functools
import inspect
import re

_PLAIN = {"str": str, "tuple": tuple, "list": list, "typing.SupportsInt": int}


def signatures(member):
    """Each overload, as text, without the name of the module that holds it."""
    text = re.sub(r"tensorrt\w*\.tensorrt\w*\.", "", member.__doc__ or "")
    return re.findall(r"^(?:\d+\. )?\w+(\(self: .*\) -> .*)$", text, re.MULTILINE)


def _is_a(module, item, kind):
    if kind.endswith("Buffer"):
        return isinstance(item, bytes | memoryview)
    return isinstance(item, _PLAIN.get(kind) or getattr(module, kind))


def _accepts(module, signature, arguments):
    parameters = re.findall(r", \w+: ([\w.]+)( = )?", signature)
    required = sum(not default for _, default in parameters)
    kinds = [kind for kind, _ in parameters]
    fitting = map(functools.partial(_is_a, module), arguments, kinds)
    return required <= len(arguments) <= len(parameters) and all(fitting)


def like(module, name):
    """Each public member of the decorated class must be the real one's, and called as it may be."""
    real = getattr(module, name)

    def checked(method):
        overloads = signatures(getattr(real, method.__name__))

        @functools.wraps(method)
        def call(self, *arguments):
            if not any(_accepts(module, each, arguments) for each in overloads):
                raise TypeError(f"{name}.{method.__name__} takes {overloads}, not {arguments}")
            return method(self, *arguments)

        return call

    def decorate(double):
        for attribute, member in list(vars(double).items()):
            if not attribute.startswith("_"):
                assert isinstance(getattr(real, attribute), property) == isinstance(
                    member, property
                )
                if inspect.isfunction(member):
                    setattr(double, attribute, checked(member))
        return double

    return decorate
