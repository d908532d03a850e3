"""A collate function that works is described and left alone. A broken one gets candidates."""

import sys
import tracemalloc

import pytest
import torch
from torch import ones, tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Sampler

from collatekit import Collate, Maybe, Pad, Padded, Stack, diagnose
from collatekit.doctor import reading

# In batches of two, 3 + 1 of the 8 + 6 positions are padding: 29%.
TOKENS = [tensor(ids) for ids in ([5], [5, 6, 7, 8], [9, 4, 9], [3, 2])]
TAGGED = [{"tokens": ids, "labels": ids % 2} for ids in TOKENS]
PHOTOS = [ones(3, 4, 4)] * 7 + [ones(1, 4, 4)]


def padded(rows, value=1, **options):
    return pad_sequence(rows, batch_first=True, padding_value=value, **options)


def pasted(code):
    names = {}
    exec(code, names)
    return names["collate_fn"]


def assert_left_alone(diagnosis):
    assert diagnosis.loader_works
    assert diagnosis.problems == diagnosis.candidates() == []
    for advice in ("Collate(", "Pad(", "Maybe", "No problems"):
        assert advice not in str(diagnosis)


def test_the_report_on_a_healthy_loader_is_two_lines():
    def collate(samples):
        return {"tokens": padded([sample["tokens"] for sample in samples])}

    diagnosis = diagnose(DataLoader(TAGGED, 2, collate_fn=collate))
    assert_left_alone(diagnosis)
    assert diagnosis.report(model_follows=True).splitlines() == [
        'Loader: 2 of 2 batches collate. Your collate pads "tokens" with 1; 29% of the positions '
        "are padding.",
        "Read all 4 samples. Not tried: workers, later epochs.",
    ]
    assert str(diagnosis).endswith("later epochs, the model.")


def sorts_in_place(rows):
    rows.sort(key=len, reverse=True)
    return padded(rows), tensor([len(row) for row in rows])


@pytest.mark.parametrize(
    ("collate", "words"),
    [
        (sorts_in_place, "pads item 0 with 1; 29%"),
        (pad_sequence, "pads the samples with 0; 29%"),
        (lambda rows: padded(rows, 50256, padding_side="left"), "on the left with 50256; 29%"),
        (lambda rows: {"x": padded(rows).float()[:, :3]}, 'pads "x" with 1; 25%'),
        (Pad(7), "pads the samples with 7; 29%"),
        (lambda rows: {"x": torch.cat(rows)}, 'The first holds "x" [5].'),
    ],
)
def test_the_padding_is_read_from_the_real_batch(collate, words):
    diagnosis = diagnose(DataLoader(TOKENS, 2, collate_fn=collate))
    assert_left_alone(diagnosis)
    assert words in diagnosis.tried


@pytest.mark.parametrize("value", [0, -100])
def test_labels_are_said_to_hold_what_they_hold(value):
    def collate(samples):
        labels = padded([sample.pop("labels") for sample in samples], value)
        return padded([sample["tokens"] for sample in samples]), labels

    diagnosis = diagnose(DataLoader([dict(x) for x in TAGGED], 2, collate_fn=collate))
    assert f'pads "tokens" with 1 and "labels" with {value};' in diagnosis.tried
    assert len(diagnosis.notes) == (value == 0)


def test_a_collate_that_tokenizes_is_left_alone():
    def collate(texts):
        return {"input_ids": padded([tensor(list(text.encode())) for text in texts])}

    diagnosis = diagnose(DataLoader(["a", "abc"], 2, collate_fn=collate))
    assert_left_alone(diagnosis)
    assert 'The first holds "input_ids" [2, 3].' in diagnosis.tried


def test_a_collate_that_joins_the_patches_of_some_samples_is_left_alone():
    def collate(samples):
        patches = [sample["pixel_values"] for sample in samples if "pixel_values" in sample]
        return {"ids": padded([x["ids"] for x in samples]), "pixel_values": torch.cat(patches)}

    samples = [{"ids": ids, "pixel_values": ones(4 * len(ids), 6)} for ids in TOKENS]
    del samples[2]["pixel_values"]
    diagnosis = diagnose(DataLoader(samples, 2, collate_fn=collate))
    assert_left_alone(diagnosis)
    assert "sample 2: the key 'pixel_values' is missing" in diagnosis.notes[0]


def test_a_collate_that_only_an_odd_sample_stops_is_not_replaced():
    diagnosis = diagnose(DataLoader(PHOTOS, 2))
    assert not diagnosis.loader_works
    assert diagnosis.problems[0].indices == [7]
    assert diagnosis.candidates() == []


def test_a_collate_is_not_replaced_for_its_samplers_fault():
    diagnosis = diagnose(DataLoader(TOKENS, 2, sampler=range(9), collate_fn=padded))
    assert "asks for sample 8" in str(diagnosis)
    assert diagnosis.candidates() == []


def test_an_odd_sample_that_no_chosen_batch_holds_is_tried_too():
    photos = [ones(3, 4, 4)] * 1000
    odd = reading.Reader(photos, 8, progress=False).indices()[3]
    photos[odd] = ones(1, 4, 4)
    diagnosis = diagnose(DataLoader(photos, 4), max_samples=8)
    assert "2 of 3 batches collate" in diagnosis.tried
    assert diagnosis.problems[0].indices == [odd]


def test_a_broken_loader_gets_the_plain_form_first():
    samples = [{"input_ids": ids, "labels": ids} for ids in TOKENS[:2]]
    diagnosis = diagnose(DataLoader(samples, 2))
    plain, with_padded = (pasted(code)(samples) for code in diagnosis.candidates())
    assert {key: value.tolist() for key, value in plain.items()} == {
        "input_ids": [[5, 0, 0, 0], [5, 6, 7, 8]],
        "attention_mask": [[True, False, False, False], [True] * 4],
        "labels": [[5, -100, -100, -100], [5, 6, 7, 8]],
    }
    assert isinstance(with_padded["labels"], Padded)
    assert "not through the model" in str(diagnosis)
    assert "add plain=True, masks={'input_ids': 'attention_mask'}." in str(diagnosis)
    assert "collate_fn" not in diagnosis.report(advice=False)


@pytest.mark.parametrize("keys", [("tokens", "labels"), ("input_ids", "attention_mask")])
def test_the_plain_form_adds_no_key_that_it_can_do_without(keys):
    samples = [dict.fromkeys(keys, ids) for ids in TOKENS]
    plain, _ = diagnose(DataLoader(samples, 2)).candidate_collates()
    assert tuple(plain(samples)) == keys


def test_the_code_for_a_loader_with_maybe_runs_when_pasted():
    samples = [{"ids": TOKENS[0], "age": 61}, {"ids": TOKENS[1]}]
    diagnosis = diagnose(DataLoader(samples, 2, collate_fn=Collate({"age": Maybe(Stack())})))
    batch = pasted(str(diagnosis).rpartition("use:\n")[2])(samples)
    assert batch["age"].lengths.tolist() == [1, 0]


class Numbers(Dataset):
    def __init__(self, size, bad=None):
        self.size, self.bad = size, bad

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if index == self.bad:
            sys.exit("bad file")
        return index


def test_sys_exit_in_a_sample_is_an_ordinary_failure():
    [problem] = diagnose(DataLoader(Numbers(8, bad=5), 2)).problems
    assert problem.indices == [5]
    assert "SystemExit: bad file" in problem.description


def test_the_hook_knows_each_index_before_it_is_fetched(monkeypatch):
    announced, fetched = [], []

    class Watched(Numbers):
        def __getitem__(self, index):
            fetched.append((announced[-1], index))
            return index

    monkeypatch.setattr(reading, "on_fetch", announced.append)
    diagnose(DataLoader(Watched(3), 2))
    assert fetched == [(0, 0), (1, 1), (2, 2)] * 2


@pytest.mark.parametrize("shuffle", [False, True])
def test_ten_million_samples_cost_no_more_than_those_that_are_read(shuffle):
    sizes = []
    loader = DataLoader(
        Numbers(10_000_003), 10, shuffle, collate_fn=lambda samples: sizes.append(len(samples))
    )
    tracemalloc.start()
    diagnosis = diagnose(loader, max_samples=30)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10_000_000  # a byte a sample, where a list of the indices takes 40
    assert sizes[-1] == 3
    assert diagnosis.problems == []
    assert "the other batches" in diagnosis.not_tried


def test_a_long_sampler_of_the_users_own_is_drawn_only_in_part():
    drawn = []

    class Own(Sampler):
        def __iter__(self):
            for index in range(10_000_000):
                drawn.append(index)
                yield index

    diagnosis = diagnose(DataLoader(Numbers(10_000_000), 10, sampler=Own()), max_samples=30)
    assert diagnosis.problems == []
    assert len(drawn) < 20_000


def test_a_rule_that_could_be_tried_on_no_sample_is_not_advised():
    diagnosis = diagnose([tensor([torch.nan] * n) for n in (1, 2)])
    assert diagnosis.candidates() == []
    assert "collate_fn" not in str(diagnosis)
