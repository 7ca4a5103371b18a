"""Cream's search: its board, its step against plain PyTorch, and runs through the command line."""

import copy
import os
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from safetrain.recipes.cream.board import Board, Entry
from safetrain.recipes.imagenet import demo
from support import components, fit, read_json, safetrain
from torch.nn import functional as F

from safetrain import InputError

SMALL = ("data.image_size=32", "data.batch_size=8", "model.num_classes=6")
EARLY = ("task.distillation_epoch=0", "task.meta_every=2", "optimizer.lr=0.01", "trainer.limit_val_batches=1")


def uniform_path(operation):
    return ((operation,),) * 5


def entry(operation, top1):
    return Entry(uniform_path(operation), top1, torch.zeros(()), torch.zeros(()))


@pytest.fixture(scope="module")
def textures(tmp_path_factory):
    root = tmp_path_factory.mktemp("textures")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "IMAGES_PER_CLASS", {"train": 12, "val": 2})
        demo.write_textures(root, 32)
    return root


class Recorder(Callback):
    """Keeps the last step's batch and student, the network before it, and what each optimizer was given."""

    def on_train_start(self, trainer, task):
        self.gradients = [[], []]
        for optimizer, seen in zip(trainer.optimizers, self.gradients):
            optimizer.register_step_pre_hook(lambda *_, seen=seen: seen.append(self.current_gradients(task)))

    def current_gradients(self, task):
        return {name: p.grad.clone() for name, p in task.network.named_parameters() if p.grad is not None}

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        batch["images"] = batch["images"].to(task.network.conv_stem.weight.dtype)
        self.images, self.labels = batch["images"], batch["labels"]
        self.student, self.board = task.sample_path(0, batch_idx), task.board
        self.before, self.rate = copy.deepcopy(task.network), trainer.optimizers[0].param_groups[0]["lr"]


def search(textures, folder, steps, *overrides, **options):
    seed_everything(0, verbose=False)
    task, data = components("cream_supernet", *SMALL, *EARLY, f"data.root={textures}", "demo=true", *overrides)
    task.output_dir, recorder = folder, Recorder()
    if "plugins" not in options:  # rehearsing three phases costs more than these few steps
        task.preflight_phases = list
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", max_epochs=-1, max_steps=steps, callbacks=recorder, **quiet, **options)
    trainer.fit(task, datamodule=data)
    return task, recorder


@pytest.fixture(scope="module")
def meta_step(textures, tmp_path_factory):
    """A float64 search whose last step has a meta update, with three paths on the board."""
    settings = ("task.meta_every=3", "task.sampling=uniform", "optimizer.lr=0.01")
    return search(textures, tmp_path_factory.mktemp("search"), 4, *settings, precision="64-true")


def plain_match(network, board, student):
    """The teacher and its weight, one probe at a time."""
    matches = []
    for entry in board.entries:
        difference = network(entry.images, student).softmax(1) - network(entry.images, entry.path).softmax(1)
        matches.append(network.meta_layer(difference.flatten()).item())
    return board.entries[np.argmax(matches)].path, 1 / (1 + np.exp(-max(matches)))


def soft_loss(network, images, student, teacher):
    targets = network(images, teacher).softmax(1).detach()
    return -(targets * network(images, student).log_softmax(1)).sum(1).mean()


def test_the_meta_gradient_matches_finite_differences(meta_step):
    _, step = meta_step

    def loss_after_a_real_lesson(nudge):
        network = copy.deepcopy(step.before)
        with torch.no_grad():
            network.meta_layer.weight += nudge[:-1]
            network.meta_layer.bias += nudge[-1]
            teacher, weight = plain_match(network, step.board, step.student)
        (weight * soft_loss(network, step.images[:4], step.student, teacher)).backward()
        torch.optim.SGD(network.parameters(), lr=step.rate).step()
        return F.cross_entropy(network(step.images[8:], step.student), step.labels[8:], label_smoothing=0.1).item()

    (given,) = step.gradients[1]
    assert list(given) == ["meta_layer.weight", "meta_layer.bias"]
    gradient = torch.cat([value.flatten() for value in given.values()])
    assert 1e-4 < gradient.norm() < 0.99  # neither vanished nor clipped
    for direction in torch.randn(2, 25, dtype=torch.float64, generator=torch.Generator().manual_seed(0)):
        slope = (loss_after_a_real_lesson(1e-6 * direction) - loss_after_a_real_lesson(-1e-6 * direction)) / 2e-6
        assert gradient @ direction == pytest.approx(slope, rel=1e-5)


def test_the_student_gets_the_gradient_of_the_mixed_loss(meta_step):
    task, step = meta_step
    network, images = copy.deepcopy(step.before), step.images[:8]
    network.meta_layer.load_state_dict(task.network.meta_layer.state_dict())  # the meta update comes first
    teacher, weight = plain_match(network, step.board, step.student)
    hard = F.cross_entropy(network(images, step.student), step.labels[:8], label_smoothing=0.1)
    ((weight * soft_loss(network, images, step.student, teacher) + (2 - weight) * hard) / 2).backward()
    expected = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    torch.testing.assert_close(step.gradients[0][-1], expected)


def test_a_step_changes_the_sampled_path_and_nothing_else(meta_step):
    task, step = meta_step
    assert len(step.board.entries) == 3 and step.student not in [entry.path for entry in step.board.entries]
    before, after = step.before.state_dict(), task.network.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    searched = {name.rsplit(".", name.count(".") - 3)[0] for name in changed if name.startswith("blocks")}
    assert searched == {f"blocks.{stage}.0.{choice}" for stage, (choice,) in enumerate([(0,), *step.student, (0,)])}
    assert after["bn1.num_batches_tracked"] == 4  # teachers and probes stay out of the running statistics


def test_both_rates_follow_the_students_steps(meta_step):
    task, step = meta_step
    assert step.rate == pytest.approx(0.01 * (1 - 3 / 4))
    assert task.trainer.optimizers[1].param_groups[0]["lr"] == pytest.approx(1e-4 * (1 - 3 / 4))


def test_the_file_and_the_exported_network_are_the_boards(meta_step):
    task, step = meta_step
    paths = read_json(task.output_dir / "best_paths.json")["paths"]
    scores = {}
    for entry in task.board.entries:
        guesses = copy.deepcopy(step.before)(step.images[:8], entry.path).argmax(1)
        scores[entry.path] = 100 * (guesses == step.labels[:8]).double().mean().item()
    assert {tuple(map(tuple, path["operations"])): path["top1"] for path in paths} == scores
    assert [path["top1"] for path in paths] == sorted(scores.values(), reverse=True)
    network, probes = copy.deepcopy(task.network), torch.cat([entry.images for entry in task.board.entries])
    for layer in network.modules():
        layer.momentum = 1.0
    network(probes, paths[0]["operations"])
    torch.testing.assert_close(task.exported()(step.images), network.eval()(step.images, paths[0]["operations"]))


@pytest.mark.slow
def test_fused_and_plain_sgd_agree_as_paths_change(textures, tmp_path):
    settings = [("optimizer.lr=0.001", f"optimizer.fused={fused}") for fused in (True, False)]
    fused, plain = (search(textures, tmp_path, 3, *each, precision="64-true")[0] for each in settings)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_reaches_every_weight_of_the_path(textures, tmp_path, precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0) if precision == "16-mixed" else None
    plugin = MixedPrecision(precision, "cpu", scaler)
    task, step = search(textures, tmp_path, 3, "optimizer.lr=0.001", plugins=plugin)
    assert list(step.gradients[0][-1]) == list(task.network.path_parameters(step.student))
    assert not torch.equal(step.before.meta_layer.bias, task.network.meta_layer.bias)
    assert not torch.equal(step.before.conv_stem.weight, task.network.conv_stem.weight)
    assert all(parameter.isfinite().all() for parameter in task.parameters())


@pytest.mark.parametrize(
    ("operation", "top1", "admitted"),
    [(4, 55.0, False), (4, 55.1, True), (0, 50.0, False), (0, 50.1, True), (3, 10.0, True)],
)
def test_a_full_board_wants_a_clear_gain_or_a_cheaper_path(operation, top1, admitted):
    board = Board(2, 5.0).adding(entry(2, 50.0))
    assert board.admits(uniform_path(4), 0.0)
    assert board.adding(entry(3, 70.0)).admits(uniform_path(operation), top1) is admitted


def test_the_board_drops_its_worst_and_holds_a_path_once():
    board = Board(2, 5.0).holding([entry(0, 40.0), entry(1, 60.0)]).adding(entry(2, 50.0)).adding(entry(1, 45.0))
    assert [(each.path[0][0], each.top1) for each in board.entries] == [(2, 50.0), (1, 45.0)]


@pytest.mark.parametrize(
    ("sampling", "odds"),
    [("priors", [0.05, 0.2, 0.05, 0.5, 0.05, 0.15]), ("uniform", [1 / 6] * 6), ("board", [1 / 11] * 5 + [6 / 11])],
)
def test_operations_are_drawn_at_their_odds(sampling, odds):
    task, _ = components("cream_supernet", *SMALL, f"task.sampling={sampling}")
    task.board = task.board.adding(entry(5, 50.0))
    counts = Counter(chain.from_iterable(chain(*task.sample_path(0, step)) for step in range(300)))
    assert [counts[operation] / 1500 for operation in range(6)] == pytest.approx(odds, abs=0.04)


def test_held_out_images_are_never_trained_on():
    _, data = components("cream_supernet", *SMALL)
    trained, held_out = [], set()
    for rank in range(2):
        for batch in data.arrange(range(320), rank, 2, np.random.default_rng(0)):
            (first, _), (last, _) = data.split({"images": batch, "labels": batch})
            trained += first.tolist()
            held_out |= set(last.tolist())
    assert len(held_out) == 16 and sorted([*trained, *held_out]) == list(range(320))


def test_a_batch_smaller_than_the_probe_is_refused(textures, tmp_path):
    with pytest.raises(InputError, match=r"data\.batch_size"):
        search(textures, tmp_path, 1, "data.batch_size=3")


class SaveEachRank(Callback):
    def on_train_end(self, trainer, task):
        state = {"weights": dict(task.named_parameters()), "board": task.board.state()}
        torch.save(state, task.output_dir / f"rank{trainer.global_rank}.pt")


@pytest.mark.slow
def test_two_ranks_stay_identical_through_meta_updates(tmp_path):
    callback = f"+trainer.callbacks={{each_rank:{{_target_:{Path(__file__).stem}.SaveEachRank}}}}"
    settings = (*SMALL, *EARLY, "trainer.devices=2", "trainer.accelerator=cpu", "trainer.max_steps=7", callback)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        metrics = fit("cream_supernet", tmp_path, *settings, cwd=Path(__file__).parent, timeout=240)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["weights"]["network.meta_layer.bias"] != 0 and len(first["board"]) > 1
    assert metrics["step"] == 7 and read_json(tmp_path / "findings.json")["findings"] == []


@pytest.mark.slow
def test_a_resumed_search_equals_an_unbroken_one_and_feeds_retraining(tmp_path):
    settings = (*SMALL, *EARLY, "trainer.max_epochs=2", "trainer.limit_train_batches=4")
    fit("cream_supernet", tmp_path / "whole", *settings)
    fit("cream_supernet", tmp_path / "parts", *settings, "trainer.max_steps=3")
    fit("cream_supernet", tmp_path / "parts", *settings, "--resume")
    whole, parts = (torch.load(tmp_path / run / "checkpoints" / "last.ckpt") for run in ("whole", "parts"))
    for key in ("state_dict", "board"):
        torch.testing.assert_close(whole[key], parts[key], rtol=0, atol=0)
    child = components("cream_retrain", f"child.best_paths={tmp_path / 'parts'}")[0].network
    kernels = [stage[0].conv_dw.kernel_size[0] for stage in child.blocks[1:6]]
    assert kernels == [3 + operation // 2 * 2 for (operation,) in whole["board"][0]["path"]]


@pytest.mark.slow
def test_the_preflight_names_the_reported_step(tmp_path):
    command = ("preflight", "--config-name", "cream_supernet", "--json", tmp_path / "findings.json")
    safetrain(*command, "as_reported=true", status=1)
    culprit = read_json(tmp_path / "findings.json")["findings"][0]["culprit"]
    assert "optimizer.step()  # overwrites" in Path(culprit["file"]).read_text().splitlines()[culprit["line"] - 1]


@pytest.mark.long
def test_the_search_demo_learns_with_distillation_and_meta_updates(tmp_path):
    metrics = fit("cream_supernet", tmp_path)
    assert metrics["val/top1"] >= 50 and {"train/distillation", "train/meta_loss"} < set(metrics)
    assert len(read_json(tmp_path / "best_paths.json")["paths"]) == 5
    assert read_json(tmp_path / "findings.json")["findings"] == []
