"""The private torch APIs used outside `masking`, each with the reason that it is needed.

Collating works without any of them, so a torch that renames one breaks neither it nor the import.
"""

import contextlib
import json
import sys
from collections.abc import Callable
from typing import Any

import torch


def register_container(
    cls: type, flatten: Callable[[Any], tuple[dict[Any, Any], Any]], unflatten: Callable[..., Any]
) -> None:
    """Let `torch.compile`, `export` and `vmap` look inside `cls`. Their registry isn't public.

    `flatten` gives the children, by attribute name or by index, and whatever else rebuilds it.
    If torch has renamed the registry, `cls` stays unknown to it, and `export` and `vmap` say so.
    """
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        _register_pytree(cls, flatten, unflatten)


def _register_pytree(
    cls: type, flatten: Callable[[Any], tuple[dict[Any, Any], Any]], unflatten: Callable[..., Any]
) -> None:
    from torch.utils import _pytree

    kinds: dict[type, Any] = {str: _pytree.GetAttrKey, int: _pytree.SequenceKey}

    def plain(container: Any) -> tuple[list[Any], Any]:
        children, context = flatten(container)
        return list(children.values()), context

    def with_keys(container: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, context = flatten(container)
        keys = [kinds[type(key)](key) for key in children]
        return list(zip(keys, children.values(), strict=True)), context

    def with_tuples(context: Any) -> Any:  # a saved program holds it as JSON
        return tuple(map(with_tuples, context)) if isinstance(context, list) else context

    _pytree.register_pytree_node(
        cls,
        plain,
        unflatten,
        serialized_type_name=f"collatekit.{cls.__name__}",
        to_dumpable_context=json.dumps,
        from_dumpable_context=lambda dumped: with_tuples(json.loads(dumped)),
        flatten_with_keys_fn=with_keys,
    )


def new_shared_storage(size: int) -> torch.UntypedStorage | None:
    """Shared memory, as `default_collate` gets it. `share_memory_()` would copy.

    None if torch has renamed this. The DataLoader then makes that copy itself.
    """
    try:
        return torch.UntypedStorage._new_shared(size)
    except (AttributeError, TypeError):
        return None


def may_have_compiled() -> bool:
    """Whether the compiler is loaded. The public calls would load it, which takes seconds."""
    return "torch._dynamo" in sys.modules


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`, `masked` or a parallel wrapper."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = vars(model).get("_wrapped", getattr(model, "_orig_mod", None))
    return model if inner is None else unwrapped(inner)


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `view` is a view of, if it is one."""
    return view._base


def is_masked(module: torch.nn.Module) -> bool:
    """Whether `masked` made it. Asking `masking` would load it."""
    return "_wrapped" in vars(module)
