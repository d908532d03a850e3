"""Notice when a value that a graph has built in changes: a global, a closure or a config's setting.

    def forward(self, x):
        return x * TEMPERATURE * self.config.scale

The graph of this holds two constants, so it must not run again once either has changed. As in
`torch.compile`, a *guard* is a check that such a value is still the same.

To find the values, one forward pass records the user's functions that run. Their bytecode lists the
names that they use, here `TEMPERATURE`, `config` and `scale`. Whatever those names can reach from
the functions' globals and from the model gets a guard. The modules' own attributes need none, since
inputs.py puts them in the graph's key.
"""

import dis
import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ..attributes import CONSTANT

ExecutedCode = dict[CodeType, dict[str, Any]]  # each function that ran, with its globals

_MISSING = object()
_CACHED_FUNCTION = type(cache(len))
_THIS_PACKAGE = __name__.partition(".masking.")[0]
_LIBRARIES = {"torch", "numpy", _THIS_PACKAGE, *sys.stdlib_module_names}


def _is_user_code(module_name: str | None) -> bool:
    """Whether a module lies outside torch, NumPy, this package and the standard library."""
    parts = str(module_name).split(".")
    prefixes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return _LIBRARIES.isdisjoint(prefixes)


@contextmanager
def record_executed_code() -> Iterator[ExecutedCode]:
    """Yield a dict that fills with the user's functions which are called inside."""
    executed: ExecutedCode = {}

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if _is_user_code(frame.f_globals.get("__name__")):
            executed[frame.f_code] = frame.f_globals

    previous, was_collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # or its callbacks and finalizers would be taken for the model's code
    sys.settrace(on_call)
    try:
        yield executed
    finally:
        sys.settrace(previous)
        if was_collecting:
            gc.enable()


class _Guard(NamedTuple):
    name: str  # for the warning
    read: Callable[[], Any]
    expected: Any


class Guards:
    """Guards on the present values of all that the `executed` code can reach by its names.

    `_guard` adds a guard on a place that may be given another value. `_visit` looks inside a value
    for more such places.
    """

    def __init__(self, model: nn.Module, executed: ExecutedCode) -> None:
        self._guards: list[_Guard] = []
        self._executed = executed
        # By id. The objects are kept, so that no new one gets the id of one.
        self._visited: dict[int, object] = {id(module): module for module in model.modules()}
        self._used_names: set[Any] = set()
        for code in executed:
            self._used_names.update(code.co_names)
            self._used_names.update(code.co_consts)  # for getattr(config, "scale")

        for code, global_values in executed.items():
            self._guard_globals(code, global_values)
        if self._used_names & {"environ", "getenv"}:
            variables = [name for name in self._used_names if type(name) is str and name.isupper()]
            self._guard_entries(os.environ, variables)
        for module in model.modules():
            self._visit("its class", type(module))
            for name in self._used_names & vars(module).keys():
                self._visit_members(name, vars(module)[name])

    def first_change(self) -> str | None:
        """The name of a value that has changed, or None if the graph still holds."""
        for name, read, expected in self._guards:
            if not _is_same(read(), expected):
                return name
        return None

    def _guard(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        self._guards.append(_Guard(name, read, value))
        self._visit(name, value)

    def _guard_entries(self, table: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            self._guard(name, partial(table.get, name, _MISSING))

    def _guard_globals(self, code: CodeType, global_values: dict[str, Any]) -> None:
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in global_values:
                self._guard(name, partial(global_values.get, name))
            elif instruction.opname == "IMPORT_NAME":  # an import inside the function
                self._visit(name, sys.modules.get(name))

    def _visit_members(self, name: str, value: Any) -> None:
        """Like `_visit`, but a plain container gets no guard itself: only its members count."""
        if type(value) not in (dict, list, tuple):
            self._visit(name, value)
            return
        members = value.values() if isinstance(value, dict) else value
        for member in members:
            self._visit_members(name, member)

    def _visit(self, name: str, value: Any) -> None:
        # A graph refers to a tensor and doesn't copy it, so it sees what is written to one.
        if isinstance(value, (*CONSTANT, Tensor)) or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, np.ndarray):
            self._guard(name, value.tobytes)
        elif isinstance(value, dict | list | set | tuple | deque):
            self._visit_container(name, value)
        elif isinstance(value, ContextVar):
            self._guard(name, partial(value.get, _MISSING))
        elif isinstance(value, _CACHED_FUNCTION):  # for the objects that it has returned
            self._visit_members(name, gc.get_referents(value))
        elif isinstance(value, MethodType):
            self._visit(name, (value.__self__, value.__func__))
        elif isinstance(value, partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            for cls in value.__mro__:
                self._visit_namespace(cls.__module__, vars(cls))
        elif isinstance(value, ModuleType):
            self._visit_namespace(value.__name__, vars(value))
        else:
            self._visit_object(value)

    def _visit_container(self, name: str, container: Iterable[Any]) -> None:
        contents = _contents(container)
        self._guards.append(_Guard(name, partial(_contents, container), contents))
        for member in contents:
            self._visit(name, member)

    def _visit_function(self, function: FunctionType) -> None:
        self._guard_entries(vars(function), self._used_names & vars(function).keys())
        code = function.__code__
        has_run = code in self._executed
        if has_run:
            self._visit(function.__name__, (function.__defaults__, function.__kwdefaults__))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                enclosed = cell.cell_contents
            except ValueError:  # the variable has no value yet
                continue
            if has_run:
                self._guard(name, partial(getattr, cell, "cell_contents"))
            elif callable(enclosed):  # a library's decorator holds the user's function
                self._visit(name, enclosed)

    def _visit_namespace(self, module_name: str, namespace: Mapping[str, Any]) -> None:
        """The attributes of a class, or of a Python module."""
        if _is_user_code(module_name):
            names = self._used_names | {"forward", "__call__"}  # these two are called unnamed
            self._guard_entries(namespace, names & namespace.keys())

    def _visit_object(self, value: Any) -> None:
        cls = type(value)
        self._visit("its class", cls)

        attributes = getattr(value, "__dict__", {})
        names = self._used_names & attributes.keys()
        if isinstance(value, nn.Module | Collection):  # code of torch or Python reads inside these
            names = set(attributes)
        elif self._used_names & {"getattr", "vars", "__dict__"}:  # so any name may be read
            names |= {name for name in attributes if isinstance(attributes[name], CONSTANT)}
        self._guard(cls.__name__, attributes.__len__)  # for an attribute that is added later
        self._guard_entries(attributes, names)

        for name in self._used_names & set(dir(cls)):
            is_slot = isinstance(getattr(cls, name, None), MemberDescriptorType)
            if is_slot:
                self._guard(name, partial(getattr, value, name, _MISSING))


class _Contents(list[Any]):
    """What a container held at one time. Two of these are compared member by member."""


def _contents(container: Iterable[Any]) -> _Contents:
    if isinstance(container, dict):  # past a subclass's own methods, which may load things lazily
        return _Contents([*dict.keys(container), *dict.values(container)])
    return _Contents(container)


def _is_same(new: Any, old: Any) -> bool:
    """Constants are compared by value, and other objects by identity."""
    if new is old:
        return True
    if type(old) is _Contents:
        return len(new) == len(old) and all(map(_is_same, new, old))
    if type(new) is not type(old) or not isinstance(old, (*CONSTANT, bytes)):
        return False
    return bool(new == old)
