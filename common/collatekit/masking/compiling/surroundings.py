"""What a model reads besides its modules' attributes: globals, closures, a config's settings.

A graph has their values built in, so it serves only for as long as they stay the same.
"""

import dis
import gc
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..attributes import CONSTANT

Executed = dict[CodeType, dict[str, Any]]  # each function that ran, with its globals

_MISSING = object()
_CACHED_FUNCTION = type(cache(len))
_LIBRARIES = {"torch", "numpy", __name__.rsplit(".", 3)[0], *sys.stdlib_module_names}


def _is_the_users(module_name: Any) -> bool:
    parts = str(module_name).split(".")
    return not any(".".join(parts[:count]) in _LIBRARIES for count in range(1, len(parts) + 1))


@contextmanager
def executed_code() -> Iterator[Executed]:
    """It fills with the functions that are called inside, other than those of torch and Python."""
    executed: Executed = {}

    def note(frame: FrameType, event: str, argument: Any) -> None:
        if _is_the_users(frame.f_globals.get("__name__")):
            executed[frame.f_code] = frame.f_globals

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield executed
    finally:
        sys.settrace(before)


class Surroundings:
    """All that the `executed` code can reach by the names that it uses, as it is now."""

    def __init__(self, model: nn.Module, executed: Executed) -> None:
        self._places: list[tuple[str, Callable[[], Any], Any]] = []
        self._names = {name for code in executed for name in (*code.co_names, *code.co_consts)}
        self._seen = {id(module): module for module in model.modules()}
        self._executed = executed
        for code, table in executed.items():
            for instruction in dis.get_instructions(code):
                if instruction.opname == "LOAD_GLOBAL" and instruction.argval in table:
                    self._watch(instruction.argval, partial(table.get, instruction.argval))
                elif instruction.opname == "IMPORT_NAME":
                    self._visit(instruction.argval, sys.modules.get(instruction.argval))
        if self._names & {"environ", "getenv"}:
            self._watch_entries(
                os.environ, {n for n in self._names if str(n).isupper() and type(n) is str}
            )
        for module in model.modules():
            self._visit("its class", type(module))
            for name in self._names & vars(module).keys():
                self._visit_held(name, vars(module)[name])

    def change(self) -> str | None:
        """The name of something that has changed, if anything has."""
        return next((name for name, read, old in self._places if not _is_same(read(), old)), None)

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        self._places.append((name, read, value := read()))
        self._visit(name, value)

    def _visit_held(self, name: str, value: Any) -> None:
        """A module's own attribute, of which state.py sees all but the inside of objects."""
        if type(value) not in (dict, list, tuple):
            self._visit(name, value)
            return
        for part in value.values() if isinstance(value, dict) else value:
            self._visit_held(name, part)

    def _visit(self, name: str, value: Any) -> None:
        # A graph refers to a tensor and doesn't copy it, so it sees what is written to one.
        if isinstance(value, (*CONSTANT, Tensor)) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self._watch(name, value.tobytes)
        elif isinstance(value, dict | list | set | tuple | deque):
            self._places.append((name, partial(_contents, value), _contents(value)))
            for part in _contents(value):
                self._visit(name, part)
        elif isinstance(value, ContextVar):
            self._watch(name, partial(value.get, _MISSING))
        elif isinstance(value, _CACHED_FUNCTION):  # for the objects that it has returned
            self._visit_held(name, gc.get_referents(value))
        elif isinstance(value, MethodType):
            self._visit(name, (value.__self__, value.__func__))
        elif isinstance(value, partial):
            self._visit(name, (value.func, value.args, value.keywords))
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type | ModuleType):
            self._visit_namespace(value)
        else:
            self._visit_object(value)

    def _visit_function(self, function: FunctionType) -> None:
        self._watch_entries(vars(function), self._names & vars(function).keys())
        if function.__code__ in self._executed:
            self._visit(function.__name__, (function.__defaults__, function.__kwdefaults__))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # it is empty
                if function.__code__ in self._executed:
                    self._watch(name, partial(getattr, cell, "cell_contents"))
                elif callable(cell.cell_contents):  # a decorator's
                    self._visit(name, cell.cell_contents)

    def _visit_namespace(self, space: type | ModuleType) -> None:
        if isinstance(space, type):
            tables = [vars(cls) for cls in space.__mro__ if _is_the_users(cls.__module__)]
        else:
            tables = [vars(space)] if _is_the_users(space.__name__) else []  # type: ignore[list-item]
        for table in tables:
            self._watch_entries(table, (self._names | {"forward", "__call__"}) & table.keys())

    def _visit_object(self, value: Any) -> None:
        self._visit("its class", type(value))
        table = getattr(value, "__dict__", {})
        names = self._names & table.keys()
        if isinstance(value, nn.Module | Collection):  # code of torch or Python reads inside these
            names = set(table)
        elif self._names & {"getattr", "vars", "__dict__"}:  # so any name may be read
            names |= {name for name, part in table.items() if isinstance(part, CONSTANT)}
        self._watch(type(value).__name__, table.__len__)
        self._watch_entries(table, names)
        for name in self._names & set(dir(type(value))):
            if isinstance(getattr(type(value), name, None), MemberDescriptorType):  # a slot
                self._watch(name, partial(getattr, value, name, _MISSING))

    def _watch_entries(self, table: Mapping[str, Any], names: set[str]) -> None:
        for name in names:
            self._watch(name, partial(table.get, name, _MISSING))


class _Contents(list[Any]): ...


def _contents(container: Any) -> _Contents:
    if isinstance(container, dict):  # past a subclass's own methods, which may load things lazily
        return _Contents([*dict.keys(container), *dict.values(container)])
    return _Contents(container)


def _is_same(new: Any, old: Any) -> bool:
    if new is old:
        return True
    if type(old) is _Contents:
        return len(new) == len(old) and all(map(_is_same, new, old))
    return type(new) is type(old) and isinstance(old, (*CONSTANT, bytes)) and bool(new == old)
