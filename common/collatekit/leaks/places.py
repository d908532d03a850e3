"""Where a torch call was made: the line, the module, and the user's own line behind a library's."""

import linecache
import os
import sys
import sysconfig
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Literal

import torch

_NEVER_BLAMED = tuple(str(Path(file).parent) + os.sep for file in (torch.__file__, __file__))
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@dataclass(frozen=True)
class Line:
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{_short_name(self.file)}:{self.number}, in {self.function}:  {code}".rstrip()


@dataclass(frozen=True)
class Place:
    line: Line | None  # the innermost one outside torch
    users_line: Line | None  # the innermost one outside any installed library
    module: str  # its name in the model, which is "" for the model itself
    module_class: str  # "" outside any module


def locate(module: str, module_class: str) -> tuple[tuple, Place]:
    """The current call's stack, in a form that is the same in another process, and its place."""
    stack, line, users_line = [], None, None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner != "ours":
            stack.append((code.co_filename, code.co_firstlineno, frame.f_lasti))
        if (owner == "library" and line is None) or (owner == "user" and users_line is None):
            function = getattr(code, "co_qualname", code.co_name).replace(".<locals>", "")
            here = Line(code.co_filename, frame.f_lineno, function)
            line = line or here
            if owner == "user":
                users_line = here
        frame = frame.f_back
    return tuple(stack), Place(line, users_line, module, module_class)


@cache
def owner_of(file: str) -> Literal["ours", "plumbing", "library", "user"]:
    if file.startswith(_PACKAGE):
        return "ours"
    if file.startswith((*_NEVER_BLAMED, "<frozen")):
        return "plumbing"
    if {"site-packages", "dist-packages"} & set(Path(file).parts):
        return "library"
    return "plumbing" if file.startswith(_STANDARD_LIBRARY) else "user"


def _short_name(file: str) -> str:
    path = Path(file)
    for folder in path.parents:
        if folder.name in ("site-packages", "dist-packages") or folder == Path.cwd():
            return path.relative_to(folder).as_posix()
    return file
