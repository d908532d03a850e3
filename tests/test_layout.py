"""Imports run one way, and private torch APIs stay in one module."""

import ast
import graphlib
import importlib.util
import re

import pytest

from .helpers import EXAMPLES, ROOT

# Lowest first. A module imports from its own layer and from those before it.
LAYERS = [
    ["collatekit._core"],
    ["collatekit.batch", "collatekit.containers"],
    ["collatekit.rules", "collatekit.attend"],
    ["collatekit.collate", "collatekit.sampler", "collatekit.stream", "collatekit.arrow"],
    ["collatekit.loader", "collatekit.micro", "collatekit.packing"],
    ["collatekit.inference", "collatekit.hf"],
    ["collatekit.leaks", "collatekit.masking"],
    ["collatekit.cure"],
    ["collatekit.doctor", "collatekit.invariance"],
    ["collatekit"],
    ["examplekit"],
    [*EXAMPLES, "recipes"],
    ["benchmarks"],
]
FILES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
    for root, packages in [
        (ROOT / "common", ["collatekit", "examplekit"]),
        (ROOT, [*EXAMPLES, "recipes", "benchmarks"]),
    ]
    for package in packages
    for path in (root / package).rglob("*.py")
}
PRIVATE_TORCH = re.compile(
    r"\b(torch|nn|F|Tensor|dist)(\.\w+)*\._(?!_)|from torch\S* import .*\b_(?!_)"
    r"|[.\"]_(version|base|buffers|parameters|modules|orig_mod|compiled_call_impl)\b"
)


def layer_of(module):
    inside = (f"{module}.".startswith(tuple(f"{name}." for name in names)) for names in LAYERS)
    return list(inside).index(True)


def imports_of(module):
    """The project's modules that this one imports, inside its functions too."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            named = [f"{base}.{alias.name}" for alias in node.names]
            found |= {name if name in FILES else base for name in named}
    return found & FILES.keys()


def test_imports_run_one_way():
    graph = {module: imports_of(module) for module in FILES}
    upwards = [(a, b) for a, below in graph.items() for b in below if layer_of(b) > layer_of(a)]
    assert upwards == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def test_nothing_outside_the_library_imports_its_plumbing():
    outside = [module for module in FILES if not module.startswith("collatekit")]
    assert [m for m in outside if any("._core" in name for name in imports_of(m))] == []


def test_private_torch_apis_stay_in_the_modules_that_list_them():
    users = [m for m, path in FILES.items() if PRIVATE_TORCH.search(path.read_text("utf-8"))]
    assert set(users) <= {"collatekit._core.torch_private", "collatekit.masking.torch_private"}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_examples_folder_shows_the_lesson_and_little_else(example):
    entries = [path.name for path in (ROOT / example).iterdir() if path.name != "__pycache__"]
    assert len([name for name in entries if not name.startswith(".")]) <= 13
