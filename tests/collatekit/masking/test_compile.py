"""`masked(model, compile=True)`. Most tests run the traced graph as it is, since the C++ compiler
takes long. In `make test-all` one tiny net goes through it, and with `--inductor` all of them do.
"""

import copy
import functools
import os
import pickle
import random
import shutil
import sys
import warnings
from collections import ChainMap, deque
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from collatekit import Pad, Padded, UnsupportedOperation, masked
from collatekit.masking import symbolic_sizes
from collatekit.masking.compiling import compiler

from ..helpers import slow, slow_except
from .helpers import NETS, Encoder, Model, Net, images, pad, sequences, tokens, unsettle
from .test_models import small_net
from .test_operations import Swish

pytestmark = pytest.mark.filterwarnings("error:masked")  # no quiet fall back to uncompiled
TRACED = {"disable": True}


class Backend:
    """For `torch.compile`: it counts the graphs that it is given, and their calls."""

    def __init__(self):
        self.graphs = self.calls = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*inputs):
            self.calls += 1
            return graph(*inputs)

        return run


def flat(output):
    if isinstance(output, dict):
        return [part for value in output.values() for part in flat(value)]
    return [output.data, output.sizes] if isinstance(output, Padded) else [output]


def step(model, *batch):
    """The outputs, the gradients and the running statistics."""
    model.zero_grad()
    outputs = flat(model(*batch))
    if torch.is_grad_enabled():
        sum(x.sin().sum() for x in outputs if x.requires_grad).backward()
    return outputs, {name: p.grad for name, p in model.named_parameters()}, model.state_dict()


def assert_as_uncompiled(model, batches, options=TRACED, tolerance=1e-7):
    compiled, plain = masked(copy.deepcopy(model), compile=options), masked(model)
    for batch in batches:
        batch = batch if isinstance(batch, tuple) else (batch,)
        got, expected = step(compiled, *batch), step(plain, *batch)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)


def batches(count=3, size=16, **options):
    return [
        pad(images(torch.randint(4, size + 1, (4, 2)).tolist()), size=size, **options)
        for _ in range(count)
    ]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("name", slow_except(NETS, "nearest u-net", "transformer"))
def test_outputs_gradients_and_statistics_equal_the_uncompiled_ones(name, training, request):
    build, draw, collate = NETS[name]
    model, options = unsettle(build()).train(training), request.config.getoption("--inductor")
    assert_as_uncompiled(model, [collate(draw(seed)) for seed in range(3)], options or TRACED)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="torch.compile needs a C++ compiler")
def test_a_tiny_net_goes_through_the_real_compiler():
    layers = [nn.Conv2d(4, 2, 3, padding=1), nn.BatchNorm2d(2), nn.MaxPool2d(3, 2, 1)]
    assert_as_uncompiled(unsettle(nn.Sequential(*layers)), batches(), options=True)


@pytest.mark.slow
def test_it_compiles_once_for_each_shape_and_mode_and_never_for_new_sizes():
    backend, model = Backend(), small_net().float()
    model = masked(model, compile={"backend": backend, "fullgraph": True})
    for _ in range(2):
        for size in (8, 12, 16):  # nine graphs, where torch allows one function eight
            for training, casts in [(True, False), (False, False), (True, True)]:
                for batch in batches(2, size):
                    with torch.autocast("cpu", enabled=casts):
                        output = model.train(training)(batch.to(torch.float32))
                    assert output.dtype == (torch.bfloat16 if casts else torch.float32)
    assert (backend.graphs, backend.calls) == (9, 36)


@pytest.mark.parametrize("name", ["transformer", *slow("resnet", "bilinear u-net")])
def test_a_first_batch_with_no_padding_gives_a_graph_for_all_sizes(name):
    build, draw, collate = NETS[name]
    later = collate(draw(0))
    full = Padded(torch.ones_like(later.data), later.sizes * 0 + torch.tensor(collate.size))
    full.dims = later.dims
    assert_as_uncompiled(unsettle(build()).eval(), [full, later])


@pytest.mark.parametrize("name", ["transformer", *slow("resnet")])
def test_autocast_gives_what_it_gives_uncompiled(name):
    build, draw, collate = NETS[name]
    model, batch = build().eval(), collate(draw(0))
    batch = batch.to(torch.float32) if batch.data.is_floating_point() else batch
    with torch.autocast("cpu"):
        got, expected = (flat(masked(model, compile=c)(batch)) for c in (TRACED, False))
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("mode", [torch.inference_mode, *slow(torch.no_grad)])
def test_it_runs_without_gradients(mode):
    with mode():
        assert_as_uncompiled(small_net().eval(), batches(side="left"))
        assert_as_uncompiled(unsettle(Encoder()).eval(), [Pad(size=9)(tokens())])


def test_dropout_draws_anew_in_each_step_and_tracing_draws_nothing():
    model, [batch] = masked(Net(nn.Dropout()).double(), compile=TRACED), batches(1)
    torch.manual_seed(1)
    first, second = model(batch).data, model(batch).data
    assert not torch.equal(first == 0, second == 0)
    torch.manual_seed(1)
    assert torch.equal(model(batch).data, first)


def test_it_follows_changes_to_the_model():
    model, [batch] = Net(nn.Sequential(nn.BatchNorm2d(4), nn.LeakyReLU())).double(), batches(1)
    compiled = masked(model, compile=TRACED)
    for change in [
        lambda: None,
        lambda: model.step[0].eval(),
        lambda: setattr(model.step[1], "negative_slope", 0.5),
        lambda: setattr(model.conv, "bias", nn.Parameter(model.conv.bias.detach() + 1)),
        lambda: model.conv.weight.requires_grad_(False),
        lambda: model.step.__setitem__(1, nn.Tanh()),
    ]:
        change()
        expected = step(masked(copy.deepcopy(model)), batch)
        torch.testing.assert_close(step(compiled, batch), expected)


TEMPERATURE = 1.0
SETTINGS = {"scales": [1.0], "table": np.ones(1)}


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


@pytest.mark.slow
def test_it_follows_changes_to_all_that_the_model_reads(monkeypatch):
    def times_a_global(x):
        return x * TEMPERATURE * SETTINGS["scales"][0] * float(SETTINGS["table"][0])

    class Scaled(nn.Module):
        gain = 1.0

        def __init__(self):
            super().__init__()
            self.config = SimpleNamespace(temperature=1.0, inner=Slotted(), unread=[0])

        def forward(self, x):
            x = x * self.config.temperature * self.config.inner.scale * self.gain * enclosed
            return times_a_global(teacher(x)) * getattr(self.config, "la" + "te".lower(), 1)

    def enclose():
        nonlocal enclosed
        enclosed = 2.0

    model, enclosed, teacher, [batch] = Scaled(), 1.0, nn.LeakyReLU(), batches(1)
    backend = Backend()
    compiled = masked(model, compile={"backend": backend})
    changes = [
        lambda: None,
        lambda: setattr(model.config, "temperature", 0.5),
        lambda: setattr(model.config.inner, "scale", 3.0),
        lambda: setattr(model.config, "late", 5),
        lambda: setattr(model.config, "late", 6),
        lambda: setattr(Scaled, "gain", 7.0),
        lambda: setattr(teacher, "negative_slope", 0.5),
        lambda: monkeypatch.setitem(globals(), "TEMPERATURE", 0.25),
        lambda: SETTINGS["scales"].insert(0, 1.5),
        lambda: SETTINGS["table"].fill(0.75),
        enclose,
    ]
    for change in changes:
        change()
        torch.testing.assert_close(compiled(batch).unbind(), [model(x) for x in batch.unbind()])
    model.config.unread.append(1)
    model.config.temperature = 1 / 2
    compiled(batch)
    assert backend.graphs == len(changes)


SCALE = ContextVar("scale", default=1.0)


@functools.lru_cache
def cached_settings():
    return SimpleNamespace(scale=1.0)


def test_it_follows_settings_wherever_they_are_kept(monkeypatch):
    def forward(self, x):
        from some_settings import scale

        x = x * scale * float(os.environ.get("SOME_SCALE", 1)) * SCALE.get() * forward.scale
        return x * self.chain["scale"] * self.queue[0] * cached_settings().scale

    module, forward.scale = ModuleType("some_settings"), 1.0
    module.scale = 1.0
    monkeypatch.setitem(sys.modules, "some_settings", module)
    model = Model(forward, chain=ChainMap({}, {"scale": 1.0}), queue=deque([1.0]))
    compiled, [batch] = masked(model, compile=TRACED), batches(1, value=0)
    for change in [
        lambda: None,
        lambda: setattr(module, "scale", 2.0),
        lambda: monkeypatch.setenv("SOME_SCALE", "3"),
        lambda: SCALE.set(5.0),
        lambda: setattr(forward, "scale", 7.0),
        lambda: model.chain.update(scale=11.0),
        lambda: model.queue.appendleft(13.0),
        lambda: setattr(cached_settings(), "scale", 17.0),
    ]:
        change()
        torch.testing.assert_close(compiled(batch).data, model(batch.data))


def test_threads_that_trace_leave_the_model_its_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1)).double()
    before, compiled = list(model.parameters()), masked(model, compile=TRACED)
    data = [Pad()(sequences((length, 2))) for length in range(3, 9)]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(compiled, data))
    assert list(map(id, model.parameters())) == list(map(id, before))
    torch.testing.assert_close([x.data for x in outputs], [masked(model)(x).data for x in data])


def test_a_model_that_changes_its_config_as_it_runs_is_not_compiled():
    def forward(self, x):
        self.config.calls += 1
        return x * self.config.calls

    model, [batch] = Model(forward, config=SimpleNamespace(calls=0)), batches(1, value=0)
    compiled = masked(model, compile=TRACED)
    with pytest.warns(UserWarning, match="it changes calls as it runs"):
        compiled(batch)
    torch.testing.assert_close(compiled(batch).data, batch.data * model.config.calls)


def test_a_graph_has_no_float64_on_a_device_that_lacks_it(monkeypatch):
    def forward(x):
        x = F.interpolate(F.avg_pool2d(x, 3, 2, 1), scale_factor=2, mode="bilinear")
        return x / x.shape[2] ** 0.5

    def backend(graph, inputs):
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        dtypes.update(value.dtype for value in values if isinstance(value, torch.Tensor))
        return graph

    monkeypatch.setattr(symbolic_sizes, "DEVICES_WITHOUT_FLOAT64", {"cpu"})
    dtypes, data = set(), [batch.to(torch.float32) for batch in batches()]
    assert_as_uncompiled(Net(forward), data, {"backend": backend}, tolerance=1e-4)
    assert torch.float32 in dtypes
    assert torch.float64 not in dtypes


def test_a_copy_and_a_pickle_have_their_own_weights_and_compile_again():
    model, [batch] = masked(small_net().eval(), compile=TRACED), batches(1)
    before = model(batch)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(batch), before)
        nn.init.zeros_(twin.get_parameter("0.weight"))
        assert not torch.allclose(twin(batch), before)
    torch.testing.assert_close(model(batch), before)


def test_labels_a_loss_and_plain_arguments_go_through_the_graph():
    def forward(self, x, labels, weights, scale):
        logits = self.linear(x * weights[:, None, None]) * scale
        with torch.no_grad():
            self.seen += logits.mean()
            target = logits.tanh()
        extra = (logits - target).square().sum() / logits.numel() + logits.mean()
        extra = extra + (logits * logits.detach()).mean() * self.linear.bias.data.sum()
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()) + extra

    model = Model(forward, linear=nn.Linear(4, 30), seen=nn.Buffer(torch.zeros(())))
    calls = [
        (Pad(size=9)(sequences(n)), Pad(size=9)(tokens(n)), torch.rand(3).double(), scale)
        for n, scale in [((5, 2, 7), 2), ((1, 9, 3), 2), ((4, 4, 4), 3)]
    ]
    assert_as_uncompiled(model, calls)


def test_two_arguments_that_happen_to_have_the_same_sizes_stay_unrelated():
    model = Model(
        lambda self, q, k: (self.linear(q) @ k.mT).softmax(-1) @ k, linear=nn.Linear(4, 4)
    )
    lengths = [((8, 8), (8, 8)), ((3, 5), (7, 1))]
    assert_as_uncompiled(model, [tuple(Pad(size=8)(sequences(n)) for n in two) for two in lengths])


def test_a_net_that_needs_multiples_compiles_for_those_and_refuses_others():
    model = Net(lambda x: x + F.interpolate(F.max_pool2d(x, 4), scale_factor=4)).double()
    sizes = [[(8, 16), (12, 4)], [(4, 4), (16, 12)]]
    assert_as_uncompiled(model, [pad(images(own), size=16) for own in sizes])
    compiled = masked(model, compile=TRACED)
    compiled(pad(images(sizes[0]), size=16))
    with pytest.raises(UnsupportedOperation, match="add meets the sizes"):
        compiled(pad(images([(8, 8), (9, 8)]), size=16))


@pytest.mark.parametrize("first", [True, False], ids=["first", "later"])
@pytest.mark.parametrize(
    ("sizes", "error", "words"),
    [
        ([(9, 9), (9, 3)], UnsupportedOperation, "nothing left of sample 1"),
        ([(0, 9), (9, 9)], UnsupportedOperation, "sample 0 is empty"),
        ([(5, 5)], ValueError, "more than 1 value per channel"),
    ],
)
def test_a_batch_that_is_refused_uncompiled_is_refused_alike(sizes, error, words, first):
    model = nn.Sequential(nn.Conv2d(4, 4, 5), nn.BatchNorm2d(4)).double()
    compiled, bad = masked(model, compile=TRACED), pad(images(sizes), size=16)
    good = pad(images([(12, 9)] * len(sizes)), size=16)
    if not first:
        compiled(good)
    messages = []
    for wrapped in (compiled, masked(model)):
        with pytest.raises(error, match=words) as caught:
            wrapped(bad)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    compiled(good)  # with no warning, so the model hasn't been given up


def test_a_branch_on_a_size_holds_only_for_batches_that_take_it():
    model = Net(lambda x: x * 2 if x.shape[2] > 6 else -x).double()
    large, small = (pad(images(sizes), size=16) for sizes in ([(9, 9), (7, 4)], [(3, 9), (6, 4)]))
    with pytest.warns(UserWarning, match="take another way"):
        assert_as_uncompiled(model, [large, small, large])
    compiled = masked(model, compile=TRACED)
    compiled(large)
    with pytest.raises(UnsupportedOperation, match="needs one number"):
        compiled(pad(images([(9, 9), (3, 9)]), size=16))


def counting(self, x):
    self.steps += 1
    return x * self.steps


def remembering(self, x):
    self.past.append(1)
    return x * len(self.past)


def with_hook():
    model = Net(nn.Identity())
    model.conv.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


UNTRACEABLE = {
    "reads a tensor's values": lambda: Net(lambda x: x * x.mean((0, 1, 2, 3)).item()),
    "tolist": lambda: Net(lambda x: x * x.mean((1, 2, 3)).tolist()[0]),
    "aten.index.Tensor": lambda: Net(lambda x: x[x > 0].mean()),
    "pad runs one sample at a time": lambda: Net(nn.ReflectionPad2d(1)),
    "autograd.Function": lambda: Net(Swish.apply),
    "checkpoint": lambda: Net(lambda x: checkpoint(torch.sin, x, use_reentrant=False)),
    "hooks": with_hook,
    "Python's": lambda: Net(lambda x: x * random.random()),
    "NumPy's": lambda: Net(lambda x: x * np.random.rand()),
    "changes an attribute": lambda: Net(Model(counting, steps=0)),
    "attribute of a module": lambda: Net(Model(remembering, past=[])),
}


@pytest.mark.parametrize("reason", slow_except(UNTRACEABLE, "reads a tensor's values", "hooks"))
def test_a_model_that_cannot_be_traced_runs_uncompiled_with_one_warning(reason):
    model, data, results = UNTRACEABLE[reason]().double(), batches() + batches(1, 12), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for options in (TRACED, False):
            random.seed(0)
            np.random.seed(0)
            wrapped = masked(copy.deepcopy(model), compile=options)
            results.append([step(wrapped, batch) for batch in data])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    [message] = [str(warning.message) for warning in caught]
    assert message.startswith("masked(compile=True) runs Net uncompiled")
    assert reason in message


def test_an_object_that_could_change_unseen_is_not_frozen_into_a_graph():
    class Settings:
        scale = 1

    settings, [batch] = Settings(), batches(1)
    compiled = masked(Model(lambda self, x, settings: x * settings.scale), compile=TRACED)
    with pytest.warns(UserWarning, match="given a Settings"):
        first = compiled(batch, settings).data
    settings.scale = 2
    torch.testing.assert_close(compiled(batch, settings).data, 2 * first)


def test_a_module_that_runs_alone_and_a_recurrent_layer_are_not_compiled():
    rnn = Model(lambda self, x: self.rnn(x)[0], rnn=nn.GRU(4, 4, batch_first=True))
    batch = Pad()(sequences())
    for alone, reason in [((), "is recurrent"), ("rnn", "one sample at a time")]:
        with pytest.warns(UserWarning, match=reason):
            output = masked(rnn, alone=alone, compile=TRACED)(batch)
        torch.testing.assert_close(output.data, masked(rnn)(batch).data)


def test_ever_new_shapes_stop_being_compiled_and_the_warning_says_how_to_have_few(monkeypatch):
    monkeypatch.setattr(compiler, "MOST_GRAPHS", 2)
    backend, data = Backend(), [batches(1, size)[0] for size in (8, 9, 10, 11, 8)]
    with pytest.warns(UserWarning, match=r"BucketBatchSampler\(shapes=8\)"):
        assert_as_uncompiled(small_net(), data, {"backend": backend})
    assert (backend.graphs, backend.calls) == (2, 3)


@pytest.mark.filterwarnings("error:masked")
def test_a_global_hook_that_was_removed_does_not_stop_compiling():
    hook = nn.modules.module.register_module_forward_hook(lambda *_: None, with_kwargs=True)
    hook.remove()  # as check_invariance does
    model, samples = nn.Linear(4, 4).double(), sequences()
    together = masked(model, compile=TRACED)(Pad()(samples)).unbind()
    torch.testing.assert_close(together, [model(sample) for sample in samples])
