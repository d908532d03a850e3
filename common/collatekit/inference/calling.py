"""Call a model for inference, and bring its output into a form that can be split and compared."""

import copy
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from .._core.errors import CollateError
from .._core.nested import mapped
from .._core.records import Container, Kept, is_from
from .._core.torch_private import may_have_compiled, unwrapped
from ..batch import Device, to_device, uncollate
from .inputs import Batch

Forward = Callable[[Any, Any], Any]


class Runner:
    """A model on its device, and the way to call it."""

    def __init__(self, model: nn.Module, forward: Forward | None, device: Device | None) -> None:
        self.model, self.device = _placed(model, device)
        self._forward = forward or _call
        self._per_token: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # among doubtful fields

    def __call__(self, batch: Batch) -> Any:
        with explaining_moved_lengths():
            output = self._forward(self.model, to_device(batch.for_model(), self.device))
        return mapped(to_device(_without_totals(output), "cpu"), _with_samples_listed)

    def unpadded(self, batch: Batch) -> tuple[Any, set[int]]:
        """The output with no spare padding. If the model needs that, the padded widths too."""
        tight = batch.tight(self._cut_with_the_mask(batch))
        widths = {
            full for full, own in zip(batch.sizes(), tight.sizes(), strict=True) if full != own
        }
        with uncompiled(self.model):
            try:
                return self(tight), set()
            except Exception:  # as from a Linear layer on the flattened input
                if not widths:
                    raise
            return self(batch), widths

    def _cut_with_the_mask(self, batch: Batch) -> tuple[Any, ...]:
        """The fewest doubtful fields that the model needs to be as long as the text."""
        doubtful = tuple(batch.trimming().doubtful)
        if doubtful and doubtful not in self._per_token:
            counts = range(len(doubtful) + 1)
            for names in chain.from_iterable(combinations(doubtful, n) for n in counts):
                with suppress(Exception), uncompiled(self.model):
                    self(batch.tight(names, at_least=2))  # one column would broadcast to any width
                    self._per_token[doubtful] = names
                    break
        return self._per_token.get(doubtful, ())


def has_decoder(model: nn.Module) -> bool:
    """Whether it is an encoder-decoder of transformers', or holds one."""
    configs = (getattr(module, "config", None) for module in model.modules())
    return any(getattr(config, "is_encoder_decoder", False) for config in configs)


def _call(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping) and batch.keys() & _argument_names(model):
        return model(**batch)
    return model(batch)


def _argument_names(model: nn.Module) -> set[str]:
    """The names that `forward` takes, behind any wrappers that only pass `*args, **kwargs` on."""
    for module in unwrapped(model).modules():
        parameters = inspect.signature(module.forward).parameters.values()
        names = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if names:
            return names
    return set()


def _without_totals(output: Any) -> Any:
    """A transformers output, without its cache and its mean loss, which are no one sample's."""
    if not is_from(type(output), "transformers.utils.generic", "ModelOutput"):
        return output
    fields = {name: x for name, x in output.items() if not type(x).__name__.endswith("Cache")}
    if "loss" in fields and fields["loss"].dim() == 0:
        warnings.warn("predict leaves out the loss, which is a batch's mean.", stacklevel=1)
        del fields["loss"]
    return type(output)(**fields)


def _with_samples_listed(leaf: Any) -> Any:
    """A list of its samples, in place of a part of the output that knows them."""
    if isinstance(leaf, Container | PackedSequence):
        return Kept(uncollate(leaf))
    return Kept(leaf.unbind()) if isinstance(leaf, Tensor) and leaf.is_nested else leaf


def _placed(model: nn.Module, device: Device | None) -> tuple[nn.Module, torch.device]:
    """The model, or a copy of it if it is wholly on another device than the one asked for."""
    own = [tensor.device for tensor in chain(model.parameters(), model.buffers())]
    if device is None:
        return model, own[0] if own else torch.device("cpu")
    device = torch.empty(0, device=device).device  # "cuda" gets its index
    return model if device in own or not own else copy.deepcopy(model).to(device), device


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[None]:
    """For single runs on odd shapes, each of which would be compiled anew."""
    with ExitStack() as stack:
        if may_have_compiled():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if compiler := vars(module).get("_compiler"):  # masked(compile=True)
                stack.callback(vars(module).update, _compiler=compiler)
                vars(module).update(_compiler=None)
        yield


@contextmanager
def explaining_moved_lengths() -> Iterator[None]:
    """Every tensor of a batch goes to the model's device, but torch packs by lengths on the CPU."""
    try:
        yield
    except RuntimeError as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            lengths = frame.f_locals.get("lengths")
            is_packing = frame.f_code is pack_padded_sequence.__code__
            if is_packing and isinstance(lengths, Tensor) and not lengths.is_cpu:
                raise CollateError(
                    f"pack_padded_sequence got lengths on {lengths.device}, since every tensor of "
                    "a batch is moved to the model's device.\n"
                    "Fix: pass it lengths.cpu(). The .lengths of a Padded stay on the CPU."
                ) from error
        raise
