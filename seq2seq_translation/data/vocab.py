"""Split text in any script into words, and number them."""

import unicodedata
from collections import Counter
from collections.abc import Iterable

import regex

from ..model import END, START, UNKNOWN

MAX_WORDS = 30_000
# A sentence's unknown words are numbered in order, so that the model can tell them apart and copy
# them. Any beyond these are plain <unk>.
PLACEHOLDERS = 32
FIRST_WORD = UNKNOWN + 1 + PLACEHOLDERS

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
# Unlike re's, this \w takes in vowel signs and joiners, so Devanagari words stay whole.
_LETTERS = rf"[\w--{_UNSPACED}]+"
# At a flag, \X counts back over all flags before it, so a row of them takes quadratic time.
_FLAG = r"\p{Regional_Indicator}{1,2}[\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}]*"
_TOKEN = regex.compile(
    rf"{_LETTERS}(?:(?:'|(?<=\d)[.,](?=\d)){_LETTERS})*|{_FLAG}|(?=\S)\X", flags=regex.VERSION1
)


def normalise(text: str) -> str:
    return unicodedata.normalize("NFC", text).lower().replace("’", "'")


def tokenise(text: str) -> list[str]:
    """Lower-cased words and punctuation. Scripts without spaces are split into characters."""
    return _TOKEN.findall(normalise(text))


class Vocabulary:
    """One vocabulary for both languages, so that a source word can be copied."""

    first_word = FIRST_WORD

    def __init__(self, words: list[str]) -> None:
        self.words = words
        self.ids = {word: index for index, word in enumerate(words, FIRST_WORD)}

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, str]]) -> "Vocabulary":
        """The words in two pairs or more. The rest stay unknown, to teach the model to copy."""
        counts = Counter(word for pair in pairs for word in set(tokenise(" ".join(pair))))
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        return cls([word for word in ranked[:MAX_WORDS] if counts[word] > 1])

    def __len__(self) -> int:
        return FIRST_WORD + len(self.words)

    def encode(self, source: str, target: str = "") -> tuple[list[int], list[int]]:
        """The ids of both sentences. The source ends with END, so it is never empty."""
        unknown = self._placeholders(source)

        def ids(text: str) -> list[int]:
            return [self.ids.get(word) or unknown.get(word, UNKNOWN) for word in tokenise(text)]

        return [*ids(source), END], [START, *ids(target), END]

    def decode(self, ids: list[int], source: str) -> str:
        copied = {index: word for word, index in self._placeholders(source).items()}
        return " ".join(
            self.words[index - FIRST_WORD] if index >= FIRST_WORD else copied.get(index, "<unk>")
            for index in ids
        )

    def _placeholders(self, source: str) -> dict[str, int]:
        unknown = dict.fromkeys(word for word in tokenise(source) if word not in self.ids)
        return dict(zip(unknown, range(UNKNOWN + 1, FIRST_WORD), strict=False))
