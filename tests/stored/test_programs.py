"""A program written against a release still works. The releases come from git's history."""

import ast
import importlib
import inspect
import io
import runpy
import subprocess
import tarfile

import pytest

from tests.helpers import EXAMPLES, ROOT, flags, losses_of

from .record import output_of, write_data

RELEASES = ["6b42f71"]


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """A folder with that release's examples and recipes, and none of its libraries."""
    argv = ["git", "archive", request.param, *EXAMPLES, "recipes"]
    try:
        archive = subprocess.run(argv, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a clone with its history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def offered(body):
    """The public functions, classes and constants that these statements define."""
    for node in body:
        names = [node.name] if isinstance(node, ast.FunctionDef | ast.ClassDef) else []
        if isinstance(node, ast.Assign):
            names = [n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name)]
        yield from ((name, node) for name in names if name[0] != "_" or name == "__init__")


def assert_still_offered(owner, body):
    for name, node in offered(body):
        assert hasattr(owner, name), f"{owner} has lost {name}"
        value = getattr(owner, name)
        if isinstance(node, ast.ClassDef):
            assert_still_offered(value, node.body)
        elif isinstance(node, ast.FunctionDef) and inspect.isfunction(value):
            arguments, signature = [a.arg for a in node.args.args], inspect.signature(value)
            assert list(signature.parameters)[: len(arguments)] == arguments, value
            required = arguments[: len(arguments) - len(node.args.defaults)]
            signature.bind(*required, **{a.arg: None for a in node.args.kwonlyargs})


def test_all_that_an_example_or_recipe_defined_or_imported_is_still_there(release):
    ours = ("collatekit", "examplekit", "recipes", *EXAMPLES)
    for path in release.rglob("*.py"):
        name = ".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        module, tree = importlib.import_module(name), ast.parse(path.read_text("utf-8"))
        assert_still_offered(module, tree.body)
        for node in tree.body:
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith(ours)):
                exec(ast.unparse(node), {"__package__": module.__package__})


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_copied_fixed_and_predict_give_what_todays_give(release, example, tmp_path, capsys):
    data, inputs = write_data(example, tmp_path)
    copied, today = tmp_path / "copied", tmp_path / "today"
    options = "--data", data, "--epochs", 2, "--batch-size", 4, "--out"
    runpy.run_path(str(release / example / "fixed.py"))["main"](flags(*options, copied))
    output_of(f"{example}.fixed", *options, today)
    assert losses_of(copied) == pytest.approx(losses_of(today), rel=1e-5)

    capsys.readouterr()
    runpy.run_path(str(release / example / "predict.py"))["main"](flags("--run", copied, *inputs))
    lines = capsys.readouterr().out.splitlines()
    assert lines == output_of(f"{example}.predict", "--run", copied, *inputs) != []


def test_the_copied_recipes_run(release, capsys):
    for path in release.glob("recipes/[a-z]*.py"):
        runpy.run_path(str(path))["main"]()
        assert capsys.readouterr().out


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_copied_broken_still_shows_its_cases(release, example, capsys):
    names = runpy.run_path(str(release / example / "broken.py"))
    names["run_cases"](names["CASES"], [])
    assert capsys.readouterr().out.count("  cause: ") == len(names["CASES"])


@pytest.mark.parametrize("name", ["errors.CollateError", "grouping.split_until", "records.Kept"])
def test_plumbing_that_moved_imports_from_its_old_place(name):
    module, attribute = name.split(".")
    old, new = (importlib.import_module(f"collatekit.{p}{module}") for p in ("", "_core."))
    assert getattr(old, attribute) is getattr(new, attribute)
