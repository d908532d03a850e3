"""Translate all of a loader's sentences, and score the result."""

from functools import partial
from typing import Any

from examplekit import predict
from examplekit.loop import Metrics
from examplekit.splits import Splits

from .beam import beam_search
from .data.readers import Pair
from .model import Translator
from .scores import closing_scores, score
from .strategies import to_inputs


def translated_ids(model: Translator, batch: dict[str, Any], beam: int = 1) -> list[list[int]]:
    """A `beam` of 1 is greedy."""
    source, lengths, _, _ = to_inputs(batch)
    if beam == 1:
        return model.translate(source, lengths)
    return beam_search(model, source, lengths, beam)


def translate(model: Translator, loader: Any, beam: int = 1) -> list[str]:
    """The translations of a loader's sentences, in the dataset's order."""
    ids = predict(model, loader, partial(translated_ids, beam=beam))
    return list(map(loader.dataset.vocabulary.decode, ids, loader.dataset.frame["English"]))


def evaluate(model: Translator, loader: Any, beam: int = 1) -> Metrics:
    return score(translate(model, loader, beam), loader.dataset.frame["Hinglish"])


def evaluate_finally(
    model: Translator, test: Any, splits: Splits[Pair]
) -> tuple[dict[str, Metrics], dict[str, float]]:
    """The rows of the closing table, and the share of each split that also is in training."""
    rows, overlap = closing_scores(translate(model, test), splits)
    with_beam = evaluate(model, test, beam=4)
    print(
        f"\n{overlap['test']:.1%} of the test and {overlap['validation']:.1%} of the validation "
        "sentences are in the training data too."
    )
    return {"test": rows["test"], "test_with_beam_4": with_beam} | rows, overlap
