"""`check` and `run` on unchanged programs, through the command line."""

from textwrap import dedent

import pytest
from support import python, read_json, safetrain

from safetrain.cli.main import main
from safetrain.program.launch import TIMED_OUT, launch
from safetrain.program.mailbox import Orders

FAULT = "torch.ones(3, requires_grad=True).exp().add_(1).sum().backward()"
SURROUNDINGS = """
import sys, neighbour
print(__name__, __spec__ and __spec__.name, __file__, sys.argv, sys.path[0], "torch" in sys.modules)
raise SystemExit(7)
"""
RANKS = """
import os, sys, torch, torch.distributed as dist

def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x = torch.ones(3, requires_grad=True)
    x.exp().add_(1).sum().backward()
    if rank == 1:
        x.tanh().mul_(2).sum().backward()
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__" and "RANK" in os.environ:
    work(int(os.environ["RANK"]), sys.argv[1])
elif __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
"""


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(dedent(text).lstrip())
    return path


def check(folder, *arguments, status):
    done = safetrain("check", "--json", "findings.json", *arguments, cwd=folder, status=status)
    return done.stdout, read_json(folder / "findings.json")["findings"]


@pytest.mark.parametrize("program", [["my code/train.py"], ["-m", "package.train"]], ids=["script", "module"])
def test_a_program_sees_what_python_would_show_it(program, tmp_path):
    for name in ("my code/neighbour.py", "neighbour.py"):
        write(tmp_path / name, "")
    for name in ("my code/train.py", "package/train.py"):
        write(tmp_path / name, SURROUNDINGS)
    command = [*program, "--steps", "a b", "-m", "--", "--help"]
    assert safetrain("run", *command, cwd=tmp_path, status=7).stdout == python(*command, cwd=tmp_path, status=7).stdout


def test_a_failing_program_shows_its_own_traceback(tmp_path):
    train = write(tmp_path / "train.py", "def load():\n    raise KeyError('mine')\nload()\n")
    output, findings = check(tmp_path, train, status=2)
    assert output.startswith(python(train, status=1).stdout) and "could not check" in output
    assert findings == []


@pytest.mark.parametrize("verb", ["check", "fix"])
def test_no_backward_is_not_a_clean_result(verb, tmp_path):
    assert "no backward" in safetrain(verb, write(tmp_path / "train.py", "pass\n"), status=2).stdout


def test_run_passes_on_death_by_a_signal(tmp_path):
    safetrain("run", write(tmp_path / "train.py", "import signal\nsignal.raise_signal(15)\n"), status=143)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "missing.py"], "there is no script missing.py"),
        (["run", "torchrun", "train.py"], "-m torch.distributed.run"),
        (["fix", "--ignore", "ST1O1", __file__], "did you mean `ST101`"),
        (["check", "--json", "no/folder/findings.json", __file__], "--json cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_steps_ignore_and_the_comment_give_a_clean_exit(tmp_path):
    write(
        tmp_path / "train.py",
        """
        import torch
        w = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=0.1)
        while True:
            print("a step")
            w.exp().add_(1).sum().backward()  # safetrain: ignore[ST101]
            optimizer.step()
        """,
    )
    output, findings = check(tmp_path, "--steps", "3", "--ignore", "ST301", "train.py", status=0)
    assert output.count("a step") == 3 and findings == []


@pytest.mark.slow
def test_a_fault_in_a_library_is_blamed_there_though_the_program_then_crashes(tmp_path, monkeypatch):
    library = write(tmp_path / "site-packages/blocks.py", "def gate(x):\n    y = x.sigmoid()\n    y *= 2\n    return y")
    monkeypatch.setenv("PYTHONPATH", str(library.parent))
    train = write(
        tmp_path / "train.py",
        "import torch, blocks\nblocks.gate(torch.ones(3, requires_grad=True))[0].backward()\n1 / 0",
    )
    output, (finding,) = check(tmp_path, "train.py", status=1)
    culprit, caller = finding["culprit"], finding["culprit"]["called_from"]
    assert (culprit["file"], culprit["line"], caller["file"], caller["line"]) == (str(library), 3, str(train), 2)
    assert all(text in output for text in ("ZeroDivisionError", "train.py:2", "3 +     y = y * 2"))


@pytest.mark.slow
def test_run_repairs_and_says_so_once(tmp_path):
    train = write(tmp_path / "train.py", f"import torch\nfor _ in range(3):\n    {FAULT}\nraise SystemExit(5)\n")
    assert safetrain("run", train, status=5).stdout.count("repaired[ST101]") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "launcher",
    [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]],
    ids=["spawn", "torchrun"],
)
def test_findings_are_merged_over_ranks(launcher, tmp_path):
    _, findings = check(tmp_path, *launcher, write(tmp_path / "train.py", RANKS), tmp_path / "store", status=1)
    assert [(finding["culprit"]["line"], finding["ranks"]) for finding in findings] == [(6, [0, 1]), (8, [1])]


@pytest.mark.slow
def test_lightning_relaunches_its_other_rank_under_the_guard(tmp_path):
    write(
        tmp_path / "train.py",
        """
        import lightning, torch

        class Model(lightning.LightningModule):
            def training_step(self, batch):
                return self.layer(batch).exp().add_(1).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        model = Model()
        model.layer = torch.nn.Linear(2, 1)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=2, barebones=True)
        trainer.fit(model, torch.utils.data.DataLoader(torch.ones(8, 2)))
        """,
    )
    output, findings = check(tmp_path, "train.py", status=1)
    assert [(finding["culprit"]["line"], finding["ranks"]) for finding in findings] == [(5, [0, 1])]
    assert "exited with status" not in output


@pytest.mark.slow
def test_the_fixture_fails_only_the_test_with_a_finding(tmp_path):
    write(
        tmp_path / "test_model.py",
        f"""
        import pytest, torch

        def test_faulty(safetrain_guard):
            {FAULT}

        def test_correct(safetrain_guard):
            torch.ones(3, requires_grad=True).exp().sum().backward()

        def test_unguarded():
            with pytest.raises(RuntimeError, match="inplace"):
                {FAULT}
        """,
    )
    output = python("-m", "pytest", "-q", cwd=tmp_path, status=1).stdout
    assert all(text in output for text in ("1 failed, 2 passed", "error[ST101]", "test_model.py:4"))


def test_a_program_that_never_ends_is_stopped_at_the_limit():
    outcome = launch(["-c", "import signal; signal.pause()"], Orders(diagnose=True), timeout=0.1)
    assert (outcome.status, outcome.failed) == (TIMED_OUT, True)


@pytest.mark.slow
def test_a_program_that_differentiates_only_with_torch_func_counts_as_checked(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nprint(torch.func.grad(lambda x: x.sin().mul_(2))(torch.zeros(())))"
    )
    assert "tensor(2.)" in safetrain("check", "train.py", cwd=tmp_path).stdout
