import pytest

pytest.importorskip("transformers")

from recipes import speech


def test_an_attention_mask_leaves_wav2vec2_wrong_and_masked_makes_it_exact():
    clips = [clip.double() for clip in speech.make_clips()]
    differences = speech.differences(speech.make_model().double(), clips)
    assert differences["zero padding"] > 0.05
    assert differences["with an attention_mask"] > 0.05
    assert differences["masked(model)"] < 1e-9
