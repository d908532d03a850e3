"""Each case of broken.py fails and is fixed. Then model.py passes where the naive layers failed."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from sparse_tuples import broken
from sparse_tuples.collate import collate
from sparse_tuples.model import BagRegressor
from sparse_tuples.same_size import SameSizeBatchSampler
from tests.helpers import assert_batch_invariant

pytestmark = pytest.mark.lesson

SIX = broken.six_records()


def model_for(records):
    """In float64, so that even a small leak shows."""
    batch = collate(records)
    model = BagRegressor(batch["ids"], targets=10, dropout=0).double()
    model.fit_scales(batch["scalars"], batch["target"])
    return model


def packed(model, records):
    batch = collate(records)
    scalars, weights = batch["scalars"].double(), batch["weights"].double()
    return model(scalars, batch["ids"], weights, offsets=batch["offsets"])


def tensors_of(record):
    """The scalars [3], ids [L] and weights [L], rounded as float32 rounds them."""
    (count, span, ids, entropy, weights), _ = record
    scalars = torch.tensor([count, span, entropy], dtype=torch.float32).double()
    return scalars, torch.tensor(ids, dtype=torch.int64), torch.tensor(weights).float().double()


def stacked(model, records):
    fields = zip(*map(tensors_of, records), strict=True)
    return model(*map(torch.stack, fields))


def each_alone(model, records):
    return [stacked(model, [record])[0] for record in records]


def test_the_default_collate_cannot_zip_lists_of_two_sizes_so_we_pack(reproduce_and_fix):
    reproduce_and_fix(broken.default_collate)

    assert collate(SIX)["offsets"].tolist() == [0, 5, 12, 20, 29, 38, 48]
    model = model_for(SIX)
    assert_batch_invariant(model, packed(model, SIX), each_alone(model, SIX))


def test_two_inputs_do_not_stack_so_each_gets_its_own_offsets(reproduce_and_fix):
    reproduce_and_fix(broken.two_inputs)


def test_tuples_of_the_same_size_stack_only_field_by_field(reproduce_and_fix):
    reproduce_and_fix(broken.stack_tuples)

    batches = SameSizeBatchSampler([len(broken.ids_of(record)) for record in SIX], batch_size=6)
    assert sorted(map(sorted, batches)) == [[0], [1], [2], [3, 4], [5]]
    model = model_for(SIX)
    assert_batch_invariant(model, stacked(model, SIX[3:5]), each_alone(model, SIX[3:5]))


def test_a_layer_refuses_numpys_float64_until_the_dtype_is_named(reproduce_and_fix):
    reproduce_and_fix(broken.float64)

    batch = collate(SIX[3:5])
    assert {batch[name].dtype for name in ("scalars", "weights", "target")} == {torch.float32}


def test_the_default_collate_transposes_id_lists_and_ours_does_not(reproduce_and_fix):
    reproduce_and_fix(broken.transposed)

    rows = collate(SIX[3:5])["ids"].view(2, 9)
    assert rows.tolist() == [features[2] for features, _ in SIX[3:5]]


def test_a_mean_counts_the_padding_unless_it_is_packed_or_masked(reproduce_and_fix):
    reproduce_and_fix(broken.padded_mean)

    # model.py also takes a padded batch with a mask. Here the padding is a known id and a NaN.
    scalars, ids, weights = zip(*map(tensors_of, SIX), strict=True)
    mask = torch.arange(10) < torch.tensor([5, 7, 8, 9, 9, 10])[:, None]
    ids = pad_sequence(ids, batch_first=True, padding_value=690)
    weights = pad_sequence(weights, batch_first=True, padding_value=torch.nan)
    model = model_for(SIX)
    padded = model(torch.stack(scalars), ids, weights, mask=mask)
    assert_batch_invariant(model, padded, each_alone(model, SIX))


def test_a_record_gives_the_same_in_a_batch_as_alone():
    """All together: with collate.py and model.py, a record gives the same predictions and
    gradients in a batch as alone, even if it is empty or its ids are huge or unseen."""

    def record(ids, weights):
        return (len(ids), max(ids, default=0), ids, 0.5, np.array(weights)), np.zeros(10)

    known = [
        *SIX,
        record([], []),
        record([0, 690], [0.5, 0.5]),
        record([2**62 + 1, 9_000_000_000], [-2.0, 3e9]),
        record([690], [0.0]),
        record([], []),
    ]
    model, records = model_for(known), [*known, record([2**62, 5], [1.0, 2.0])]
    assert_batch_invariant(model, packed(model, records), each_alone(model, records))
