"""Checkpoint files and run folders survive crashes, full disks and mistakes."""

import os
import random
import resource
import shutil
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from support import read_json
from training.long_runs.launching import HERE, Job, assert_same_run, fit, load, send

from safetrain import InputError
from safetrain.cli.run_folder import LAST, LOCK, Run, choose_run
from safetrain.training.checkpoint_io import read_checkpoint, write_checkpoint

FORMAT_1 = HERE / "format-1.ckpt"
"""The toy config, stopped after 14 of its 36 steps. It is never written again: later versions must read it."""


def spoil(what, step):
    return f"trainer.callbacks={{_target_:toys.Spoil,what:{what},step:{step}}}"


def test_a_write_that_fails_halfway_leaves_the_earlier_file_and_no_litter(tmp_path):
    write_checkpoint({"weights": torch.ones(10)}, tmp_path / "last.ckpt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(InputError, match=r"last\.ckpt: File too large; the earlier one is unchanged"):
            write_checkpoint({"weights": torch.zeros(1_000_000)}, tmp_path / "last.ckpt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint(tmp_path / "last.ckpt")["weights"].sum() == 10
    assert [file.name for file in tmp_path.iterdir()] == ["last.ckpt"]


def test_the_whole_file_is_synced_before_it_takes_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, (tmp_path / "x").exists())))
    write_checkpoint({"weights": torch.ones(10)}, tmp_path / "x")
    assert synced[0] == ((tmp_path / "x").stat().st_size, False) and synced[1][1]


def test_values_become_plain_and_keep_their_meaning(tmp_path):
    weights = torch.nn.BatchNorm1d(2).state_dict()
    extras = [np.float64(0.1), Path("a"), OmegaConf.create({"a": [1]}), defaultdict(int, a=1), Counter([3, 3])]
    write_checkpoint({"state_dict": weights, "extras": extras}, tmp_path / "x")
    loaded = torch.load(tmp_path / "x", weights_only=True)
    assert loaded["extras"] == [0.1, "a", {"a": [1]}, {"a": 1}, {3: 2}] and type(loaded["extras"][4]) is Counter
    assert loaded["state_dict"]._metadata == weights._metadata
    with pytest.raises(InputError, match=r"checkpoint\['extras'\]\[0\] is a ndarray"):
        write_checkpoint({"extras": [np.ones(2)]}, tmp_path / "x")


@pytest.mark.parametrize("damage", ["empty", "cut", "one bit"])
def test_a_damaged_file_is_named(tmp_path, damage):
    content = bytearray(FORMAT_1.read_bytes())
    if damage == "one bit":
        content[content.index(read_checkpoint(FORMAT_1)["state_dict"]["network.0.weight"].numpy().tobytes())] ^= 1
    (tmp_path / "x.ckpt").write_bytes({"empty": b"", "cut": content[:-500]}.get(damage, content))
    with pytest.raises(InputError, match=r"x\.ckpt is damaged"):
        read_checkpoint(tmp_path / "x.ckpt")


def test_a_file_that_holds_an_object_is_refused_with_its_class(tmp_path):
    torch.save({"model": torch.nn.ReLU()}, tmp_path / "x")
    with pytest.raises(InputError, match=r"holds a torch\.nn\.modules\.activation\.ReLU"):
        read_checkpoint(tmp_path / "x")


def test_a_newer_format_is_refused(tmp_path):
    write_checkpoint({"safetrain": {"format": 2}}, tmp_path / "x")
    with pytest.raises(InputError, match="format 2, from a newer safetrain"):
        read_checkpoint(tmp_path / "x")


@pytest.mark.slow
def test_format_1_resumes_to_the_result_of_an_unbroken_run(tmp_path):
    assert "at step 14" in fit(tmp_path, "toy", "output_dir=resumed", "--resume", FORMAT_1)
    fit(tmp_path, "toy", "output_dir=unbroken")
    # Close, not equal: the file may come from another processor.
    torch.testing.assert_close(*(load(tmp_path / run)["state_dict"] for run in ("resumed", "unbroken")))


def test_a_folder_with_someone_elses_files_or_later_progress_is_never_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").touch()
    with pytest.raises(InputError, match="already holds a run"):
        choose_run("fit", "toy", "run")
    for name in (LOCK, LAST, "checkpoints/best.ckpt"):
        Path("run", name).touch()
    with pytest.raises(InputError, match=r"would replace run/checkpoints/last\.ckpt"):
        choose_run("fit", "toy", "run", "run/checkpoints/best.ckpt")
    assert choose_run("fit", "toy", None, "run/checkpoints/best.ckpt").folder.parent == Path("runs/toy")
    assert choose_run("fit", "toy", None, "run") == Run(tmp_path / "run", "run" / LAST)
    assert choose_run("validate", "toy", "run").folder == Path("run/validate")


@pytest.mark.slow
@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_fit_leaves_everything_in_a_folder_with_an_awkward_name(tmp_path, steps):
    name = "[bold]it's é, =1+1 [/x]"
    output = fit(tmp_path, "toy", f"output_dir={name}", f"trainer.max_steps={steps}", "trainer.max_epochs=-1")
    folder = tmp_path / name
    assert name in output and "v_num" not in output and "/-" not in output
    assert OmegaConf.load(folder / "config.yaml").output_dir == name
    assert read_json(folder / "findings.json")["findings"] == []
    metrics = read_json(folder / "metrics.json")
    assert metrics["step"] == load(folder)["global_step"] == steps
    assert load(folder, "best")["safetrain"]["score"] == metrics["val/closeness"]
    assert list(folder.glob("logs/csv/*/metrics.csv"))


@pytest.mark.slow
def test_a_worse_score_after_resuming_does_not_replace_the_best(tmp_path):
    fit(tmp_path, "toy", "output_dir=run", "trainer.max_steps=2")
    best = load(tmp_path / "run", "best")
    best["safetrain"]["score"] = 0.0  # a perfect one
    write_checkpoint(best, tmp_path / "run/checkpoints/best.ckpt")
    fit(tmp_path, "toy", "output_dir=run", "trainer.max_steps=4", "--resume")
    assert [load(tmp_path / "run", name)["global_step"] for name in ("best", "last")] == [2, 4]


@pytest.mark.slow
def test_a_full_disk_ends_every_rank_with_one_message_and_keeps_the_earlier_checkpoint(tmp_path):
    output = fit(tmp_path, "toy", "output_dir=run", spoil("disk", 8), ranks=2, status=2)
    assert output.count("No space left on device; the earlier one is unchanged") == 1 and "Traceback" not in output
    assert load(tmp_path / "run")["global_step"] == 6


@pytest.mark.slow
def test_weights_that_are_not_finite_replace_no_checkpoint(tmp_path):
    output = fit(tmp_path, "toy", "output_dir=run", spoil("weights", 14), status=1)
    assert "`averaged.0.bias` is not finite" in output
    assert [load(tmp_path / "run", name)["global_step"] for name in ("best", "last")] == [12, 12]


@pytest.mark.slow
def test_a_loss_that_stays_nan_reaches_no_checkpoint(tmp_path):
    output = fit(tmp_path, "toy", "output_dir=run", "task.nan_from=14", "checkpoint_minutes=0", status=1)
    (finding,) = read_json(tmp_path / "run/findings.json")["findings"]
    assert finding["code"] in output and load(tmp_path / "run")["global_step"] >= 14
    assert all(value.isfinite().all() for value in load(tmp_path / "run")["state_dict"].values())


@pytest.mark.slow
def test_what_cannot_be_saved_is_found_before_training_and_blocks_nothing(tmp_path):
    record = "trainer.callbacks={_target_:toys.Record}"
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").touch()
    assert "cannot write" in fit(tmp_path, "own", "output_dir=run", record, status=2)
    (tmp_path / "run/checkpoints").unlink()
    output = fit(tmp_path, "own", "output_dir=run", record, "task.unsaveable=true", status=2)
    assert "checkpoint['extras']['activation'] is a ReLU" in output and not (tmp_path / "seen-0").exists()
    fit(tmp_path, "own", "output_dir=run", "trainer.max_steps=1")
    fit(tmp_path, "own", "output_dir=run", "--checkpoint", "run/checkpoints/best.ckpt", verb="validate")
    assert read_json(tmp_path / "run/validate/metrics.json")["val/closeness"] < 0


@pytest.mark.slow
def test_a_corrupt_image_is_named_and_the_run_goes_on_once_it_is_mended(tmp_path):
    for name in ("train/a", "train/b", "val/a", "val/b"):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB", (40, 40)).save(tmp_path / name / "é 1.JPEG")
    (tmp_path / "val/b/é 1.JPEG").write_text("<html>404</html>")
    settings = ["model=mbv3lite_small", "data.root=.", "data.image_size=32", "data.num_workers=1", "output_dir=run"]
    output = fit(tmp_path, "edgeai_mbv3lite", *settings, "trainer.max_steps=1", status=2)
    assert "error: cannot read the image val/b/é 1.JPEG" in output
    assert "Traceback" not in output
    shutil.copy(tmp_path / "val/a/é 1.JPEG", tmp_path / "val/b")
    assert "at step 1" in fit(tmp_path, "edgeai_mbv3lite", *settings, "trainer.max_steps=1", "--resume")
    assert "val/top1" in read_json(tmp_path / "run/metrics.json")


@pytest.mark.slow
def test_a_folder_serves_one_run_at_a_time_and_is_free_once_that_is_killed(tmp_path):
    settings = ["output_dir=run", "checkpoint_minutes=0", "data.num_workers=1", "trainer.max_steps=5"]
    first = Job(tmp_path, "toy", *settings, spoil("pause", 4))
    try:
        first.wait_until((tmp_path / "paused").exists)
        assert "another run is using run" in fit(tmp_path, "toy", *settings, "--resume", status=2)
        first.ranks[0].kill()  # its loader worker lives on for some seconds
        assert "at step 3" in fit(tmp_path, "toy", *settings, "--resume")
    finally:
        first.kill()


@pytest.mark.parametrize("kills", [pytest.param(3, marks=pytest.mark.slow), pytest.param(50, marks=pytest.mark.long)])
def test_a_run_that_is_killed_at_random_moments_ends_as_an_unbroken_one(tmp_path, kills):
    settings = ["model.width=20000", "data.num_workers=1", "task.optimizer.lr=1e-6"]
    settings += ["trainer.max_epochs=-1", f"trainer.max_steps={100 + 6 * kills}"]
    fit(tmp_path, "toy", *settings, "output_dir=unbroken")
    fit(tmp_path, "toy", *settings, "output_dir=run", send("SIGTERM", 0), status=143)
    last, partial = tmp_path / "run" / LAST, tmp_path / "run/checkpoints/.last.ckpt.partial"
    generator, steps, during_a_save = random.Random(0), [1], 0
    for kill in range(kills):
        job = Job(tmp_path, "toy", *settings, "output_dir=run", "checkpoint_minutes=0", "--resume")
        for _ in range(2):  # a resumed run saves where it stands, and then after each step
            started, before = time.monotonic(), last.stat().st_mtime_ns
            job.wait_until(lambda before=before: last.stat().st_mtime_ns != before)
        time.sleep(generator.uniform(0, min(0.2, time.monotonic() - started)))
        if kill % 3 == 0:
            job.wait_until(partial.exists)
        job.kill()
        during_a_save += partial.exists()
        steps.append(read_checkpoint(last)["global_step"])
    print(f"{during_a_save} of {kills} kills came during a save; steps reached: {steps}")
    assert steps == sorted(set(steps)) and during_a_save >= kills // 10
    fit(tmp_path, "toy", *settings, "output_dir=run", "--resume")
    assert_same_run(tmp_path / "unbroken", tmp_path / "run")
    shutil.rmtree(tmp_path)
