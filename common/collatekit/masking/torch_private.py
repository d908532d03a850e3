"""Every private torch API that `masked` uses, each with the reason that it is needed.

When a new version of torch breaks something, look here first.
"""

import inspect
import traceback
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

# The only way to see a call that TorchScript or C++ makes, past `__torch_function__`.
DispatchMode = TorchDispatchMode
# A handler must run torch's own code on a subclass. No public switch allows that.
NoTorchFunction = torch._C.DisableTorchFunction
# `torch.compiler.disable` imports the whole compiler at once, which takes seconds.
never_compiled = torch._disable_dynamo
# `pack_padded_sequence` and `pad_packed_sequence` can't be overridden. The calls inside them can.
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence


def in_backward_pass() -> bool:
    """No public call tells a hand-written backward from a forward under `no_grad`."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Its forward switches forward-mode gradients off, its only trace. So does inference mode."""
    return not torch._C._is_fwd_grad_enabled()


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode gradients are at work. Neither says so publicly."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    """They can be set publicly, but not asked for."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(False))  # type: ignore[attr-defined]


def has_function_modes() -> bool:
    """Whether another `TorchFunctionMode` waits for the call. Their stack isn't public."""
    return torch._C._len_torch_function_stack() > 0


def has_function_mode(kind: type) -> bool:
    """Whether a `TorchFunctionMode` of that class would get a call that is made now."""
    modes = torch.overrides._get_current_function_mode_stack()
    return function_mode_is_on() and kind in map(type, modes)


def function_mode_is_on() -> bool:
    """Whether a `TorchFunctionMode` would get a call that is made now."""
    return torch._C._is_torch_function_mode_enabled()


def torch_function_is_off() -> bool:
    """Whether `NoTorchFunction` is in force."""
    return torch._C._is_torch_function_all_disabled()


def without_mode(kind: type) -> AbstractContextManager[Any]:
    """Skip a `DispatchMode`, which slows each kernel down, unless others would be skipped too."""
    if (
        torch._C._len_torch_dispatch_stack() == 1
        and type(torch._C._get_dispatch_stack_at(0)) is kind
    ):
        return torch._C._DisableTorchDispatch()
    return nullcontext()


def below_autograd() -> bool:
    """Whether a `DispatchMode` or a kernel in Python is running. Only the excluded keys tell."""
    keys, is_excluded = torch._C.DispatchKey, torch._C._dispatch_tls_is_dispatch_key_excluded
    in_kernel = is_excluded(keys.AutogradFunctionality) and not torch.is_inference_mode_enabled()
    return in_kernel or is_excluded(keys.ZeroTensor)


def in_checkpoint_check() -> bool:
    """A checkpoint compares the shapes that it recomputed. Only the stack shows who is asking."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 6)
    return any(frame.f_code is checkpoint._default_meta_extractor.__code__ for frame, _ in frames)


def write_count(tensor: Tensor) -> int:
    """Autograd's own counter is the only record of in-place writes. Inference mode keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def is_compiled(module: nn.Module) -> bool:
    """`torch.compile(module)` and `module.compile()` leave no public mark."""
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def has_hooks(modules: list[nn.Module]) -> bool:
    """They can be added publicly, but not listed.

    Torch's own `_has_any_global_hook` stays true after a hook `with_kwargs` has been removed.
    """
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    if any(getattr(nn.modules.module, f"_global_{kind}") for kind in kinds):
        return True
    return any(
        m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


class Alias(nn.Module):
    """A module with another's parameters, buffers and children, under the same names.

    As a child, the other would put a prefix on each name, so the tables themselves are shared.
    """

    _wrapped: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        tables = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in tables}, _wrapped=model)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """A parent module calls this, and not `load_state_dict`."""
        self._wrapped._load_from_state_dict(*args, **kwargs)
