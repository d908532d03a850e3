import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, Pad, Padded
from examplekit import loop
from examplekit.errors import UserError
from examplekit.loop import Parts, Training

LENGTHS = [1, 3, 2, 2]


def squares(model, rows):
    return model(rows).square().sum(), len(rows)


def whole(batch):
    return [batch.to_packed().values]


def make_training(epochs, lr, device):
    model = nn.Linear(1, 1, bias=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    return Training(model, optimizer, epochs, 0, torch.device(device))


def make(epochs=1, batch_size=4, device="cpu"):
    torch.manual_seed(0)
    samples = [torch.rand(n, 1) / 4 for n in LENGTHS]
    sampler = BucketBatchSampler(LENGTHS, batch_size=batch_size)
    training = make_training(epochs, 1.0, device)
    return training, DataLoader(samples, batch_sampler=sampler, collate_fn=Pad())


def one_pass(training, loader, loss=squares, pieces=whole):
    for batch in training.batches(loader):
        totals, counts = zip(*(loss(training.model, piece) for piece in pieces(batch)), strict=True)
        for total in totals:
            total.backward()
        training.step(sum(totals), sum(counts))
        training.count_padding({"x": batch})


@pytest.mark.parametrize("pieces", [whole, Padded.unbind])
def test_the_loss_is_the_mean_over_real_targets_however_the_batch_is_cut(pieces):
    training, loader = make()
    expected = training.model(torch.cat(loader.dataset)).square().mean()
    [gradient] = torch.autograd.grad(expected, training.model.weight)
    training.model.weight.grad = torch.ones(1, 1)  # left over from an earlier step
    for _ in training.epochs():
        one_pass(training, loader, pieces=pieces)
        training.end_epoch({"score": 0.0})
    assert training.progress.history[0]["train_loss"] == pytest.approx(expected.item())
    torch.testing.assert_close(training.model.weight.grad, gradient)
    assert (training.progress.real_positions, training.progress.all_positions) == (8, 12)


def test_a_batch_in_parts_makes_one_update_with_the_whole_batchs_gradient():
    (whole_batch, loader), (in_parts, other) = make(), make()
    other.collate_fn = lambda samples: Parts([Pad()(samples[:1]), Pad()(samples[1:])])
    for training, batches in ((whole_batch, loader), (in_parts, other)):
        for _ in training.epochs():
            one_pass(training, batches)
            training.end_epoch({"score": 0.0})
    assert (in_parts.progress.steps, in_parts.progress.samples) == (1, 4)
    torch.testing.assert_close(in_parts.model.weight.grad, whole_batch.model.weight.grad)
    torch.testing.assert_close(in_parts.progress.history, whole_batch.progress.history)


def test_each_group_of_the_optimizer_warms_up_to_its_own_rate():
    model, (_, loader) = nn.Linear(1, 1), make()
    groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 3.0}]
    training = Training(model, torch.optim.SGD(groups), 2, 0, torch.device("cpu"))
    for _ in training.epochs():
        one_pass(training, loader)
        training.end_epoch({"score": 0.0})
    assert [group["lr"] for group in groups] == pytest.approx([0.02, 0.06])


def test_a_scheduler_that_would_have_no_effect_is_refused():
    training, loader = make()
    torch.optim.lr_scheduler.StepLR(training.optimizer, 1)
    for _ in training.epochs():
        with pytest.raises(UserError, match="scheduler would have no effect"):
            one_pass(training, loader)


@pytest.mark.parametrize("name", ["loss", "val_loss", "MAE"])
def test_a_first_score_that_would_pick_the_worst_epoch_is_refused(name):
    training, loader = make()
    for _ in training.epochs():
        one_pass(training, loader)
        with pytest.raises(UserError, match="higher is better"):
            training.end_epoch({name: 0.5})
        training.end_epoch({f"negative_{name}": -0.5})
    assert training.progress.best_epoch == 1


def test_the_best_epoch_is_picked_on_validation():
    (training, loader), weights = make(epochs=3), []
    for epoch in training.epochs():
        one_pass(training, loader)
        training.end_epoch({"score": [0.1, 0.7, 0.3][epoch]})
        weights.append(training.average.weight.item())
    assert training.progress.best_epoch == 2
    assert training.best_model().weight.item() == weights[1] != weights[2]


def test_losses_that_are_read_later_are_logged_as_those_read_at_once():
    results = []
    for steps_per_log in (1, 3):
        (training, loader), logged = make(epochs=2, batch_size=1), {}
        training.steps_per_log, training.after_step = steps_per_log, logged.__setitem__
        for _ in training.epochs():
            one_pass(training, loader)
            training.end_epoch({"score": 0.0})
        results.append((logged, training.progress.history))
    assert results[0] == results[1]
    assert list(logged) == list(range(1, 9))


def test_on_an_accelerator_steps_read_nothing_back_until_the_loss_is_logged(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")  # both would outlast the test
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda *args, **named: None)
    training, loader = make(batch_size=1, device="meta")
    for _ in training.epochs():
        with pytest.raises(NotImplementedError, match="meta tensor"):  # it has no values to read
            one_pass(training, loader)
    assert training.progress.steps == len(LENGTHS)


@pytest.mark.parametrize(
    ("loss", "count", "words"),
    [
        (lambda w: w * torch.nan, 1, "loss is nan in epoch 1"),
        (lambda w: (w - w.detach()).sqrt(), 1, "gradient of the loss is inf"),
        (lambda w: w * 0, 0, "no targets"),
    ],
)
def test_a_step_that_would_spoil_the_weights_stops_the_run(loss, count, words):
    training, loader = make()
    before = training.model.weight.item()
    for _ in training.epochs():
        with pytest.raises(UserError, match=words):
            one_pass(training, loader, lambda model, _: (loss(model.weight.sum()), count))
    assert training.model.weight.item() == before


def test_under_a_budget_every_sample_weighs_the_same():
    lengths = [1] * 8 + [8] * 8
    samples = [torch.full((n, 1), n / 16) for n in lengths]
    sampler = BucketBatchSampler(lengths, budget=8)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=Pad())
    training = make_training(1, 0.0, "cpu")
    gradients = []
    for _ in training.epochs():
        for batch in training.batches(loader):
            total = training.model(batch.data[:, 0]).sum()
            total.backward()
            training.step(total, len(batch))
            gradients.append(training.model.weight.grad.item())
    assert sum(gradients) / len(gradients) == pytest.approx((1 / 16 + 8 / 16) / 2)


@pytest.mark.parametrize("device", ["cpu", "mps", "cuda"])
def test_batches_move_without_blocking_on_cuda_only(monkeypatch, device):
    training, loader = make()
    training.device = torch.device(device)
    monkeypatch.setattr(loop, "to_device", lambda batch, device, non_blocking: non_blocking)
    for _ in training.epochs():
        assert list(training.batches(loader)) == [device == "cuda"]
