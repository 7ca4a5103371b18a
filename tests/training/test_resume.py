"""A stopped and resumed run equals an unbroken one, bit for bit."""

import csv
import json
import random
import shutil

import pytest
import torch
from omegaconf import OmegaConf
from support import read_json
from training.long_runs.launching import assert_same_run, differences, fit, load, send
from training.long_runs.toys import network

from safetrain.cli.compose import compose
from safetrain.cli.resume import changed_settings

LONG = pytest.mark.long
RECORD = "trainer.callbacks={_target_:toys.Record}"


def check_resume(folder, name, settings, stops, **launch):
    fit(folder, name, *settings, "output_dir=unbroken", **launch)
    for number, stop in enumerate(stops):
        fit(folder, name, *settings, "output_dir=broken", stop, *["--resume"] * (number > 0), status=143, **launch)
    fit(folder, name, *settings, "output_dir=broken", "--resume", **launch)
    assert_same_run(folder / "unbroken", folder / "broken")


def at(*steps):
    return [send("SIGTERM", step) for step in steps]


def logged(folder, column):
    rows = [
        row for log in folder.glob("logs/csv/*/metrics.csv") for row in csv.DictReader(log.read_text().splitlines())
    ]
    return {int(row["step"]): row[column] for row in rows if row.get(column)}


def seen(folder, rank):
    return [json.loads(line) for line in (folder / f"seen-{rank}").read_text().splitlines()]


@pytest.mark.slow
def test_stops_at_first_last_and_middle_batches_and_in_validation(tmp_path):
    stops = [*at(0, 4, 11, 12), send("SIGTERM", 24, during="validation"), *at(35)]
    check_resume(tmp_path, "toy", ["data.num_workers=1"], stops)
    for column in ("train/loss", "val/closeness"):
        assert logged(tmp_path / "broken", column) == logged(tmp_path / "unbroken", column) != {}
    assert (tmp_path / "broken/curves.png").read_bytes() == (tmp_path / "unbroken/curves.png").read_bytes()


@pytest.mark.slow
def test_accumulation_loss_scaling_and_validation_inside_an_epoch(tmp_path):
    settings = [
        "trainer.accumulate_grad_batches=5",
        "trainer.val_check_interval=7",
        "trainer.plugins={_target_:toys.fp16}",
    ]
    check_resume(tmp_path, "toy", settings, [*at(0), send("SIGTERM", 4, during="validation")])
    scalers = [value for value in load(tmp_path / "broken").values() if isinstance(value, dict) and "scale" in value]
    assert scalers[0]["scale"] == 4.0 * 2 ** (9 // 3)


OTHER_LOADERS = ["data.num_workers=1", "data.kind=private", "data.kind=stream", "data.kind=stateful"]


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["data.kind=shuffled", *(pytest.param(item, marks=LONG) for item in OTHER_LOADERS)])
def test_a_plain_module_with_its_own_loader(tmp_path, loader):
    check_resume(tmp_path, "own", [loader], at(2, 5, 9))
    checkpoint = load(tmp_path / "broken")
    assert checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] < 0.05
    assert checkpoint["hyper_parameters"] == {"home": "somewhere", "rate": 0.05}


@pytest.mark.slow
@pytest.mark.parametrize("manual", [pytest.param(False, marks=LONG), True])
def test_a_plain_module_on_two_ranks(tmp_path, manual):
    check_resume(tmp_path, "own", [f"task.manual={manual}"], at(2 if manual else 4), ranks=2)


@pytest.mark.slow
def test_three_ranks_add_their_gradients_in_the_same_order(tmp_path):
    check_resume(tmp_path, "toy", ["model.width=300", "trainer.max_epochs=2"], at(0, 4), ranks=3)


@pytest.mark.slow
def test_a_stop_waits_until_no_optimizer_is_accumulating(tmp_path):
    check_resume(tmp_path, "toy", ["task._target_=toys.TwoRates", "trainer.max_epochs=2"], at(0), ranks=3)


RECIPES = {
    "edgeai_mbv3lite": ["model=mbv3lite_small", "data.image_size=32", "data.eval_resize=36", "data.batch_size=4",
                        "data.augmentation.auto_augment=true", "data.augmentation.erasing=0.5"],
    "cream_supernet": ["data.batch_size=4"],
    "cream_retrain": ["data.batch_size=4"],
    "farl_lapa": ["data.batch_size=2"],
    "resa_culane": ["data.batch_size=2"],
    "scnn_culane": ["data.batch_size=2"],
    "htc_coco": ["data.batch_size=1"],
    "htc_cbv2_coco": ["data.batch_size=1"],
}  # fmt: skip
IN_CI = ("edgeai_mbv3lite", "cream_supernet")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in IN_CI else LONG) for name in RECIPES]
)
def test_each_recipe_on_two_ranks_with_workers(tmp_path, name):
    settings = ["data.num_workers=1", "trainer.max_steps=10", "trainer.limit_train_batches=4", *RECIPES[name]]
    settings += ["trainer.limit_val_batches=1", "trainer.accelerator=cpu"]
    stop = send("SIGTERM", random.Random(name).choice([4, 5, 6]), to="group")
    check_resume(tmp_path, name, settings, [stop], ranks=2)


@pytest.mark.slow
def test_batches_that_are_finished_ahead_on_the_device(tmp_path):
    settings = [*RECIPES["edgeai_mbv3lite"], "data.on_device=true", "trainer.limit_val_batches=1"]
    check_resume(
        tmp_path, "edgeai_mbv3lite", [*settings, "trainer.max_steps=6", "trainer.limit_train_batches=4"], at(1)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "steps"), [("toy", 5), pytest.param("toy", 12, marks=LONG), ("own", 6)])
def test_a_finished_run_can_be_made_longer(tmp_path, name, steps):
    fit(tmp_path, name, "trainer.max_steps=16", "output_dir=unbroken")
    fit(tmp_path, name, f"trainer.max_steps={steps}", "output_dir=longer")
    output = fit(tmp_path, name, "trainer.max_steps=16", "output_dir=longer", "--resume")
    assert f"trainer.max_steps was {steps} and is now 16" in output
    unbroken, longer = load(tmp_path / "unbroken"), load(tmp_path / "longer")
    for part in ("epoch", "global_step", "state_dict", "optimizer_states", "lr_schedulers"):
        assert differences(unbroken[part], longer[part]) == []


@pytest.mark.slow
def test_resuming_a_finished_run_changes_nothing(tmp_path):
    fit(tmp_path, "toy", "trainer.max_steps=5", "output_dir=run")
    shutil.copytree(tmp_path / "run", tmp_path / "before")
    fit(tmp_path, "toy", "trainer.max_steps=5", "output_dir=run", "--resume")
    assert_same_run(tmp_path / "before", tmp_path / "run")


@pytest.mark.slow
def test_fewer_ranks_keep_the_place_in_the_data_and_in_the_schedule(tmp_path):
    fit(tmp_path, "toy", "output_dir=unbroken", RECORD)
    unbroken = seen(tmp_path, 0)
    (tmp_path / "seen-0").unlink()
    fit(tmp_path, "toy", "output_dir=run", send("SIGTERM", 7), ranks=2, status=143)  # 2 of epoch 1's 6 batches
    shutil.copytree(tmp_path / "run", tmp_path / "same-total")

    output = fit(tmp_path, "toy", "output_dir=run", "--resume", RECORD)
    assert "had 2 rank(s) and now has 1, so it is no longer exact" in output and "0.5 times" in output
    assert [row[:3] for row in seen(tmp_path, 0)] == [row[:3] for row in unbroken[12 + 4 :]]

    output = fit(tmp_path, "toy", "output_dir=same-total", "data.batch_size=8", "--resume")
    assert "total batch" not in output and read_json(tmp_path / "same-total/metrics.json")["step"] == 18


@pytest.mark.slow
def test_ranks_draw_different_numbers_from_every_generator(tmp_path):
    fit(tmp_path, "toy", "trainer.max_steps=1", RECORD, ranks=2)
    assert all(first != second for first, second in zip(seen(tmp_path, 0)[0][3], seen(tmp_path, 1)[0][3]))


@pytest.mark.slow
def test_resume_alone_takes_the_newest_run_and_needs_no_pretrained_weights(tmp_path):
    assert "nothing to resume" in fit(tmp_path, "toy", "--resume", status=2)
    torch.save(network().state_dict(), tmp_path / "start.pt")
    for step in (1, 2):
        fit(tmp_path, "toy", "task.pretrained=start.pt", send("SIGTERM", step), status=143)
    (tmp_path / "start.pt").unlink()
    assert "at step 3" in fit(tmp_path, "toy", "task.pretrained=start.pt", "--resume")
    assert sorted(load(run)["global_step"] for run in (tmp_path / "runs/toy").iterdir()) == [2, 36]


@pytest.mark.slow
def test_changed_settings_and_changed_data_are_refused_but_moved_data_is_not(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(47):
        (tmp_path / "data" / str(number)).touch()
    fit(tmp_path, "toy", "output_dir=run", "data.root=data", send("SIGTERM", 2), status=143)
    before = {
        file: file.read_bytes() for file in (tmp_path / "run/checkpoints/last.ckpt", tmp_path / "run/config.yaml")
    }
    output = fit(tmp_path, "toy", "output_dir=run", "data.root=data", "seed=2", "--resume", status=2)
    assert "seed was 1, and is now 2" in output
    assert "already holds a run" in fit(tmp_path, "toy", "output_dir=run", "data.root=data", status=2)
    assert before == {file: file.read_bytes() for file in before}

    (tmp_path / "data/new").touch()
    output = fit(tmp_path, "toy", "output_dir=run", "data.root=data", "--resume", status=2)
    assert "now has 48 samples, and the run had 47" in output
    (tmp_path / "data/new").unlink()
    (tmp_path / "data").rename(tmp_path / "moved")
    fit(tmp_path, "toy", "data.root=moved", "--resume", "run/checkpoints/last.ckpt")
    assert load(tmp_path / "run")["global_step"] == 36


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["optimizer.lr=0.3"], ["optimizer.lr"]),
        (["task.label_smoothing=0.1", "trainer.precision=bf16-mixed"], ["task.label_smoothing", "trainer.precision"]),
        (["data.num_workers=3", "trainer.devices=2", "output_dir=x", "trainer.enable_progress_bar=false"], []),
    ],
)
def test_a_change_is_named_as_it_was_typed(overrides, named):
    before, now = (OmegaConf.to_container(compose("edgeai_mbv3lite", given)) for given in ([], overrides))
    assert sorted(changed_settings(before, now)) == named
