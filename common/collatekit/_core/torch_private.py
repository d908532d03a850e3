"""The private torch APIs that collating uses, each with the reason that it is needed."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree


def register_container(
    cls: type, flatten: Callable[[Any], tuple[dict[Any, Any], Any]], unflatten: Callable[..., Any]
) -> None:
    """Let `torch.compile`, `export` and `vmap` look inside `cls`. Their registry isn't public.

    `flatten` gives the children, by attribute name or by index, and whatever else rebuilds it.
    """

    def plain(container: Any) -> tuple[list[Any], Any]:
        children, context = flatten(container)
        return list(children.values()), context

    def with_keys(container: Any) -> tuple[list[tuple[Any, Any]], Any]:
        children, context = flatten(container)
        kinds: dict[type, Any] = {str: _pytree.GetAttrKey, int: _pytree.SequenceKey}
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


def plain_tensor(tensor: Tensor) -> Tensor:
    """Without a subclass, whose metadata is one sample's. The public way lets it wrap again."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor  # the class is what holds its values
    with torch._C.DisableTorchFunction():
        return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def new_shared_storage(size: int) -> torch.UntypedStorage:
    """Shared memory, as `default_collate` gets it. `share_memory_()` would copy."""
    return torch.UntypedStorage._new_shared(size)


def in_functorch_transform() -> bool:
    """Under `vmap` or `grad` a tensor looks plain, but NumPy can't read it."""
    return torch._C._are_functorch_transforms_active()


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile`, `masked` or a parallel wrapper."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    inner = vars(model).get("_wrapped", getattr(model, "_orig_mod", None))
    return model if inner is None else unwrapped(inner)
