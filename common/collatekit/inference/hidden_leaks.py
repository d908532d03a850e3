"""Find the leaks that the checked samples may have escaped by luck."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import data_of
from .calling import Runner, uncompiled
from .comparing import agree
from .inputs import Batch, Group
from .splitting import Mismatch, References, Unsplittable, matching_cuts, split

_LARGE, _SLIGHT = 10.0, 1e-3  # times the largest value of the tensor that is changed
_PADDING = -1

Places = list[tuple[Tensor, Tensor]]  # tensors of a batch, each with a map of its own shape


def padding_can_win(
    runner: Runner,
    group: Group,
    owners: Places,
    references: References,
    rounding: float,
) -> bool:
    """Whether the results only happen to be right, by changing what the padding holds.

    A max over the padding is right as long as a real value is larger. So a slight change to the
    padding does nothing, and a large one does. A model that masks its padding ignores both, and a
    sum over zero padding follows both. `references` are some samples' own outputs.
    """
    padding = [(x, owner == _PADDING) for x, owner in owners if (owner == _PADDING).any()]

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


def mates_can_win(
    runner: Runner, group: Group, owners: Places, parts: list[Any], rounding: float
) -> bool:
    """Whether large values in every second sample change the `parts` of those between them."""
    # Of two samples, neither has a mate on both sides, so they take turns.
    firsts = (0, 1) if len(parts) == 2 else (0,)
    for first, strength in product(firsts, (_LARGE, -_LARGE)):
        kept = {sample: parts[sample] for sample in range(first, len(parts), 2)}
        mates = [(x, (owner != _PADDING) & (owner % 2 != first)) for x, owner in owners]
        try:
            with uncompiled(runner.model):
                output = _run_disturbed(runner, group.batch, mates, strength)
            # A NaN, as from the log of such a value, passes even a mask that multiplies by 0.
            if _has_nan(parts) or not _has_nan(output):
                split(output, kept, group.sizes, rounding, set())
        except Mismatch as mismatch:
            if not isinstance(mismatch, Unsplittable):  # as when the mates generate for longer
                return True
        except Exception:  # a model may refuse such values, and then this shows nothing
            continue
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
        floats = [x for x in data_of(output) if type(x) is Tensor and x.is_floating_point()]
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


def find_owners(group: Group, inputs: Mapping[int, Batch]) -> Places:
    """Each tensor of the batch, with the sample that each value is of, or -1 for padding."""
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
            owners = torch.full_like(tensor, _PADDING, dtype=torch.int32)
            for cut in matching_cuts(tensor, references, group.sizes, rounding=0):
                for sample, index in enumerate(cut):
                    owners[index] = sample
            found.append((tensor, owners))
    return found


def _has_nan(output: Any) -> bool:
    return any(x.isnan().any() for x in data_of(output))


def _run_disturbed(runner: Runner, batch: Batch, places: Places, strength: float) -> Any:
    """Floats get noise in the batch. Ids get it once embedded, as a mask may come from the ids."""

    def with_noise(values: Tensor, where: Tensor) -> Tensor:
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        largest = values.nan_to_num(0, 0, 0).abs().max().item() if values.numel() else 0
        noise = noise.to(values) * strength * (largest or 1)
        return torch.where(where.to(values.device), values + noise, values)

    def in_batch(tensor: Tensor) -> Tensor:
        for field, where in places:
            if tensor is field and tensor.is_floating_point():
                return with_noise(tensor, where)
        return tensor

    def after_embedding(_module: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        if not arguments or type(arguments[0]) is not Tensor:  # under masked(), padding is ignored
            return embedded
        ids = arguments[0].cpu()
        for field, where in places:
            if ids.squeeze().equal(field.cpu().squeeze()):
                return with_noise(embedded, where.reshape(*ids.shape, 1))
            if field.dim() == 2 and ids.equal(field.cpu().T):
                return with_noise(embedded, where.T[..., None])
        return embedded

    embeddings = [m for m in runner.model.modules() if isinstance(m, nn.Embedding)]
    with _hooked(embeddings, after_embedding):
        return runner(batch.with_tensors(in_batch))
