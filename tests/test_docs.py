import importlib
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from tqdm import tqdm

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


def run_the_pages_commands(page):
    """An example's `sh` block, on tiny files of the names that it uses, and for one epoch."""
    for name in [f"photos/{n % 2}/{n}.png" for n in range(10)] + ["one.jpg", "two.png"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (9, 7, 3), dtype=torch.uint8).numpy()).save(name)
    rows = [f"Tee {n},chai {n}" for n in range(10)]
    Path("pairs.csv").write_text("\n".join(["German,Hindi", *rows]))
    Path("letter.txt").write_text("Tee 1\n")
    Path("sparse_tuples").mkdir()
    shutil.copy(ROOT / "sparse_tuples" / "six_records.txt", "sparse_tuples")

    for line in re.search(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)[1].splitlines():
        _, _, module, *words = shlex.split(line)
        if module.endswith(".fixed"):
            words += ["--epochs", "1"]
        importlib.import_module(module.replace(".data", ".data.__main__")).main(words)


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
    if page.parent.name in EXAMPLES:
        run_the_pages_commands(page)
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
    blocks = BLOCK.findall((ROOT / "sparse_tuples" / "README.md").read_text("utf-8"))
    exec("\n".join(blocks[:2]), names)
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


def test_the_net_in_the_diff_fails_without_its_new_lines():
    before, _ = before_and_after("image_variable_size")
    with pytest.raises(TypeError, match="invalid combination of arguments"):
        exec(before, {})


@pytest.mark.parametrize("way", ["plain torch", "masked"])
def test_the_images_page_drops_into_the_loop_of_the_question(way):
    page = (ROOT / "image_variable_size" / "README.md").read_text("utf-8")
    if way == "masked":
        exec(before_and_after("image_variable_size")[1], names := {})
        model, net = names["model"], names["net"]
    else:
        exec(BLOCK.search(page)[1], names := {})
        model = names["Net"]()

        def net(image):  # the same layers, with no mask
            return model.head(model.conv(image).relu().mean((2, 3)))

    dataset = [{"x": torch.rand(8 + n, 16 - n, 128) + n % 2, "y": n % 2} for n in range(8)]
    dataloader = torch.utils.data.DataLoader(dataset, 4, shuffle=True, collate_fn=names["collate"])
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.003), []
    for _ in range(30):
        for data in tqdm(dataloader, total=int(len(dataset) / dataloader.batch_size)):
            x, y = data
            x, y = x.to("cpu"), y.to("cpu")
            optimizer.zero_grad()
            out = model(x)
            loss = torch.nn.functional.cross_entropy(out, y)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert sum(losses[-4:]) < sum(losses[:4]) / 2

    model.eval()
    alone = torch.cat([net(sample["x"].permute(2, 1, 0)[None]) for sample in dataset])
    torch.testing.assert_close(model(names["collate"](dataset)[0]), alone)


def test_the_reference_names_everything_public():
    page = (ROOT / "docs" / "collatekit.md").read_text("utf-8")
    assert [name for name in collatekit.__all__ if f"`{name}`" not in page] == []
