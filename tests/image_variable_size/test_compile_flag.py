import numpy as np
import pytest
import torch

from examplekit.errors import UserError
from image_variable_size import fixed, predict, stock
from tests.collatekit.masking.helpers import UNet
from tests.helpers import flags, losses_of

from .test_data import save


class Small(UNet):
    def forward(self, x):
        return super().forward(x).mean((2, 3))[:, :2]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:masked")  # no quiet fall back to uncompiled
def test_a_compiled_run_makes_few_graphs_and_its_checkpoint_predicts(tmp_path, monkeypatch, capsys):
    graphs, rng = [], np.random.default_rng(0)
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graphs.append(graph) or graph)
    monkeypatch.setattr(stock.torchvision.models, "get_model", lambda *_, **__: Small("nearest"))
    files = [
        save(tmp_path / f"data/{i % 2}/{i}.npy", rng.random((*rng.integers(8, 24, 2), 3)))
        for i in range(30)
    ]
    options = "--data", tmp_path / "data", "--out", tmp_path / "run", "--batch-size", 4
    fixed.main(flags(*options, "--epochs", 3, "--model", "resnet18", "--compile", "--shapes", 2))
    assert 2 <= len(graphs) <= 4
    assert len(losses_of(tmp_path / "run")) == 3
    capsys.readouterr()
    predict.main(flags("--run", tmp_path / "run", *files[:3]))
    assert len(capsys.readouterr().out.split()) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("", "is for a stock net"),
        ("--model resnet18 --no-bucket", "few shapes"),
        ("--model resnet18 --strategy per-sample", "few shapes"),
        ("--model resnet18 --shapes 0", "--shapes"),
    ],
)
def test_flags_that_rule_out_compiling_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        fixed.main(["--compile", *options.split()])
