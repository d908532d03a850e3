"""Every tool opens the same containers, and none takes a `PackedSequence` apart."""

import random
from collections import OrderedDict, UserDict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader

from collatekit import (
    Collate,
    Keep,
    Pack,
    Pad,
    UnsupportedOperation,
    check_invariance,
    diagnose,
    masked,
    predict,
    to_device,
    uncollate,
)

pytestmark = pytest.mark.filterwarnings("error:predict ran without padding")

SAMPLES = [torch.arange(2.0 * n).view(n, 2) + n for n in (2, 4, 1)]
Named = namedtuple("Named", "logits")


@dataclass
class Record:
    logits: object


def batch_encoding(x):
    return pytest.importorskip("transformers").BatchEncoding({"logits": x})


def model_output(x):
    return pytest.importorskip("transformers.modeling_outputs").CausalLMOutput(logits=x)


BOXES = {
    "dict": lambda x: {"logits": x},
    "OrderedDict": lambda x: OrderedDict(logits=x),
    "Mapping": lambda x: UserDict(logits=x),
    "list": lambda x: [x],
    "tuple": lambda x: (x,),
    "namedtuple": Named,
    "dataclass": Record,
    "BatchEncoding": batch_encoding,
    "ModelOutput": model_output,
}
for_each_box = pytest.mark.parametrize("box", BOXES.values(), ids=BOXES)


def unbox(boxed, box):
    """What is inside, after checking that the container has kept its type."""
    assert type(boxed) is type(box(torch.zeros(1)))
    if isinstance(boxed, list | tuple):
        return boxed[0]
    return boxed.logits if isinstance(boxed, Record) else boxed["logits"]


def pack(samples):
    return pack_sequence(samples, enforce_sorted=False)


for_each_form = pytest.mark.parametrize("form", [Pad(), Pack(), pack], ids=["Pad", "Pack", "rnn"])


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@for_each_box
def test_to_device_leaves_sizes_and_batch_sizes_on_the_cpu(box):
    padded = unbox(to_device(box(Pad()(SAMPLES)), "meta"), box)
    assert (padded.data.is_meta, padded.sizes.is_cpu) == (True, True)
    packed = unbox(to_device(box(pack(SAMPLES)), "meta"), box)
    assert (packed.data.is_meta, packed.sorted_indices.is_meta) == (True, True)
    assert packed.batch_sizes.tolist() == [3, 2, 1, 1]


def test_a_packed_sequence_inside_a_packed_keeps_its_batch_sizes_on_the_cpu():
    inner = Pack(pack)([SAMPLES[:2], SAMPLES[2:]]).to("meta").values
    assert (inner.data.is_meta, inner.batch_sizes.tolist()) == (True, [3, 2, 1, 1])


@for_each_box
@for_each_form
def test_uncollate_gives_the_samples_back(box, form):
    samples = [unbox(sample, box) for sample in uncollate(box(form(SAMPLES)))]
    torch.testing.assert_close(samples, SAMPLES)


@for_each_box
@for_each_form
def test_predict_gives_each_sample_its_own_part(box, form):
    results = predict(Calling(lambda x: x), SAMPLES, lambda samples: box(form(samples)))
    torch.testing.assert_close([unbox(result, box) for result in results], SAMPLES)


@for_each_box
def test_predict_runs_an_rnn_on_a_packed_sequence_in_batches(box):
    gru = nn.GRU(2, 3, bidirectional=True)
    results = predict(
        gru, SAMPLES, lambda samples: box(pack(samples)), forward=lambda net, x: net(unbox(x, box))
    )
    with torch.no_grad():
        torch.testing.assert_close(results, [gru(sample) for sample in SAMPLES])


@for_each_box
def test_check_invariance_sees_inside_inputs_and_outputs(box):
    dtypes = set()

    def check(form, run):
        def forward(net, batch):
            dtypes.add(unbox(batch, box).data.dtype)
            return box(net(run(unbox(batch, box)))[0])

        gru = nn.GRU(2, 3, batch_first=True, bidirectional=True).eval()
        return check_invariance(gru, SAMPLES, lambda samples: box(form(samples)), forward=forward)

    assert check(pack, lambda x: x).ok
    leak = check(Pad(), lambda x: x.data)
    assert (leak.ok, leak.checked, dtypes) == (False, True, {torch.float64})


@for_each_box
def test_masked_takes_and_gives_padded_batches_inside(box):
    model = Calling(lambda x: box(unbox(x, box).flip(1)))
    flipped = unbox(masked(model)(box(Pad()(SAMPLES))), box)
    torch.testing.assert_close(flipped.unbind(), [sample.flip(0) for sample in SAMPLES])


def test_masked_passes_a_packed_sequence_on_and_deals_out_none_of_its_parts():
    model = Calling(lambda pair: (pair[0].sum(1), pair[1]))
    packed = pack(SAMPLES)
    assert masked(model)((Pad()(SAMPLES), packed))[1] is packed
    with pytest.raises(UnsupportedOperation, match="would share one PackedSequence"):
        masked(model, alone="")((Pad()(SAMPLES), packed))


@for_each_box
@for_each_form
def test_the_doctor_finds_a_batch_that_is_off_the_cpu(box, form):
    def collate(samples):
        return box(form(samples).to("meta"))

    [problem] = diagnose(DataLoader(SAMPLES, batch_size=3, collate_fn=collate)).problems
    assert "puts the batch on meta" in problem.description


def test_collate_keeps_packed_sequences_whole():
    batch = Collate(plain=True)([{"x": pack([sample])} for sample in SAMPLES])
    assert [type(x) for x in batch["x"]] == [PackedSequence] * 3


def test_a_kept_pandas_series_stays_a_series():
    series = pytest.importorskip("pandas").Series([1.0, 2.0], index=["a", "b"])
    batch = Collate({"row": Keep()}, plain=True)([{"row": series}])
    assert to_device(batch, "cpu")["row"][0] is series


class Restless(nn.Module):
    """It changes everything that it can reach, and reads its padding."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.shapes = nn.Linear(2, 2), 0, []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.shapes.append(x.shape)
        self.steps += 1
        self.last = x
        random.random(), np.random.rand(), torch.rand(1)
        return self.linear(x).mean(1)


def test_check_invariance_leaves_no_trace_though_it_tries_masked_too():
    def next_draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    model = Restless()
    seed()
    expected = next_draws()
    seed()
    report = check_invariance(model, SAMPLES, Pad(), forward=lambda net, x: net(x.data))
    assert "masked was tried, and cures it" in report.message
    assert (model.calls, model.shapes, model.steps.item()) == (0, [], 0)
    assert (hasattr(model, "last"), model.training, model.linear.weight.grad) == (False, True, None)
    assert next_draws() == expected


def test_a_hook_still_fills_the_dict_that_the_model_reads_during_a_check():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.features = nn.Linear(2, 2), (features := {})
            self.linear.register_forward_hook(lambda _, x, output: features.update(last=output))

        def forward(self, x):
            self.linear(x.data)
            return self.features["last"]

    model = Features()
    assert check_invariance(model, SAMPLES, Pad()).ok
    assert model.features == {}


@pytest.mark.slow
def test_a_model_that_appends_to_a_deque_runs_uncompiled_and_loses_no_entry():
    model = Calling(lambda x: model.history.append(1) or x.sum(1))
    model.history = deque()
    wrapper = masked(model, compile={"backend": "eager"})
    with pytest.warns(UserWarning, match="uncompiled"):
        wrapper(Pad()(SAMPLES))
    wrapper(Pad()(SAMPLES))
    assert list(model.history) == [1, 1]
