import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, Pad, Padded
from examplekit.errors import UserError
from examplekit.loop import Task, Training

LENGTHS = [1, 3, 2, 2]


def squares(model, rows):
    return model(rows).square().sum(), len(rows)


def whole(batch):
    return [batch.to_packed().values]


def training(loss=squares, pieces=whole, scores=(0.0,) * 9):
    torch.manual_seed(0)
    scores, samples = iter(scores), [torch.rand(n, 1) / 4 for n in LENGTHS]
    sampler = BucketBatchSampler(LENGTHS, batch_size=4)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=Pad())
    model = nn.Linear(1, 1, bias=False)
    task = Task(
        model, loader, loader, loss, lambda *_: {"s": next(scores)}, lambda b: {"x": b}, pieces
    )
    return Training(task, lr=1.0, seed=0, device=torch.device("cpu"))


@pytest.mark.parametrize("pieces", [whole, Padded.unbind])
def test_the_loss_is_the_mean_over_real_targets_however_the_batch_is_cut(pieces):
    run = training(pieces=pieces)
    expected = run.model(torch.cat(run.task.train.dataset)).square().mean()
    [gradient] = torch.autograd.grad(expected, run.model.weight)
    run.run_epoch("")
    assert run.progress.history[0]["train_loss"] == pytest.approx(expected.item())
    torch.testing.assert_close(run.model.weight.grad, gradient)
    assert (run.progress.real_positions, run.progress.all_positions) == (8, 12)


def test_the_best_epoch_is_picked_on_validation():
    run, weights = training(scores=[0.1, 0.7, 0.3]), []
    for _ in range(3):
        run.run_epoch("")
        weights.append(run.average.weight.item())
    assert run.progress.best_epoch == 2
    assert run.best_model().weight.item() == weights[1] != weights[2]


@pytest.mark.parametrize(
    ("loss", "count", "words"),
    [
        (lambda w: w * torch.nan, 1, "loss is nan in epoch 1"),
        (lambda w: (w - w.detach()).sqrt(), 1, "gradient of the loss is inf"),
        (lambda w: w * 0, 0, "no targets"),
    ],
)
def test_a_step_that_would_spoil_the_weights_stops_the_run(loss, count, words):
    run = training(lambda model, _: (loss(model.weight.sum()), count))
    before = run.model.weight.item()
    with pytest.raises(UserError, match=words):
        run.run_epoch("")
    assert run.model.weight.item() == before
