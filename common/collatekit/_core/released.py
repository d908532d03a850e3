"""Keep the module paths that stored data names, for the classes that have moved since."""

import sys

from . import errors, grouping, paths, records

_MOVED = errors.CollateError, grouping.Capacity, paths.Route, paths.Routes, records.Kept


def keep_module_paths(package: str) -> None:
    """Let a pickle find `collatekit.records.Kept` in `collatekit._core.records`, and so on."""
    for cls in _MOVED:
        stored_name = cls.__module__.replace(f"{package}._core.", f"{package}.")
        sys.modules[stored_name] = sys.modules[cls.__module__]
        # `torch.load` allows a class by this name, so old and new files must agree on it.
        cls.__module__ = stored_name
