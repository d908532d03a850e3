"""A conv net on W×H×128 images that each have another size."""

import importlib
import sys
from types import ModuleType


class _Strategies(ModuleType):
    """Pickled collates know strategies.py as `batches`. It is imported only when one is loaded."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(".strategies", __package__), name)


sys.modules[f"{__name__}.batches"] = _Strategies(f"{__name__}.batches")
