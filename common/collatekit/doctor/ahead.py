"""Read the code that a script has yet to run, to see whether it may train after it has predicted.

Running on would tell too. But a script that only predicts would then save or send its results for
the doctor's samples, perhaps in a way that the guards can't undo.
"""

import ast
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from ..leaks.places import owner_of

_TRAINS = re.compile(r"\boptim\.|\b(backward|fit|train)$")  # the names of such calls
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def training_ahead() -> str:
    """The file and line of a call that may train, or "" if the script has none left to run."""
    stack = takewhile(lambda frame: frame.name != "run_script", reversed(traceback.extract_stack()))
    frames = [frame for frame in stack if owner_of(frame.filename) == "user"]
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    files = {frame.filename for frame in frames} | {module.get("__file__") for module in modules}
    trees = {file: _parsed(file) for file in files if file and owner_of(file) == "user"}

    definitions: defaultdict[str, list[tuple[str, ast.AST]]] = defaultdict(list)
    for file, tree in sorted(trees.items()):
        for node in ast.walk(tree):
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                definitions[node.name].append((file, node))

    waiting: list[tuple[str, ast.AST]] = []
    for frame in frames:
        statements = _after(trees[frame.filename], frame.lineno or 0)
        waiting += [(frame.filename, statement) for statement in statements]
    while waiting:
        file, code = waiting.pop(0)
        for call in ast.walk(code):
            if isinstance(call, ast.Call):
                name = ast.unparse(call.func)
                if _TRAINS.search(name):
                    return f"{os.path.relpath(file)}:{call.lineno}"
                waiting += definitions.pop(name.rpartition(".")[2], [])
    return ""


def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # such as an extension
        return ast.parse("")


def _after(tree: ast.Module, line: int) -> Iterator[ast.stmt]:
    """The statements that may run after a line, until its function returns."""
    for statement, following in reversed(list(_around(tree, line))):
        if isinstance(statement, _FUNCTIONS):
            return
        if isinstance(statement, _LOOPS):
            yield statement
        for later in following:
            if not isinstance(later, (*_FUNCTIONS, ast.ClassDef)):
                yield later
            if isinstance(later, ast.Return):
                return


def _around(tree: ast.AST, line: int) -> Iterator[tuple[ast.stmt, list[ast.stmt]]]:
    """Each statement that holds a line, outermost first, with those that follow it in its block."""
    for node in ast.walk(tree):
        for _, block in ast.iter_fields(node):
            for index, part in enumerate(block if isinstance(block, list) else []):
                if isinstance(part, ast.stmt) and part.lineno <= line <= (part.end_lineno or 0):
                    yield part, block[index + 1 :]
