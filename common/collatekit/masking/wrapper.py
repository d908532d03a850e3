"""The module that `masked` returns. It stands in for the model, and runs its calls masked."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from functools import partial, update_wrapper
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import leaves
from ..containers import Packed, Padded
from . import torch_private, transformers_models
from .advice import describe, explained
from .boundary import on_the_side_of
from .calling import MethodRunner
from .compiling import Compiler
from .forward_pass import in_forward_pass
from .plain_batches import Masks, PlainBatch, checked_masks, has_padding, masks_not_taken
from .plain_outputs import as_plain_tensors
from .running import Runner
from .table import Call, Func, UnsupportedOperation
from .tensor import Ragged

Alone = str | type[nn.Module]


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
    return type("Masked", (Masked,), {"forward": forward, "__module__": __name__})


def _blank_wrapper(model: nn.Module, masks: Masks) -> Masked:
    return object.__new__(_class_for(model, masks))


@torch_private.never_compiled  # torch.compile can't follow sizes that live in Python objects
def _call_forward(wrapper: Masked, call: Call) -> Any:
    model = wrapper._wrapped
    plain = PlainBatch(model.forward, call, wrapper._masks) if wrapper._masks else None
    if plain:
        call = plain.for_the_function()
    if _is_part_of_a_masked_model(call):
        return model(*call[0], **call[1])
    if plain and plain.is_named:
        return _run_plain(wrapper, None, plain)
    if plain and not _batches_in(call):
        raise plain.names_nothing()
    return on_the_side_of(_batches_in(call), _run(wrapper, _runner(wrapper, None), call))


@torch_private.never_compiled
def _call_method(
    wrapper: Masked, name: str, method: MethodType, /, *args: Any, **kwargs: Any
) -> Any:
    model, call = wrapper._wrapped, (args, kwargs)
    if name in transformers_models.COUNTING_METHODS or _is_part_of_a_masked_model(call):
        return method(*args, **kwargs)
    if transformers_models.is_generate(model, name):
        return _generate(wrapper, method, call)
    plain = PlainBatch(method, call, wrapper._masks) if wrapper._masks else None
    if plain and plain.is_named and plain.has_a_mask:
        return _run_plain(wrapper, method, plain)
    if batches := _batches_in(call):
        return on_the_side_of(batches, _run(wrapper, _runner(wrapper, method), call))

    has_tensors = any(isinstance(x, Tensor) for x in leaves(call))
    if wrapper._masks and has_tensors and method.__self__ is model:
        # It may take a batch apart and call self(...), as a training_step does.
        method = MethodType(method.__func__, wrapper)
    result = method(*args, **kwargs)
    return wrapper if result is model else result  # so that `model = model.fuse()` stays masked


def _generate(wrapper: Masked, generate: Func, call: Call) -> Any:
    model = wrapper._wrapped
    if not wrapper._masks and not _batches_in(call):
        return generate(*call[0], **call[1])
    call = transformers_models.with_named_prompt(model, call)
    plain = PlainBatch(generate, call, wrapper._masks)
    if plain.is_named:
        call = plain.with_padded(_not_padded(wrapper))
    if not _batches_in(call):
        if any(isinstance(x, Tensor) and x.dim() and len(x) > 1 for x in leaves(call)):
            raise plain.names_nothing()
        return generate(**call[1])  # for one prompt with no mask, or for none
    _check_call(call)
    return transformers_models.generate_alone(model, generate, call[1], plain.is_named)


def _run_plain(wrapper: Masked, method: Func | None, plain: PlainBatch) -> Any:
    _check_not_exporting()
    call = plain.with_padded(_not_padded(wrapper))
    batches = _batches_in(call)
    is_compiled = bool(wrapper._compiler and batches)
    if not (any(map(has_padding, batches)) or is_compiled or _batches_in(plain.call)):
        function = wrapper._wrapped if method is None else method
        args, kwargs = plain.for_the_function()
        return function(*args, **kwargs)  # with no padding, it is right as it is
    transformers_models.check_label_count(wrapper._wrapped, call[1])
    runner = _runner(wrapper, method, is_plain=True)
    return as_plain_tensors(_run(wrapper, runner, call, plain), runner, call)


def _run(wrapper: Masked, runner: MethodRunner, call: Call, plain: PlainBatch | None = None) -> Any:
    def run_or_explain(runner: Runner, call: Call) -> Any:
        try:
            return runner.run(call)
        except UnsupportedOperation as error:
            raise explained(error, runner, call, plain) from error

    _check_not_exporting()
    _check_call(call)
    if wrapper._compiler and runner.method is None:
        return wrapper._compiler(runner, call, run_or_explain)
    return run_or_explain(runner, call)


def _runner(wrapper: Masked, method: Func | None, is_plain: bool = False) -> MethodRunner:
    learned = vars(wrapper).setdefault("_trials", {})
    if method is not None:
        learned = learned.setdefault(("method", method.__name__), {})
    return MethodRunner(wrapper._wrapped, wrapper._alone, learned, method, is_plain)


def _not_padded(wrapper: Masked) -> set[Any]:
    return vars(wrapper).setdefault("_not_padded", set())


def _batches_in(call: Call) -> list[Padded]:
    return [x for x in leaves(call) if type(x) is Padded]


def _is_part_of_a_masked_model(call: Call) -> bool:
    if _batches_in(call):
        return False
    return in_forward_pass() or any(isinstance(x, Ragged) for x in leaves(call))


def _check_not_exporting() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise UnsupportedOperation(
            "a trace or an export of masked(model) would hold this batch's sizes for good.\n"
            "Fix: export the model itself, and run the export on one sample at a time."
        )


def _check_call(call: Call) -> None:
    for value in leaves(call):
        held = [] if isinstance(value, Padded | Packed) else leaves(getattr(value, "__dict__", {}))
        if Padded in map(type, held):
            raise UnsupportedOperation(
                f"masked(model) can't reach the Padded inside a {type(value).__name__}.\n"
                "Fix: pass it as an argument of its own, or in a dict, a tuple or a dataclass."
            )
    batches = _batches_in(call)
    if not batches:
        raise UnsupportedOperation(
            "masked(model) got no Padded, so it can't tell the padding from the samples.\n"
            'Fix: name the mask, as in masked(model, masks={"input_ids": "attention_mask"}), or '
            "pass a Padded and not its .data. For a batch with no padding, call the model itself."
        )
    for batch in batches:
        for index, sizes in enumerate(batch.sizes.tolist()):
            if 0 in sizes:
                raise UnsupportedOperation(
                    f"sample {index} is empty.\nFix: leave it out of the batch. If a mask says so, "
                    "check that it is 1 or True on real positions, and not on the padding."
                )
