"""Find the leaks that the checked samples may have escaped by luck."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core.records import leaves
from .calling import Runner, uncompiled
from .comparing import agree
from .inputs import Batch, Group
from .splitting import Mismatch, References, Unsplittable, matching_cuts, split

_LARGE, _SLIGHT = 10.0, 1e-3  # times the largest value of the tensor that is changed


def padding_can_win(
    runner: Runner,
    group: Group,
    inputs: Mapping[int, Batch],
    references: References,
    rounding: float,
) -> bool:
    """Whether the results only happen to be right, by changing what the padding holds.

    A max over the padding is right as long as a real value is larger. So a slight change to the
    padding does nothing, and a large one does. A model that masks its padding ignores both, and a
    sum over zero padding follows both. `inputs` and `references` are some samples' own batches
    and outputs.
    """
    padding = _find_padding(group, inputs)

    def checked_parts(strength: float) -> list[Any] | None:
        """The references' parts of the output, or None if the change has moved them."""
        output = _run_disturbed(runner, group.batch, padding, strength)
        try:
            parts = split(output, references, group.sizes, rounding, set())
        except Mismatch:
            return None
        return [parts[sample] for sample in references]

    # A model may refuse such values, and then this shows nothing.
    with suppress(Exception), uncompiled(runner.model):
        if padding and (checked_parts(_LARGE) is None or checked_parts(-_LARGE) is None):
            return agree(checked_parts(_SLIGHT), checked_parts(0), rounding=0)
    return False


def scores_differ(
    runner: Runner, group: Group, inputs: Mapping[int, Batch], rounding: float
) -> bool:
    """For results such as labels, which stay right until a leak tips them."""
    scores = _last_scores(runner, lambda: runner(group.batch))
    references = {
        sample: _last_scores(runner, partial(runner.unpadded, batch))
        for sample, batch in inputs.items()
    }
    if scores is None or any(own is None for own in references.values()):
        return False
    try:
        matching_cuts(scores, references, group.sizes, rounding)
    except Mismatch as mismatch:
        return not isinstance(mismatch, Unsplittable)
    return False


def _last_scores(runner: Runner, run: Callable[[], Any]) -> Tensor | None:
    """The floats from the last module to run for the first time: in a loop, the first step's."""
    seen: set[nn.Module] = set()
    scores = None

    def note(module: nn.Module, _arguments: Any, output: Any) -> None:
        nonlocal scores
        floats = [x for x in leaves(output) if type(x) is Tensor and x.is_floating_point()]
        floats = [x for x in floats if x.dim() and not x.is_nested and not x.is_meta]
        if floats and module not in seen:
            seen.add(module)
            scores = floats[0]

    with uncompiled(runner.model), _hooked(runner.model.modules(), note):
        run()
    return None if scores is None else scores.cpu()


@contextmanager
def _hooked(modules: Iterable[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in modules:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def _find_padding(group: Group, inputs: Mapping[int, Batch]) -> list[tuple[Tensor, Tensor]]:
    """Each padded tensor of the batch, with a mask that is True where no sample lies."""
    tensors = group.batch.tensors()
    own = {sample: batch.tight().tensors() for sample, batch in inputs.items()}
    if any(len(fields) != len(tensors) for fields in own.values()):  # one tensor per sample
        return []
    found = []
    for field, tensor in enumerate(tensors):
        if tensor.layout != torch.strided or tensor.is_nested:
            continue
        with suppress(Mismatch):
            references = {sample: fields[field] for sample, fields in own.items()}
            is_padding = torch.ones_like(tensor, dtype=torch.bool)
            for cut in matching_cuts(tensor, references, group.sizes, rounding=0):
                for index in cut:
                    is_padding[index] = False
            if is_padding.any():
                found.append((tensor, is_padding))
    return found


def _run_disturbed(
    runner: Runner, batch: Batch, padding: list[tuple[Tensor, Tensor]], strength: float
) -> Any:
    """Floats get noise in the batch. Ids get it once embedded, as a mask may come from the ids."""

    def with_noise(values: Tensor, where: Tensor) -> Tensor:
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        noise = noise.to(values) * strength * values.nan_to_num(0, 0, 0).abs().max()
        return torch.where(where.to(values.device), values + noise, values)

    def in_batch(tensor: Tensor) -> Tensor:
        for padded, where in padding:
            if tensor is padded and tensor.is_floating_point():
                return with_noise(tensor, where)
        return tensor

    def after_embedding(_module: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        if not arguments or type(arguments[0]) is not Tensor:  # under masked(), padding is ignored
            return embedded
        ids = arguments[0].cpu()
        for padded, where in padding:
            if ids.equal(padded.cpu()):
                return with_noise(embedded, where[..., None])
            if padded.dim() == 2 and ids.equal(padded.cpu().T):
                return with_noise(embedded, where.T[..., None])
        return embedded

    embeddings = [m for m in runner.model.modules() if isinstance(m, nn.Embedding)]
    with _hooked(embeddings, after_embedding):
        return runner(batch.with_tensors(in_batch))
