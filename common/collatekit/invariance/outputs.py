"""Walk a model's output, and put each sample's part beside what that sample gave alone."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.nested import Path, children, output_name, tensor_attributes
from ..containers import Packed, Padded
from ..inference.comparing import as_numbers, is_discrete
from .matching import best_cut, joined
from .tracing import Trace, tensors_in


class Pairing:
    """`real` stands in for tensors of a single `expected` run: their samples, without padding."""

    def __init__(
        self,
        sides: Sequence[str],
        actual: Trace,
        expected: list[Trace],
        real: Mapping[Path, list[Tensor]] | None = None,
    ) -> None:
        self.sides, self._real = sides, real or {}
        self.pairs: list[tuple[Tensor, Tensor]] = []  # in the batch, and what that should equal
        self.parts: dict[Path, list[Tensor]] = {}  # each tensor of the batch, cut into samples
        self.scalars: list[tuple[Path, Tensor, list[Tensor]]] = []  # for the whole batch
        self.unseen: list[str] = []
        self.unsplit, self._discrete = 0, list[Path]()
        self._walk(actual.output, [run.output for run in expected], ())

        # An argmax hides a small leak, so the scores that it was taken from are compared too.
        if self._discrete and not any(ours.is_floating_point() for ours, _ in self.pairs):
            ours, *theirs = (run.decided_from for run in (actual, *expected))
            one_each = set(map(len, (ours, *theirs))) == {1}
            if not (one_each and self._cut(ours[0], [own[0] for own in theirs], ("scores",))):
                choices = output_name(self._discrete[0])
                self.unseen.append(f"the scores behind the choices in {choices}")

    def _walk(self, batched: Any, alone: list[Any], path: Path) -> None:
        batched, alone = _plain(batched), list(map(_plain, alone))
        if isinstance(batched, Tensor) and all(isinstance(own, Tensor) for own in alone):
            if is_discrete(batched):
                self._discrete.append(path)
            if len(alone) > 1 and {x.numel() for x in (batched, *alone)} == {1}:
                self.scalars.append((path, batched.sum(), [own.sum() for own in alone]))
            elif not self._cut(batched, alone, path):
                self.unsplit += 1
                self.unseen.append(
                    f"{output_name(path)} with each sample alone, as it has no row for each"
                )
        elif isinstance(batched, list | tuple) and len(batched) == sum(map(len, alone)):
            entries = (entry for part in alone for entry in part)
            for index, (entry, own) in enumerate(zip(batched, entries, strict=True)):
                self._walk_entry(_plain(entry), _plain(own), (*path, index))
        elif batched is not None and not isinstance(batched, str):
            parts, own = _parts(batched), list(map(_parts, alone))
            if children(batched) is None and not 0 < len(parts) == len(vars(batched)):
                self.unseen.append(f"{output_name(path)} ({type(batched).__name__})")
            for key in parts:
                if all(key in theirs for theirs in own):
                    self._walk(parts[key], [theirs[key] for theirs in own], (*path, key))
                else:
                    self.unseen.append(f"{output_name((*path, key))}, which a sample alone lacks")

    def _walk_entry(self, entry: Any, own: Any, path: Path) -> None:
        """One sample's entry of a list, which must not differ in size beyond its padding."""
        if isinstance(entry, str) or (isinstance(entry, list) and len(entry) != len(own)):
            self._discrete.append(path)
            is_same = isinstance(entry, str) and entry == own
            self.pairs.append((torch.tensor(is_same), torch.tensor(True)))
        elif isinstance(entry, Tensor) and best_cut(entry, [own], self.sides) is None:
            self.pairs.append((entry, own))
        else:
            self._walk(entry, [own], path)

    def _cut(self, batched: Tensor, alone: list[Tensor], path: Path) -> bool:
        alone = self._real.get(path, alone)
        if found := best_cut(batched, alone, self.sides):
            self.parts[path] = found[1](batched)
            self.pairs.append((joined(self.parts[path]), joined(alone)))
        return bool(found)


def part_at(output: Any, path: Path) -> Any:
    return _plain(reduce(lambda value, key: _parts(value)[key], path, output)).detach()


def _plain(value: Any) -> Any:
    if isinstance(value, Padded | Packed) or (isinstance(value, Tensor) and value.is_nested):
        return list(value.unbind())
    numbers = next(tensors_in(value)) if isinstance(value, PackedSequence) else as_numbers(value)
    return value if numbers is None else numbers


def _parts(value: Any) -> Mapping[Any, Any]:
    """A record's fields, or the tensors that any other object holds as attributes."""
    parts = children(value)
    return tensor_attributes(value) if parts is None else parts
