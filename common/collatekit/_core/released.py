"""Keep the plumbing reachable under the module paths that programs and pickles know it by."""

import sys

from . import assemble, columns, convert, dtypes, errors, grouping, limits, paths, records, shapes

_MODULES = assemble, columns, convert, dtypes, errors, grouping, limits, paths, records, shapes
# A pickle names these by `__module__`, which so is part of a stored format.
_PICKLED = errors.CollateError, grouping.Capacity, paths.Route, paths.Routes, records.Kept


def keep_module_paths(package: str) -> None:
    """Make `collatekit.records` another name for `collatekit._core.records`, and so on."""

    def public(name: str) -> str:
        return f"{package}.{name.rpartition('.')[2]}"

    for module in _MODULES:
        sys.modules[public(module.__name__)] = module
        setattr(sys.modules[package], module.__name__.rpartition(".")[2], module)
    for cls in _PICKLED:
        cls.__module__ = public(cls.__module__)
