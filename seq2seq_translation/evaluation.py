"""Translate all of a loader's sentences, and score the result beside a copy of the source."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from examplekit import predict
from examplekit.loop import Metrics
from examplekit.splits import Splits

from .beam import beam_search
from .data.readers import Pair
from .data.vocab import tokenise
from .model import Translator


def translated_ids(model: Translator, batch: dict[str, Any], beam: int = 1) -> list[list[int]]:
    """A `beam` of 1 is greedy."""
    source, lengths = batch["input"], batch["input_lengths"]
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


def score(translations: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    # The model writes tokens, so both sides are split as it splits them.
    hypotheses, truth = (
        [" ".join(tokenise(x)) for x in side] for side in (translations, references)
    )
    return {
        "chrf": CHRF().corpus_score(hypotheses, [truth]).score,
        "bleu": BLEU(force=True).corpus_score(hypotheses, [truth]).score,  # force: tokenised
    }


def unseen_in_training(pairs: list[Pair], train: list[Pair]) -> list[int]:
    """The indices of the pairs whose source sentence isn't in `train`, case and spacing aside."""
    seen = {tuple(tokenise(source)) for source, _ in train}
    return [i for i, (source, _) in enumerate(pairs) if tuple(tokenise(source)) not in seen]


def closing_scores(
    translations: list[str], splits: Splits[Pair]
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    """The rows of the closing table, and the share of each split that also is in training."""
    sources, references = zip(*splits.test, strict=True)
    rows = {"test": score(translations, references), "baseline": score(sources, references)}
    unseen, overlap = [], {}
    for split, pairs in (("validation", splits.validation), ("test", splits.test)):
        unseen = unseen_in_training(pairs, splits.train)
        overlap[split] = 1 - len(unseen) / len(pairs)
    if unseen:
        rows["test_without_overlap"] = score(
            [translations[i] for i in unseen], [references[i] for i in unseen]
        )
    return rows, overlap
