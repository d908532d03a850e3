"""Models of text and speech, and vision transformers, for the benchmarks of `masked`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from collatekit import Padded

WORDS, WIDTH, TAGS = 1000, 128, 17


class Tagger(nn.Module):
    takes = "tokens"

    def __init__(self, kind: Any = nn.LSTM) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(WORDS, WIDTH), nn.Linear(2 * WIDTH, TAGS)
        self.rnn = kind(WIDTH, WIDTH, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.output(self.rnn(self.embedding(ids))[0])

    def by_hand(self, batch: Padded) -> Tensor:
        x = self.embedding(batch.data)
        x = self.rnn(pack_padded_sequence(x, batch.lengths, True, enforce_sorted=False))[0]
        return self.output(pad_packed_sequence(x, True)[0]) * batch.mask[..., None]


class Encoder(nn.Module):
    takes = "tokens"

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.output = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, TAGS)
        self.positions = nn.Parameter(torch.randn(64, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 4)

    def forward(self, ids: Tensor) -> Tensor:
        return self.output(self.layers(self.embedding(ids) + self.positions[: ids.size(1)]))

    def by_hand(self, batch: Padded) -> Tensor:
        x, mask = self.embedding(batch.data) + self.positions[: batch.data.size(1)], batch.mask
        return self.output(self.layers(x, src_key_padding_mask=~mask)) * mask[..., None]


TORCH = {
    "BiLSTM": Tagger,
    "BiGRU": lambda: Tagger(nn.GRU),
    "BiRNN": lambda: Tagger(nn.RNN),
    "TransformerEncoder": Encoder,
}
TRANSFORMERS = {
    "tokens": "bert roberta distilbert albert electra deberta-v2 mpnet modernbert gpt2 gpt_neox "
    "opt llama mistral qwen3 gemma2 phi3 t5 bart",
    "audio": "wav2vec2 hubert wavlm data2vec-audio wav2vec2-conformer",
    "images": "vit deit dinov2 clip_vision_model siglip_vision_model segformer swin",
}


class HiddenStates(nn.Module):
    """One of transformers' models, two layers deep and narrow. It gets no attention_mask."""

    def __init__(self, kind: str) -> None:
        import transformers

        super().__init__()
        self.takes = next(takes for takes, names in TRANSFORMERS.items() if kind in names.split())
        small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        small |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "vocab_size": WORDS}
        small |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        options: dict[str, Any] = {
            "t5": small | {"num_layers": 2},
            "opt": small | {"word_embed_proj_dim": 32},
            "swin": {"embed_dim": 24, "depths": [2] * 2, "num_heads": [2] * 2},
            "segformer": {},
        }
        config = transformers.AutoConfig.for_model(kind, **options.get(kind, small))
        self.net = transformers.AutoModel.from_config(config)

    def forward(self, x: Tensor) -> Tensor:
        options: dict[str, Any] = {}
        if self.net.config.is_encoder_decoder:
            options["decoder_input_ids"] = x[:, 1:]
        if self.takes == "images" and self.net.config.model_type not in ("dinov2", "segformer"):
            options["interpolate_pos_encoding"] = True
        return self.net(x, **options).last_hidden_state


PRETRAINED = {
    "google-t5/t5-small": "sentences",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "sentences",
    "distilbert/distilgpt2": "sentences",
    "sentence-transformers/all-MiniLM-L6-v2": "sentences",
    "facebook/wav2vec2-base-960h": "audio",
    "facebook/dinov2-small": "images",
}


class Pretrained(HiddenStates):
    """The same, whole and with its published weights."""

    def __init__(self, name: str) -> None:
        import transformers

        nn.Module.__init__(self)
        self.takes, self.net = PRETRAINED[name], transformers.AutoModel.from_pretrained(name)
        if self.takes == "sentences":
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)


def build(library: str, name: str) -> nn.Module:
    return TORCH[name]() if library == "torch" else HiddenStates(name)  # type: ignore[operator]
