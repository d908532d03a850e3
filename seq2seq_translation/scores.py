"""Score translations, beside the baseline of copying the source."""

from collections.abc import Sequence

from sacrebleu.metrics import BLEU, CHRF

from examplekit.splits import Splits

from .data.readers import Pair
from .data.vocab import tokenise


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
