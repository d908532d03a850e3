"""Cut an entry's function into blocks that each run when pasted alone."""

import ast
import inspect
import re
import sys
import textwrap
from typing import NamedTuple

from .entry import Entry

WITH_KIT = "# With collatekit\n"


class Snippets(NamedTuple):
    fault: str
    plain: str
    kit: str | None


def snippets(entry: Entry) -> Snippets:
    body = textwrap.dedent(inspect.getsource(entry.function).split('"""', 2)[2]).strip("\n")
    body = re.sub(r"^(\w+): [^=]+ =", r"\1 =", body, flags=re.MULTILINE)  # annotations are for mypy
    body = re.sub(r": Any\b| -> Any\b", "", body).removesuffix("return wrong, right")
    body, _, kit = body.partition(WITH_KIT)

    lines = body.splitlines(keepends=True)
    marks = ("with fails():", "wrong = ")
    node = next(n for n in ast.parse(body).body if lines[n.lineno - 1].startswith(marks))
    setup, plain = "".join(lines[: node.lineno - 1]), "".join(lines[node.end_lineno :])
    fault = "".join(lines[node.lineno - 1 : node.end_lineno])
    if not entry.raises:
        fault += "print(wrong)"
    else:
        fault = textwrap.dedent(fault.partition("\n")[2]).rstrip() + "  # fails"

    module = ast.parse(inspect.getsource(sys.modules[entry.function.__module__]))

    def block(fix: str) -> str:
        code = (_needed(setup, fix) + fix).strip()
        if '"spawn"' in code:  # such a worker imports the script again
            code = f'if __name__ == "__main__":\n{textwrap.indent(code, "    ")}'
        return _with_imports(code, module)

    return Snippets(_with_imports(setup + fault, module), block(plain), block(kit) if kit else None)


def _names(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def _needed(setup: str, fix: str) -> str:
    """The setup without the statements that only define what `fix` never uses."""
    lines, used = setup.splitlines(keepends=True), _names(fix)
    for node in reversed(ast.parse(setup).body):
        defined = {node.name} if isinstance(node, ast.FunctionDef) else set()
        if isinstance(node, ast.Assign):
            defined = _names(ast.unparse(node.targets[0]))
        if isinstance(node, ast.Import):
            defined = {alias.asname or alias.name for alias in node.names}
        if defined and not defined & used:
            del lines[node.lineno - 1 : node.end_lineno]
        else:
            used |= _names(ast.unparse(node))
    return re.sub(r"\n{3,}", "\n\n", "".join(lines))


def _with_imports(code: str, module: ast.Module) -> str:
    """`code` after those of the module's imports that it uses."""
    used, imports = _names(code), []
    for node in module.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [a for a in node.names if (a.asname or a.name).split(".")[0] in used]
            start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
            if names:
                imports.append(f"{start} {', '.join(map(ast.unparse, names))}\n")
    return f"{''.join(imports)}\n{code.strip()}".strip()
