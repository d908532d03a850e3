"""Tiny transformers models with random weights, and synthetic samples."""

import pytest
import torch

from collatekit import Collate, Pad
from collatekit.hf import TokenBudget

transformers = pytest.importorskip("transformers")

SMALL = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
LENGTHS = [3, 9, 2, 12, 5, 3, 7, 2, 4, 11, 3, 6, 2]
MASKS = {"input_ids": "attention_mask"}
PAD_IDS = Collate({"input_ids": Pad()}, plain=True, masks=MASKS)
PAD_BOTH = Collate({"input_ids": Pad(), "labels": Pad(-100)}, plain=True, masks=MASKS)
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "hidden_dropout_prob"], 0.0)
NO_DROPOUT["attention_probs_dropout_prob"] = 0.0
T5 = {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
QUIET = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}


def import_trl():
    """Its trainers report to the hub, unless conftest.py has turned that off in time."""
    from huggingface_hub import constants

    assert constants.HF_HUB_DISABLE_TELEMETRY
    return pytest.importorskip("trl")


def tiny(kind, task="CausalLM", attention=None, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SMALL | settings)
    factory = getattr(transformers, f"AutoModelFor{task}")
    return factory.from_config(config, attn_implementation=attention).eval()


def pretrained(name, task, **settings):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        factory = getattr(transformers, f"AutoModelFor{task}")
        return factory.from_pretrained(name, **{"dtype": torch.float32} | settings), tokenizer
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")


def samples_with(labels):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(2, 30, (n,), generator=generator).tolist() for n in LENGTHS]
    return [{"input_ids": row} | ({"labels": labels(row)} if labels else {}) for row in rows]


def hide_prompt(row):
    return [-100] * (len(row) // 3) + row[len(row) // 3 :]


@torch.no_grad()
def alone(model, sample):
    return model(**{key: torch.tensor([value]) for key, value in sample.items()})


def make_trainer(model, collate, folder, budget=24, base="", settings=None, **options):
    pytest.importorskip("accelerate")
    arguments = getattr(transformers, f"{base}TrainingArguments")(
        folder, **QUIET | (settings or {})
    )
    cls = type(
        "Budgeted", (TokenBudget, getattr(transformers, f"{base}Trainer")), {"budget": budget}
    )
    return cls(model, arguments, data_collator=collate, **options)
