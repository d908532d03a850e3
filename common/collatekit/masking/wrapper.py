"""The module that `masked` returns. It stands in for the model, and runs its calls masked."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import nn

from . import torch_private
from .advice import describe
from .calling import Caller
from .compiling import Compiler
from .plain_batches import Masks, checked_masks, masks_not_taken
from .table import Call, Func, UnsupportedOperation

Alone = str | type[nn.Module]

# Python looks for these on the class, so `__getattr__` can't pass them on.
_CONTAINER_METHODS = "__getitem__", "__setitem__", "__iter__", "__len__", "__contains__"


def masked(
    model: nn.Module,
    *,
    masks: Mapping[str, str | float | None] | None = None,
    alone: Alone | Iterable[Alone] = (),
    compile: bool | Mapping[str, Any] = False,
) -> nn.Module:
    """Make a model give each sample of a padded batch what it gives alone.

    It removes the padding's effect on outputs and gradients, and nothing else. BatchNorm in
    training and a returned loss still work across the batch, over real positions only. What it
    can't make exact raises `UnsupportedOperation`.

    With `masks`, call the result as you called the model. Its outputs are plain tensors of the
    same shapes as before, with zeros in their padding.

    Otherwise call it with one or more batch-first `Padded`, also in dicts, tuples and dataclasses.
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
        masks: For plain, batch-first batches: a dict from each padded argument to the argument
            that holds its mask or its lengths, as in {"input_ids": "attention_mask"}. Targets of
            their own length name their pad value, as in {"labels": -100}. None says that an
            argument has no padding. A name may also be a key of a dict argument.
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
        A module that shares the model's parameters, attributes and methods, under the same names,
        so that a checkpoint of one loads into the other. A method runs masked if it is given a
        `Padded`, or a named argument with its mask. `isinstance` takes the module for the model.
        Put `DistributedDataParallel` around it. It can't be traced or exported, so export the
        model itself.

    >>> from collatekit import Pad
    >>> net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    >>> images = [torch.rand(3, 5, 9), torch.rand(3, 12, 4)]
    >>> together = masked(net)(Pad(dims=(-2, -1))(images))
    >>> torch.allclose(together[0], net(images[0][None])[0], atol=1e-6)
    True
    """
    alone = [alone] if isinstance(alone, str | type) else list(alone)
    masks = {} if masks is None else checked_masks(masks)
    compiler = None
    if isinstance(compile, Mapping):
        compiler = Compiler(compile)
    elif compile:
        compiler = Compiler({})

    if isinstance(model, Masked):  # the new settings are added to those that it has
        if not (masks or alone or compiler):
            return model
        masks, alone = model._masks | masks, [*model._alone, *alone]
        if model._compiler and not compiler:
            compiler = Compiler(model._compiler.options)
        model = model._wrapped

    for name, module in model.named_modules():
        if torch_private.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedOperation(
                f"{describe(name, module)} is compiled or scripted, which hides its operations.\n"
                "Fix: pass the plain Python module, as masked(model, compile=True) or without."
            )
    names = [name for entry in alone for name in _names(model, entry)]
    wrapper = _class_for(model, masks)(model)
    wrapper._masks = masks
    wrapper._alone = tuple(dict.fromkeys(names))
    wrapper._compiler = compiler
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
    """It has the model's attributes, and a few of its own. A stored one may lack the newer ones."""

    _masks: Masks = {}  # noqa: RUF012
    _alone: tuple[str, ...] = ()
    _compiler: Compiler | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. Trainer saves a config only for what counts as a `PreTrainedModel`."""
        return vars(self)["_wrapped"].__class__ if "_wrapped" in vars(self) else type(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle and `copy` would go by `__class__`."""
        return _blank_wrapper, (self._wrapped, self._masks), self.__getstate__()

    def __repr__(self) -> str:
        return f"masked({self._wrapped!r})"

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
            return update_wrapper(partial(_call_method, self, name, value), value)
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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call_forward(self, (args, kwargs))


def _class_for(model: nn.Module, masks: Masks) -> type[Masked]:
    """A subclass whose `forward` has the model's signature, since Trainer picks columns by it."""

    def forward(self: Masked, /, *args: Any, **kwargs: Any) -> Any:
        return _call_forward(self, (args, kwargs))

    own = inspect.signature(model.forward)
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    parameters += own.parameters.values()
    for name in masks_not_taken(masks, own):
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    parameters.sort(key=lambda parameter: parameter.kind)
    forward.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    members = {name: _passed_on(name) for name in _CONTAINER_METHODS if hasattr(type(model), name)}
    return type("Masked", (Masked,), {"forward": forward, "__module__": __name__, **members})


def _passed_on(name: str) -> Func:
    return lambda wrapper, *args: getattr(wrapper._wrapped, name)(*args)


def _blank_wrapper(model: nn.Module, masks: Masks) -> Masked:
    return object.__new__(_class_for(model, masks))


@torch_private.never_compiled  # torch.compile can't follow sizes that live in Python objects
def _call_forward(wrapper: Masked, call: Call) -> Any:
    return _caller(wrapper).forward(call)


@torch_private.never_compiled
def _call_method(
    wrapper: Masked, name: str, method: MethodType, /, *args: Any, **kwargs: Any
) -> Any:
    result = _caller(wrapper).method(name, method, (args, kwargs), wrapper)
    return wrapper if result is wrapper._wrapped else result  # `model = model.fuse()` stays masked


def _caller(wrapper: Masked) -> Caller:
    learned = vars(wrapper).setdefault("_trials", {})
    return Caller(wrapper._wrapped, wrapper._masks, wrapper._alone, wrapper._compiler, learned)
