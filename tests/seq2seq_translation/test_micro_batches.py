from functools import partial

import pytest
import torch

from examplekit import UserError
from seq2seq_translation import fixed
from seq2seq_translation.model import Translator
from tests.helpers import checkpoint_of, flags, losses_of, metrics_of

MICRO = "--strategy", "micro-batch"


def test_micro_batches_train_as_random_batches_do_with_less_padding(tmp_path, monkeypatch):
    monkeypatch.setattr(fixed, "Translator", partial(Translator, size=8, dropout=0))
    monkeypatch.setattr(fixed, "evaluate", lambda *_: {"chrf": 0.0})
    monkeypatch.setattr(fixed, "evaluate_finally", lambda *_: ({"test": {"chrf": 0.0}}, {}))
    micro, random = tmp_path / "micro", tmp_path / "random"
    fixed.main(flags("--limit", 96, "--epochs", 1, "--out", micro, *MICRO, "--part-budget", 150))
    fixed.main(flags("--epochs", 2, "--out", micro, "--resume"))
    fixed.main(flags("--limit", 96, "--epochs", 2, "--out", random, "--no-bucket"))
    assert losses_of(micro) == pytest.approx(losses_of(random), rel=1e-6)
    states = [checkpoint_of(run)["training"]["optimizer"]["state"] for run in (micro, random)]
    torch.testing.assert_close(*states)  # the running means of the gradients
    assert metrics_of(micro)["padding_fraction"] < metrics_of(random)["padding_fraction"] / 2


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((*MICRO, "--budget", 100), "takes --batch-size and --part-budget"),
        (("--part-budget", 100), "needs --strategy micro-batch"),
        ((*MICRO, "--part-budget", 3), "Raise --part-budget"),
    ],
)
def test_flags_that_do_not_go_with_micro_batches_are_named(given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fixed.main(flags(*given, "--limit", 10, "--out", tmp_path))
