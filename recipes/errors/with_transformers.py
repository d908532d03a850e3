"""Errors and silent faults in transformers. Each entry imports it, since it is optional."""

from typing import Any

import torch
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from collatekit import Collate, Pad
from collatekit.hf import PackedCollator

from .entry import Pair, entry, fails


@entry(
    "Unable to create tensor, you should probably activate truncation and/or padding",
    needs="transformers",
)
def ragged_labels_in_a_collator() -> None:
    """A field differs in length and was not padded. If it is `input_ids`, pass `padding=True`, as
    the message says. That doesn't help with `labels`, which a tokenizer and
    `DataCollatorWithPadding` never pad. For those, use `DataCollatorForTokenClassification` or
    `DataCollatorForSeq2Seq`. A field of strings gives this message too, so remove it before
    collating."""
    import transformers as tf

    tokenizer = tf.BertTokenizer(vocab={"[PAD]": 0, "[UNK]": 1, "a": 2, "b": 3})
    samples = [{"input_ids": [2, 3], "labels": [1, 0]}, {"input_ids": [3], "labels": [1]}]
    with fails():
        tf.DataCollatorWithPadding(tokenizer)(samples)
    batch = tf.DataCollatorForTokenClassification(tokenizer)(samples)
    assert batch["labels"].tolist() == [[1, 0], [1, -100]]
    # With collatekit
    rules = {"input_ids": Pad(tokenizer.pad_token_id), "labels": Pad(-100)}
    batch = Collate(rules, plain=True, masks={"input_ids": "attention_mask"})(samples)
    assert batch["labels"].tolist() == [[1, 0], [1, -100]]


@entry("Asking to pad but the tokenizer does not have a padding token", needs="transformers")
def no_pad_token() -> None:
    """GPT-2, Llama and many other decoders were trained without padding, so their tokenizers have
    no token for it. Use the end token, since the attention mask hides it anyway. Then don't find
    the padding in the labels by its value, or [the model never learns to
    stop](#the-model-never-learns-to-stop)."""
    import transformers as tf

    tokenizer = tf.GPT2Tokenizer(vocab={"a": 0, "b": 1, "<|endoftext|>": 2}, merges=[])
    texts = ["aba", "b"]
    with fails():
        tokenizer(texts, padding=True)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(texts, padding=True)
    assert batch["input_ids"] == [[0, 1, 0], [1, 2, 2]]
    assert batch["attention_mask"] == [[1, 1, 1], [1, 0, 0]]
    # With collatekit
    batch = Pad(tokenizer.eos_token_id)([tokenizer.encode(text) for text in texts])
    assert (batch.data.tolist(), batch.lengths.tolist()) == ([[0, 1, 0], [1, 2, 2]], [3, 1])


@entry("Cannot handle batch sizes > 1 if no padding token is defined", needs="transformers")
def classifier_without_pad_id() -> None:
    """A decoder classifies a text by its last token, which it finds as the last id that is not
    `config.pad_token_id`. Giving the tokenizer a pad token doesn't tell the model. Set the config's
    to the id that you pad with."""
    import transformers as tf

    model = tf.GPT2ForSequenceClassification(tf.GPT2Config(n_embd=12, n_layer=1)).eval()
    ids, mask = tensor([[5, 6, 7], [8, 0, 0]]), tensor([[1, 1, 1], [1, 0, 0]])
    with fails():
        model(ids, attention_mask=mask)
    model.config.pad_token_id = 0  # with a tokenizer: tokenizer.pad_token_id
    assert_close(model(ids, attention_mask=mask).logits[1], model(tensor([[8]])).logits[0])


@entry("right-padding was detected", needs="transformers")
def generating_after_padding() -> Pair:
    """This is only a warning, but the text is wrong. `generate` continues from the last column, and
    for a short prompt that column is padding. Pad on the left to generate, with
    `tokenizer(prompts, padding=True, padding_side="left")`. Keep padding on the right to train. The
    values are the tokens that follow the short prompt."""
    import transformers as tf

    config = tf.GPT2Config(n_embd=12, n_layer=1, tie_word_embeddings=False, pad_token_id=0)
    model = tf.GPT2LMHeadModel(config).eval()
    prompts = [tensor([5, 6, 7]), tensor([8])]

    def continued(ids: Any, mask: Any) -> Any:
        return model.generate(ids, attention_mask=mask.long(), max_new_tokens=4)[-1, -4:]

    on_the_right = pad_sequence(prompts, batch_first=True)
    wrong = continued(on_the_right, on_the_right != 0)
    on_the_left = pad_sequence(prompts, batch_first=True, padding_side="left")
    right = continued(on_the_left, on_the_left != 0)
    assert_close(right, continued(tensor([[8]]), tensor([[1]])))
    # With collatekit
    batch = Pad(side="left")(prompts)
    assert_close(continued(batch.data, batch.mask), continued(tensor([[8]]), tensor([[1]])))
    return wrong, right


@entry("Image features and image tokens do not match", needs="transformers")
def image_tokens_cut_off() -> None:
    """A vision-language model puts each feature of an image in the place of one image token, so the
    two counts must be equal. Here an image has 4 features, and truncation has cut one of its tokens
    off. Pad the batch without truncating it, and shorten only the text if it is too long.

    The counts also differ if the prompt went through the tokenizer and not the processor, which
    repeats the image token, or if the images were resized after the processor. Some releases
    multiply the features in this message by the hidden size."""
    import transformers as tf

    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision = tf.CLIPVisionConfig(**tiny, num_hidden_layers=2, image_size=4, patch_size=2)
    text = tf.LlamaConfig(**tiny, num_hidden_layers=1, vocab_size=10)
    config = tf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=9)
    model, images = tf.LlavaForConditionalGeneration(config).eval(), torch.randn(2, 3, 4, 4)
    prompts = [tensor([5, 6, 9, 9, 9, 9]), tensor([7, 9, 9, 9, 9])]
    with fails():
        model(torch.stack([prompt[:5] for prompt in prompts]), pixel_values=images)
    ids = pad_sequence(prompts, batch_first=True)
    logits = model(ids, pixel_values=images, attention_mask=ids != 0).logits
    assert_close(logits[1, :5], model(prompts[1][None], pixel_values=images[1:]).logits[0])
    # With collatekit
    batch = Pad()(prompts)  # it never cuts a sample
    logits = model(batch.data, pixel_values=images, attention_mask=batch.mask).logits
    assert_close(logits[1, :5], model(prompts[1][None], pixel_values=images[1:]).logits[0])


@entry("Whisper expects the mel input features to be of length 3000", needs="transformers")
def whisper_padded_to_the_longest() -> None:
    """Whisper's encoder takes exactly 30 seconds, which are 3000 frames, and this batch was padded
    only to its longest clip. Leave `padding` out, and the feature extractor pads each clip to 30
    seconds. It also cuts a longer clip, so split those first. Don't pad the features with zeros
    yourself: the features of silence are not zero."""
    import transformers as tf

    config = tf.WhisperConfig(d_model=6, encoder_layers=1, decoder_layers=1)
    encoder, extractor = tf.WhisperModel(config).eval().encoder, tf.WhisperFeatureExtractor()
    clips = [torch.randn(16000).numpy(), torch.randn(8000).numpy()]
    options = {"sampling_rate": 16000, "return_tensors": "pt"}
    with fails():
        encoder(extractor(clips, padding="longest", **options).input_features)
    together = encoder(extractor(clips, **options).input_features).last_hidden_state
    alone = encoder(extractor(clips[1], **options).input_features).last_hidden_state
    assert_close(together[1], alone[0], atol=1e-4, rtol=0)


@entry(symptom="A decoder classifier's prediction changes with the batch", needs="transformers")
def classifier_padded_with_another_id() -> Pair:
    """GPT-2, Llama and other decoders classify a text by its last token. They find it as the last
    id that is not `config.pad_token_id`, whatever the attention mask says. If the batch is padded
    with another id, they classify the padding. Pad with the model's own id."""
    import transformers as tf

    config = tf.GPT2Config(n_embd=12, n_layer=1, pad_token_id=49)
    model = tf.GPT2ForSequenceClassification(config).eval()
    samples, mask = [tensor([5, 6, 7]), tensor([8])], tensor([[1, 1, 1], [1, 0, 0]])
    wrong = model(pad_sequence(samples, batch_first=True), attention_mask=mask).logits[1]
    ids = pad_sequence(samples, batch_first=True, padding_value=config.pad_token_id)
    right = model(ids, attention_mask=mask).logits[1]
    assert_close(right, model(tensor([[8]])).logits[0])
    # With collatekit
    batch = Pad(config.pad_token_id)(samples)
    logits = model(batch.data, attention_mask=batch.mask).logits
    assert_close(logits[1], model(tensor([[8]])).logits[0])
    return wrong, right


@entry(symptom="DataCollatorWithFlattening lets documents see each other", needs="transformers")
def flattening_with_cache() -> Pair:
    """Without FlashAttention, transformers finds the documents from `position_ids`, but only if
    there is no cache. A model makes one by default, in your own loop too. Pass `use_cache=False`.
    Here: does the second document get what it gets alone?"""
    import transformers as tf

    model = tf.GPT2LMHeadModel(tf.GPT2Config(n_embd=12, n_layer=1)).eval()
    samples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    alone = model(tensor([[4, 5]])).logits
    batch = tf.DataCollatorWithFlattening()(samples)
    wrong = torch.allclose(model(**batch).logits[:, 3:], alone, atol=1e-5)
    right = torch.allclose(model(**batch, use_cache=False).logits[:, 3:], alone, atol=1e-5)
    assert right
    # With collatekit
    assert_close(model(**PackedCollator(model)(samples)).logits[:, 3:], alone)
    return wrong, right
