"""The doctor's runs of a script leave the disk alone, stay in one process, and repeat."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import collatekit
from collatekit.doctor.disk import remove_new_files
from collatekit.doctor.launching import script_words

# What the doctor does in each child process.
START = """
import os, sys
from pathlib import Path
from collatekit.doctor import guards, launching, seeding

def stop(reason):
    print("stopped:", reason, flush=True)
    if os.environ.get("GO_ON"):  # so that one script can try many things
        raise InterruptedError
    os._exit(0)

guards.guard(Path("../doctor"), stop)
seeding.make_repeatable(Path("../seeds"))
launching.run_script(sys.argv[1:])
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def write(project, files):
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text).lstrip())


def contents(project):
    return {
        path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns)
        for path in project.rglob("*")
    }


def run(project, words=("train.py",), code=0, **variables):
    """What the script printed. Every run must leave the project as it was."""
    before = contents(project)
    library = str(Path(collatekit.__file__).parents[1])
    result = subprocess.run(
        [sys.executable, "-u", "-B", "-c", START, *words],
        cwd=project,
        env={**os.environ, "PYTHONPATH": library, **variables},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == code, result.stderr
    if code == 0:
        assert contents(project) == before
    return result.stdout


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ("train.py -u", "", "train.py -u"),
        ("python -u train.py --lr 1", "-u", "train.py --lr 1"),
        ("/opt/bin/python -W ignore -Xdev train.py", "-W ignore -Xdev", "train.py"),
        ("python3.11 -m pkg.train -m 1", "", "-m pkg.train -m 1"),
        ("-O -mtrain", "-O", "-m train"),
    ],
)
def test_a_command_splits_into_options_and_script(project, monkeypatch, command, options, words):
    write(project, {"train.py": ""})
    monkeypatch.chdir(project)
    assert script_words(command.split()) == (options.split(), words.split())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("torchrun --nproc-per-node 2 train.py", "torchrun starts processes"),
        ("python -m torch.distributed.run train.py", "torch.distributed.run starts processes"),
        ("accelerate launch train.py", "accelerate starts processes"),
        ("deepspeed train.py", "deepspeed starts processes"),
        ("bash train", "shell script"),
        ("./train.sh", "shell script"),
        ("python trian.py", "no file trian.py"),
        ("python -c pass", "names no script"),
        ("python -u", "names no script"),
    ],
)
def test_a_command_that_is_no_python_script_is_refused_with_the_fix(command, cause):
    with pytest.raises(ValueError, match=f"{cause}.*Fix: "):
        script_words(command.split())


def test_a_script_sees_its_own_writes_and_the_disk_stays_as_it_was(project, tmp_path):
    script = """
        import glob, io, logging, os, pickle, shutil, sys, tarfile, tempfile, warnings
        from pathlib import Path
        import numpy as np, torch

        class Net(torch.nn.Linear):
            pass

        assert __name__ == "__main__" and sys.argv[1:] == ["--lr", "1"]
        net = Net(2, 2)
        def is_net(other):
            return torch.equal(other.weight, net.weight)

        for folder in ("old", "new/run"):
            os.makedirs(folder, exist_ok=True)
            torch.save(net, f=Path(folder, "path.pt"))
            assert is_net(torch.load(f"{folder}/path.pt", weights_only=False, mmap=True))
            with open(f"{folder}/file.pt", "wb") as file:
                torch.save(net, file)
            assert is_net(torch.load(file.name, weights_only=False))
            with Path(folder, "pickle").open("wb") as file:
                pickle.dump(net, file)
            assert is_net(pickle.loads(Path(folder, "pickle").read_bytes()))
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                torch.save(net, file)
            os.replace(file.name, f"{folder}/replaced.pt")
            assert is_net(torch.load(f"{folder}/replaced.pt", weights_only=False))
            if hasattr(torch.jit, "save"):
                torch.jit.trace(net, torch.ones(2)).save(f"{folder}/traced.pt")
                assert is_net(torch.jit.load(f"{folder}/traced.pt"))
            np.save(f"{folder}/features.npy", [1, 2])
            assert np.load(f"{folder}/features.npy", mmap_mode="r").tolist() == [1, 2]
            np.savetxt(f"{folder}/scores.csv", [3, 4])
            assert np.loadtxt(fname=f"{folder}/scores.csv").tolist() == [3, 4]
            np.arange(2).tofile(f"{folder}/raw")
            assert np.fromfile(f"{folder}/raw", int).tolist() == [0, 1]
        os.rename("new", "renamed")
        try:
            io.FileIO("log", "w")
        except PermissionError as error:
            assert "couldn't undo this write to log" in str(error)

        logging.basicConfig(filename="log", format="%(message)s")
        logging.error("second")
        assert Path("log").read_text() == "first\\nsecond\\n" and os.path.getsize("log") == 13
        with tarfile.open("logs.tar", "w") as archive:
            archive.add("log")
        shutil.copy2("log", "link")
        assert Path("linked").read_text() == "first\\nsecond\\n"

        tokens = np.memmap("tokens")
        tokens[0] = 0
        tokens.flush()

        os.rename("best", "best.bak")
        assert not os.path.exists("best") and Path("best.bak").read_text() == "precious"
        assert glob.glob("best*") == ["best.bak"]
        open("best", "x").close()
        shutil.move("runs", "earlier")
        assert Path("earlier/1/model").read_text() == "precious" and not Path("runs").exists()
        shutil.rmtree("earlier")
        shutil.rmtree("old")
        os.mkdir("old")
        assert os.listdir("old") == []

        Path(os.environ["HF_HOME"], "hub", "download").write_text("kept")
        print("done")
        os._exit(0)
    """
    old = ["path.pt", "file.pt", "pickle", "replaced.pt", "traced.pt", "features.npy"]
    old += ["scores.csv", "raw"]
    old = [f"old/{name}" for name in old] + ["best", "runs/1/model", "logs.tar", "linked"]
    old += ["tokens"]
    write(project, {"train.py": script, "log": "first\n", **dict.fromkeys(old, "precious")})
    (project / "link").symlink_to("linked")
    (tmp_path / "hf/hub").mkdir(parents=True)
    assert run(project, ["train.py", "--lr", "1"], HF_HOME=str(tmp_path / "hf")) == "done\n"
    assert (tmp_path / "hf/hub/download").read_text() == "kept"


@pytest.mark.slow
def test_a_killed_run_loses_nothing_and_is_tidied_later(project, tmp_path):
    script = """
        import os, torch
        os.mkdir("out")
        os.mkdir("shared")
        torch.save(1, "out/model.pt")
        torch.save(1, "best.pt")
        os.kill(os.getpid(), 9)
    """
    write(project, {"train.py": script, "best.pt": "precious"})
    run(project, code=-9)
    write(project, {"shared/notes": "written by another program"})
    remove_new_files(tmp_path / "doctor")
    names = {path.name for path in contents(project)}
    assert names == {"train.py", "best.pt", "shared", "notes"}
    assert (project / "best.pt").read_text() == "precious"


def test_a_process_that_might_train_is_stopped_at_its_line(project):
    refused = [
        "torch.multiprocessing.spawn(print, nprocs=2)",
        "multiprocessing.Process(target=print).start()",
        "multiprocessing.get_context('spawn').Pool(1)",
        "os.fork()",
        "subprocess.run([sys.executable, 'other.py'])",
        "subprocess.run('cd . && ./other.py', shell=True)",
        "os.system('OMP_NUM_THREADS=1 python3 other.py')",
        "os.system('rm -rf runs')",
        "os.execv(sys.executable, ['python', 'other.py'])",
        "torch.distributed.init_process_group('gloo', 'file:///none', rank=0, world_size=2)",
    ]
    script = "import contextlib, multiprocessing, os, subprocess, sys, torch\n"
    script += "".join(f"with contextlib.suppress(InterruptedError): {line}\n" for line in refused)
    write(project, {"train.py": script})
    lines = re.findall(r"stopped: train.py:(\d+) .* Fix: ", run(project, GO_ON="1"))
    assert lines == [str(2 + index) for index in range(len(refused))]


def test_workers_and_a_forked_pool_run_until_they_train(project):
    script = """
        import multiprocessing, os, subprocess, torch

        def train(_):
            torch.save(1, "best.pt")
            torch.ones(1, requires_grad=True).backward()
            print("trained")

        print(subprocess.check_output(["echo", "train.py"], text=True), end="")
        print([int(x) for x in torch.utils.data.DataLoader([1, 2], num_workers=1)])
        print(os.environ["WANDB_MODE"], "WANDB_API_KEY" in os.environ)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.map(abs, [-1, -2]))
            pool.map(train, [0])
    """
    write(project, {"pkg/train.py": script, "best.pt": "precious"})
    output = run(project, ["-m", "pkg.train"], WANDB_MODE="online", WANDB_API_KEY="none")
    *printed, reason = output.splitlines()
    assert printed == ["train.py", "[1, 2]", "offline False", "[1, 2]"]
    assert reason.startswith("stopped: pkg/train.py:5 trains in a process of its own.")


def test_two_runs_draw_the_same_numbers_however_the_script_seeds(project):
    script = """
        import copy, json, os, pickle, random, sys, tempfile, time, uuid
        import numpy as np, torch
        from collatekit.doctor.seeding import reseed

        def draw(generator=None):
            return torch.rand(1, generator=generator).item()

        def draw_from_all():
            return [random.random(), np.random.rand(), draw()]

        def clock():
            return time.time_ns() % 2**32

        class Samples:
            def __getitem__(self, index):
                return np.random.default_rng(index).random()

        drawn = draw_from_all()
        drawn += [random.Random().random() for _ in range(2)]
        drawn += [np.random.default_rng().random(), np.random.RandomState().rand()]
        random.seed(), np.random.seed(), torch.seed()
        drawn += [*draw_from_all(), torch.Generator().seed()]
        random.seed(time.time()), np.random.seed(clock()), torch.manual_seed(clock())
        drawn += [*draw_from_all(), random.Random(clock()).random()]
        drawn += [np.random.default_rng(clock()).random(), np.random.RandomState(clock()).rand()]
        drawn += [draw(torch.Generator().manual_seed(clock()))]
        explicit = [draw(torch.Generator().manual_seed(7)), np.random.RandomState(7).rand()]

        assert isinstance(torch.default_generator, torch.Generator)
        for generator in (torch.Generator(), np.random.RandomState(), random.Random()):
            assert isinstance(pickle.loads(pickle.dumps(generator)), type(generator))
            copy.deepcopy(generator)
        reseed()
        first = draw_from_all()
        reseed()
        assert draw_from_all() == first
        names = [tempfile.mktemp(), str(uuid.uuid4())]
        print(json.dumps([drawn, explicit, Samples()[int(sys.argv[1])], names]))
    """
    write(project, {"train.py": script})
    first, second = (json.loads(run(project, ["train.py", index])) for index in "12")
    drawn, explicit, sample, names = second
    assert drawn == first[0]
    assert len(set(drawn)) == len(drawn)
    generator = torch.Generator().manual_seed(7)
    assert explicit == [torch.rand(1, generator=generator).item(), np.random.RandomState(7).rand()]
    assert sample == np.random.default_rng(2).random()
    assert not set(names) & set(first[3])


@pytest.mark.slow
def test_hugging_face_saves_leave_the_disk_as_it_was(project):
    for name in ("transformers", "accelerate", "datasets"):
        pytest.importorskip(name)
    script = """
        import os, accelerate, datasets, tokenizers, torch, transformers

        config = transformers.BertConfig(
            vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1
        )
        model = transformers.BertModel(config)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        for folder in ("old", "new"):
            model.save_pretrained(folder)
            loaded = transformers.BertModel.from_pretrained(folder)
            assert torch.equal(loaded.pooler.dense.weight, model.pooler.dense.weight)
            tokenizer.save_pretrained(folder)
            accelerator.save_state(folder)
        assert not os.path.exists("old/model-00001-of-00002.safetensors")

        def negate(row):
            open("new/config.json").close()
            return {"x": -row["x"]}

        data = datasets.Dataset.from_dict({"x": [1, 2]})
        data = data.map(negate, num_proc=2, cache_file_name="new/map.arrow")
        print(list(data["x"]))
    """
    old = ["model.safetensors", "model-00001-of-00002.safetensors", "config.json"]
    old += ["tokenizer.json", "optimizer.bin"]
    write(project, {"train.py": script, **{f"old/{name}": "{}" for name in old}})
    assert run(project).splitlines()[-1] == "[-1, -2]"


@pytest.mark.slow
def test_lightning_saves_nothing_and_its_ddp_is_stopped(project):
    pytest.importorskip("lightning")
    script = """
        import lightning, torch

        class Model(lightning.LightningModule):
            def validation_step(self, batch):
                self.log("loss", 1.0)

        loader = torch.utils.data.DataLoader([1.0])
        trainer = lightning.Trainer(accelerator="cpu")
        trainer.validate(Model(), loader)
        trainer.save_checkpoint("last.ckpt")
        trainer.save_checkpoint("new/last.ckpt")
        Model.load_from_checkpoint("last.ckpt")
        lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp").validate(Model(), loader)
    """
    write(project, {"train.py": script, "last.ckpt": "precious"})
    assert "stopped: train.py:13 starts python" in run(project)
