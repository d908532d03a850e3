"""The module that `masked` returns: `Padded` in, `Ragged` inside, `Padded` out."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .._core.nested import leaves
from ..containers import Packed, Padded
from . import torch_private
from .advice import describe, explained
from .boundary import on_the_side_of
from .compiling import Compiler
from .forward_pass import in_forward_pass
from .running import Runner
from .table import Call, UnsupportedOperation
from .tensor import Ragged

Alone = str | type[nn.Module]


def masked(
    model: nn.Module,
    *,
    alone: Alone | Iterable[Alone] = (),
    compile: bool | Mapping[str, Any] = False,
) -> nn.Module:
    """Make a model take `Padded` batches, and give each sample what it gives alone.

    It removes the padding's effect on outputs and gradients, and nothing else. BatchNorm in
    training and a returned loss still work across the batch, over real positions only. What it
    can't make exact raises `UnsupportedOperation`.

    Call the result with one or more batch-first `Padded`, also in dicts, tuples and dataclasses.
    Give labels and masks that follow the size as `Padded` too. Other arguments are passed on. An
    output whose size follows the sample's comes back as a batch-first `Padded`, with zeros in its
    padding, on the input's side. Any other output keeps the model's layout. An empty sample is
    refused, and so is a call with no `Padded`.

    Inside the model, `x.shape` holds one size per sample for a padded dim. Arithmetic on that
    works, and so does passing it to torch, but Python code that needs one number is refused. Three
    limits can't be detected:

    - `type(x.shape[1]) is int` is false for a padded dim, though `isinstance` holds.
    - What a module keeps from a forward pass is still a batch afterwards. So a module that caches
      a table by length belongs in `alone`.
    - Once a model has called `len(x)`, or was given a plain argument as long as the batch, the `n`
      of `zeros(n, length)` is taken for the batch if it equals its size. Write `x.size(0)`.

    Args:
        model: A module that is neither compiled nor scripted.
        alone: One or several names or classes of submodules that run one sample at a time,
            unpadded, while the rest stays batched. "" is the whole model. Such a module must not
            keep state from one sample to the next, hold BatchNorm in training, return a loss, or
            be given a cache or a plain mask. On the first batch it runs a few more times on
            trial, which hooks and `print` calls see.
        compile: True, or a dict of options for `torch.compile`, compiles the model together with
            its masks. New real sizes never compile again. A new padded shape or mode does, and so
            does a change to a setting that the model reads. After 64 graphs, further shapes run
            uncompiled. So does a model with a recurrent layer, hooks, `alone` or code that reads
            a tensor's values, with one warning that says why.

    Returns:
        A module that shares the model's parameters and attributes, under the same names, so that
        a checkpoint of one loads into the other. Put `DistributedDataParallel` around it. It can't
        be traced or exported, so export the model itself.

    >>> from collatekit import Pad
    >>> net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> images = [torch.rand(3, 5, 9), torch.rand(3, 12, 4)]
    >>> together = masked(net)(Pad(dims=(-2, -1))(images))
    >>> torch.allclose(together[0], net(images[0][None])[0], atol=1e-6)
    True
    """
    alone = [alone] if isinstance(alone, str | type) else list(alone)
    options = compile if isinstance(compile, Mapping) else {} if compile else None
    if isinstance(model, Masked):
        if options is None and not alone:
            return model
        compile = model._compiler.options if model._compiler and options is None else compile
        return masked(model._wrapped, alone=[*model._alone, *alone], compile=compile)
    for name, module in model.named_modules():
        if torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedOperation(
                f"{describe(name, module)} is compiled or scripted, which hides its operations.\n"
                "Fix: pass the plain Python module, as masked(model, compile=True) or without."
            )
    wrapper = Masked(model)
    wrapper._alone = tuple(dict.fromkeys(n for entry in alone for n in _names(model, entry)))
    wrapper._compiler = None if options is None else Compiler(options)
    return wrapper


def _names(model: nn.Module, entry: Alone) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    kind = entry if isinstance(entry, type) else ()
    names = [name for name, module in modules.items() if name == entry or isinstance(module, kind)]
    if not names:
        close = difflib.get_close_matches(str(entry), modules) or list(modules)[:4]
        raise ValueError(
            f"alone={entry!r} matches no module of {type(model).__name__}.\n"
            f"Fix: give a class, or a name from model.named_modules(), such as {close}."
        )
    for name in names:  # a ModuleList is never called, so it stands for its members
        if isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
            names += [f"{name}.{child}" for child, _ in modules[name].named_children()]
    return names


class Masked(torch_private.Alias):
    _alone: tuple[str, ...] = ()
    _compiler: Compiler | None = None

    @property
    def training(self) -> bool:
        return self._wrapped.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "_wrapped" in vars(self):
            self._wrapped.training = mode

    def train(self, mode: bool = True) -> "Masked":
        self._wrapped.train(mode)  # which the model may override, to keep BatchNorm frozen
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped.state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_wrapped" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        value = getattr(self._wrapped, name)
        if inspect.ismethod(value):
            raise AttributeError(f"masked() wraps only forward. Call {name}() on the model itself")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self._wrapped, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self._wrapped, name)

    def _is_own(self, name: str) -> bool:
        """Trainers also leave private marks on whatever module they are given."""
        if "_wrapped" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            return True
        return name.startswith("_") and not hasattr(self._wrapped, name)

    @torch_private.never_compiled  # torch.compile can't follow sizes that live in Python objects
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = args, kwargs
        values = leaves(call)
        batches = [x for x in values if type(x) is Padded]
        if not batches and (in_forward_pass() or any(isinstance(x, Ragged) for x in values)):
            return self._wrapped(*args, **kwargs)  # it is part of a larger model that is masked
        _check_call(values, batches)
        runner = Runner(self._wrapped, self._alone, vars(self).setdefault("_trials", {}))
        if self._compiler:
            output = self._compiler(runner, call, _run_or_explain)
        else:
            output = _run_or_explain(runner, call)
        return on_the_side_of(batches, output)


def _check_call(values: list[Any], batches: list[Padded]) -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise UnsupportedOperation(
            "a trace or an export of masked(model) would hold this batch's sizes for good.\n"
            "Fix: export the model itself, and run the export on one sample at a time."
        )
    for value in values:
        held = [] if isinstance(value, Padded | Packed) else leaves(getattr(value, "__dict__", {}))
        if Padded in map(type, held):
            raise UnsupportedOperation(
                f"masked(model) can't reach the Padded inside a {type(value).__name__}.\n"
                "Fix: pass it as an argument of its own, or in a dict, a tuple or a dataclass."
            )
    if not batches:
        raise UnsupportedOperation(
            "masked(model) got no Padded, so it can't tell the padding from the samples.\n"
            "Fix: pass what Pad()(samples) or Collate() gives, and not its .data or a batch made "
            "with plain=True. For a batch with no padding, call the model itself."
        )
    for batch in batches:
        for index, sizes in enumerate(batch.sizes.tolist()):
            if 0 in sizes:
                raise UnsupportedOperation(
                    f"sample {index} is empty.\nFix: leave it out of the batch."
                )


def _run_or_explain(runner: Runner, call: Call) -> Any:
    try:
        return runner.run(call)
    except UnsupportedOperation as error:
        raise explained(error, runner, call) from error
