import re

import pytest
import torch

import collatekit
from collatekit.masking import table
from sparse_tuples.broken import six_records

from .helpers import EXAMPLES, ROOT

PAGES = sorted(page for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")])
GENERATED = "errors.md"  # its blocks are run by tests/recipes/test_errors.py
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
OPTIONAL_IMPORTS = "import peft", "import trl"  # blocks of transformers.md open with these


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def shrink_pretrained_models(monkeypatch):
    """The real tokenizers and kinds of model, but one narrow layer with random weights."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    narrow = {"hidden_size": 24, "num_hidden_layers": 1, "num_decoder_layers": 1}

    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilbert-base-uncased")
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")

    def small(factory, name, **settings):
        config = transformers.AutoConfig.from_pretrained(name, **settings)
        for part in [getattr(config, key) for key in config.sub_configs] or [config]:
            part.update(narrow)
        return factory.from_config(config)

    tasks = "SequenceClassification", "TokenClassification", "Seq2SeqLM", "CausalLM"
    for task in (*tasks, "ImageTextToText"):
        factory = getattr(transformers, f"AutoModelFor{task}")
        monkeypatch.setattr(factory, "from_pretrained", classmethod(small))


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text("utf-8")) and p.name != GENERATED],
    ids=name_of,
)
def test_the_python_blocks_run_and_their_assertions_hold(page, monkeypatch, tmp_path):
    monkeypatch.setattr(table, "HANDLERS", dict(table.HANDLERS))  # a page adds some
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(page.read_text("utf-8"))
    if page.name == "transformers.md":
        shrink_pretrained_models(monkeypatch)
        blocks = [block for block in blocks if not block.startswith(OPTIONAL_IMPORTS)]
    exec("\n".join(blocks), {"__name__": __name__})


@pytest.mark.parametrize("opening", OPTIONAL_IMPORTS)
def test_a_transformers_block_that_needs_another_package_runs(opening, monkeypatch, tmp_path):
    pytest.importorskip(opening.removeprefix("import "))
    monkeypatch.chdir(tmp_path)
    shrink_pretrained_models(monkeypatch)
    first, *others = BLOCK.findall((ROOT / "docs" / "transformers.md").read_text("utf-8"))
    [block] = [block for block in others if block.startswith(opening)]
    exec(first + block, {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ [` ]*(.*?)[` ]*$", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_tutorial_shows_what_its_blocks_print(capsys):
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    exec("\n".join(BLOCK.findall(page)), {})
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_examples_page_opens_with_a_fix_in_plain_torch(example):
    page = (ROOT / example / "README.md").read_text("utf-8")
    first = BLOCK.search(page)
    assert page.count("\n", 0, first.end()) < 35
    assert not re.search(f"collatekit|examplekit|{example}", first[1])


def test_the_sparse_pages_functions_take_the_questions_own_records():
    names, records = {}, six_records()
    exec("\n".join(BLOCK.findall((ROOT / "sparse_tuples" / "README.md").read_text("utf-8"))), names)
    assert names["collate"](records)[1].tolist() == [0, 5, 12, 20, 29, 38, 48]
    assert names["stack"](records[3:5])[0].tolist() == [record[0][2] for record in records[3:5]]


def before_and_after(example):
    page = (ROOT / example / "README.md").read_text("utf-8")
    lines = re.search(r"```diff\n(.*?)```", page, re.DOTALL)[1].splitlines()
    return ["\n".join(x[1:] for x in lines if x[:1] != other) for other in "+-"]


def test_the_translator_in_the_diff_has_the_same_loss_per_token_before_and_after():
    before, after = {}, {}
    for code, names in zip(before_and_after("seq2seq_translation"), (before, after), strict=True):
        torch.manual_seed(0)
        exec(code, names)
    first, second = (before["model"](**batch) for batch in before["loader"])
    torch.testing.assert_close(after["model"](**after["batch"]), (2 * first + 4 * second) / 6)


def test_the_net_in_the_diff_fails_before_and_is_exact_after():
    before, after = before_and_after("image_variable_size")
    with pytest.raises(TypeError, match="invalid combination of arguments"):
        exec(before, {})
    exec(after, names := {})
    net, collate, dataset = names["net"].eval(), names["collate"], names["dataset"]
    alone = torch.cat([net(sample["x"][None]) for sample in dataset])
    torch.testing.assert_close(names["masked_net"](collate(dataset)["x"]), alone)


def test_the_reference_names_everything_public():
    page = (ROOT / "docs" / "collatekit.md").read_text("utf-8")
    assert [name for name in collatekit.__all__ if f"`{name}`" not in page] == []
