"""`help()` explains every public function, class and method, and each of their arguments."""

import inspect
import re

import pytest

import collatekit
from collatekit.arrow import ArrowDataset
from collatekit.inference import by_index
from collatekit.masking.ragged import each_alone, extents_of, filled, handles, track

PUBLIC = [getattr(collatekit, name) for name in collatekit.__all__]
PUBLIC += [ArrowDataset, by_index, each_alone, extents_of, filled, handles, track]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("collatekit")


def public_callables():
    for thing in PUBLIC:
        yield pytest.param(thing, id=thing.__name__)
    for cls in filter(inspect.isclass, PUBLIC):
        for name, member in inspect.getmembers(cls):
            function = member.fget if isinstance(member, property) else member
            is_public = name == "__call__" or not name.startswith("_")
            if is_public and inspect.isfunction(function) and is_ours(function):
                yield pytest.param(function, id=f"{cls.__name__}.{name}")


def arguments_of(thing):
    if inspect.isclass(thing) and not is_ours(thing.__init__):
        return []  # those of a DataLoader, or of an exception
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    return [name for name in inspect.signature(thing).parameters if name != "self"]


@pytest.mark.parametrize("thing", list(public_callables()))
def test_a_docstring_names_each_argument(thing):
    text = inspect.getdoc(thing)
    assert text
    explanation = text.partition(">>>")[0]
    named = re.findall(r"^    (\w+): ", explanation, re.MULTILINE) + re.findall(
        r"`(\w+)`", explanation
    )
    assert set(arguments_of(thing)) - set(named) == set()
