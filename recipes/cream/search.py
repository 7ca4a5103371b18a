"""The search: each step trains one path, taught by the path on the board that the meta layer matches with it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F
from torch.optim import SGD, Optimizer
from torch.optim.swa_utils import update_bn

from safetrain import InputError, Phase

from ..imagenet.task import Classification
from . import reported
from .architectures import BEST_PATHS, write_best_paths
from .board import Board, Entry
from .data import SearchData
from .network import SuperNet, decay_groups
from .space import OPERATIONS, Operations

OPERATION_PRIORS = (0.05, 0.2, 0.05, 0.5, 0.05, 0.15)
PUBLISHED_EPOCHS = 120


def _top1(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean() * 100


class Search(Classification):
    """Evaluation and export use the board's best path. All ranks draw the same paths and hold the same board."""

    network: SuperNet
    data: SearchData

    def __init__(
        self,
        *,
        network: SuperNet,
        optimizer: Callable[..., Optimizer],
        schedule: Callable[[int, int, int], float],
        seed: int = 0,
        sampling: Literal["priors", "uniform", "board"] = "priors",
        teacher: Literal["meta", "top1"] = "meta",
        distillation_epoch: int = 21,
        board_size: int = 10,
        accuracy_gap: float = 5.0,
        meta_every: int = 200,
        meta_lr: float = 1e-4,
        label_smoothing: float = 0.1,
        channels_last: bool = True,
        demo: bool = False,
        as_reported: bool = False,
    ) -> None:
        super().__init__(
            network=network,
            optimizer=optimizer,
            schedule=schedule,
            label_smoothing=label_smoothing,
            channels_last=channels_last,
        )
        if min(board_size, meta_every) < 1:
            raise InputError("task.board_size and task.meta_every must each be at least 1")
        self.automatic_optimization = False
        self.as_reported = self.find_unused_parameters = as_reported
        self.seed, self.sampling, self.teacher, self.demo = seed, sampling, teacher, demo
        self.distillation_epoch, self.meta_every, self.meta_lr = distillation_epoch, meta_every, meta_lr
        self.board = Board(board_size, accuracy_gap)

    @property
    def optimizer_pair(self) -> Any:
        """The supernet's optimizer and the meta layer's."""
        return self.optimizers()

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        (images, labels), held_out = self.data.split(batch)
        probe = images[: self.network.probe_size]
        student = self.sample_path(self.current_epoch, batch_idx)
        last_batch = self.trainer.num_training_batches - 1
        # An epoch shorter than `meta_every` has its meta update at its end.
        meta_due = batch_idx == last_batch < self.meta_every or (batch_idx > 0 and batch_idx % self.meta_every == 0)
        if self.board.entries and (meta_due or batch_idx == last_batch):
            self._rescore_board(images, labels)
        if self.board.entries and meta_due and self.teacher == "meta":
            update = reported.update_meta_layer if self.as_reported else Search.update_meta_layer
            update(self, student, probe, *held_out)

        logits = self.network(images, student)
        loss = self.hard_loss(logits, labels)
        if self.board.entries:
            with torch.no_grad():
                teacher, weight = self.match_teacher(student)
            distillation = F.cross_entropy(logits, self.probabilities(images, teacher))
            self.log_dict({"train/cross_entropy": loss, "train/distillation": distillation, "train/match": weight})
            loss = (weight * distillation + (2 - weight) * loss) / 2
        self.log("train/loss", loss, prog_bar=True)
        if self.as_reported:
            reported.update_student(self, loss)
        else:
            self.safe_update(loss, self.optimizer_pair[0])

        if self._ranking_has_begun():
            top1 = self.trainer.strategy.reduce(_top1(logits, labels)).item()
            if self.board.admits(student, top1):
                self.board = self.board.adding(self._entry(student, top1, probe))

    def sample_path(self, *position: int) -> Operations:
        """A function of the seed and `position`, so that ranks agree and a resumed run draws what it would have."""
        odds = np.array(OPERATION_PRIORS) if self.sampling == "priors" else np.ones(len(OPERATIONS))
        if self.sampling == "board":
            chosen = [choice for entry in self.board.entries for stage in entry.path for choice in stage]
            odds += np.bincount(np.array(chosen, dtype=int), minlength=len(odds))
        generator = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=position))
        draws = (generator.choice(len(odds), depth, p=odds / odds.sum()) for depth in self.network.space.depths)
        return tuple(tuple(stage.tolist()) for stage in draws)

    def hard_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)

    @torch.no_grad()
    def probabilities(self, images: Tensor, path: Operations) -> Tensor:
        with self.network.statistics_kept(path):
            return self.network(images, path).softmax(1, dtype=self.network.meta_layer.weight.dtype)

    def match_teacher(self, student: Operations) -> tuple[Operations, Tensor]:
        """The teacher, and the weight of its lesson, which has a gradient for the meta layer alone."""
        entries = self.board.entries
        if self.teacher == "top1":
            return entries[0].path, torch.full((), 0.5, device=self.device)
        # One pass for all K probes, in which BatchNorm still sees each probe by itself.
        probes = torch.stack([entry.images for entry in entries])  # [K, S, 3, H, W]
        own = vmap(self.probabilities, in_dims=(0, None), randomness="different")(probes, student)
        differences = own - torch.stack([entry.probabilities for entry in entries])  # [K, S, classes]
        with torch.autocast(self.device.type, enabled=False):  # half precision would round close matches into ties
            match, index = self.network.meta_layer(differences.flatten(1)).flatten().max(0)
        return entries[int(index)].path, match.sigmoid()

    def meta_loss(self, student: Operations, probe: Tensor, images: Tensor, labels: Tensor, rate: float) -> Tensor:
        """The student's loss on held-out `images`, had it taken one lesson on `probe`. Nothing is moved."""
        teacher, weight = self.match_teacher(student)
        targets = self.probabilities(probe, teacher)
        with self.network.statistics_kept(student):
            lesson = F.cross_entropy(self.network(probe, student), targets)
            # The weight is a scalar, so it can scale the rate instead of the loss, which saves a double backward.
            taught = self.lookahead(lesson, self.network.path_parameters(student), rate * weight)
            return self.hard_loss(functional_call(self.network, taught, (images, student)), labels)

    def update_meta_layer(self, student: Operations, probe: Tensor, images: Tensor, labels: Tensor) -> None:
        optimizer, meta_optimizer = self.optimizer_pair
        group = optimizer.param_groups[0]
        # A scheduler of its own would count meta updates, and so hardly leave the peak.
        meta_optimizer.param_groups[0]["lr"] = self.meta_lr * group["lr"] / group["initial_lr"]
        loss = self.meta_loss(student, probe, images, labels, group["lr"])
        self.log("train/meta_loss", loss)
        self.safe_update(loss, meta_optimizer, clip_norm=1.0)

    def _ranking_has_begun(self) -> bool:
        """A run that is measured in steps passes through the published number of epochs."""
        if (self.trainer.max_epochs or 0) > 0:
            return self.current_epoch >= self.distillation_epoch
        return self.global_step * PUBLISHED_EPOCHS >= self.distillation_epoch * self.trainer.max_steps

    def _entry(self, path: Operations, top1: float, probe: Tensor) -> Entry:
        """Every rank takes rank 0's probe, so that one checkpoint holds the board of all."""
        probe = probe.clone(memory_format=torch.contiguous_format)
        entry = Entry(path, top1, probe, self.probabilities(probe, path))
        if self.trainer.world_size > 1:
            torch.distributed.broadcast(entry.images, 0)
            torch.distributed.broadcast(entry.probabilities, 0)
        return entry

    def _rescore_board(self, images: Tensor, labels: Tensor) -> None:
        """Score every entry with today's weights, on one batch and before any path has trained on it."""
        entries = self.board.entries
        scores = torch.stack([_top1(self.probabilities(images, entry.path), labels) for entry in entries])
        averaged = self.trainer.strategy.reduce(scores).tolist()
        self.board = self.board.holding(
            self._entry(entry.path, top1, entry.images) for entry, top1 in zip(entries, averaged)
        )

    def preflight_phases(self) -> Sequence[Phase]:
        late = {"epoch": self.distillation_epoch, "global_step": max(0, self.trainer.max_steps)}
        return [
            Phase("training alone"),
            Phase("distillation", **late, prepare=self._invent_board),
            Phase("meta update", **late, batch_idx=self.meta_every, prepare=self._invent_board),
        ]

    def _invent_board(self) -> None:
        side = self.data.image_size
        probes = torch.randn(2, self.network.probe_size, 3, side, side).to(self.network.conv_stem.weight)
        self.board = self.board.holding(
            self._entry(self.sample_path(number), 0.0, probe) for number, probe in enumerate(probes)
        )

    def parameter_groups(self) -> list[dict[str, Any]]:
        named = self.network.named_parameters()
        return decay_groups(parameter for name, parameter in named if not name.startswith("meta_layer."))

    def configure_optimizers(self) -> Any:
        student = super().configure_optimizers()
        optimizer = student["optimizer"]
        if isinstance(optimizer, SGD) and optimizer.defaults["fused"] and optimizer.defaults["momentum"]:
            # Fused SGD fails on a mix of weights with and without momentum, which the second path would be.
            for group in optimizer.param_groups:
                optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in group["params"]})
        meta = {"params": list(self.network.meta_layer.parameters()), "lr": self.meta_lr, "weight_decay": 0.0}
        return [student, {"optimizer": self.build_optimizer([meta])}]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and not (self.data.drop_last and self.data.batch_size >= self.network.probe_size):
            raise InputError(
                f"each batch must hold a probe of {self.network.probe_size} images: "
                "keep data.drop_last=true, and data.batch_size at model.probe_size or more"
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        if isinstance(self.network.bn1, nn.SyncBatchNorm):
            raise InputError("the search normalises each probe by itself, so it needs trainer.sync_batchnorm=false")
        self.board = self.board.to(self.device)

    def on_train_epoch_end(self) -> None:
        if self.trainer.is_global_zero:
            ranking = [(entry.path, entry.top1) for entry in self.board.entries]
            write_best_paths(self.output_dir / BEST_PATHS, ranking, self.data.image_size, self.demo)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["board"] = self.board.state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.board = self.board.restored(checkpoint.get("board", []))

    def exported(self) -> nn.Module:
        """A copy of the best path, or of one that the seed picks while the board is empty."""
        entries = self.board.entries
        child = self.network.child(entries[0].path if entries else self.sample_path())
        if entries:
            # The supernet's running statistics mix all the paths through a layer, and can leave each at chance.
            update_bn([torch.cat([entry.images for entry in entries]).to(self.device)], child)
        return child.eval()

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._best = [self.exported()]  # in a list, to stay out of the state dictionary

    def on_test_start(self) -> None:
        super().on_test_start()
        self._best = [self.exported()]

    def on_predict_start(self) -> None:
        super().on_predict_start()
        self._best = [self.exported()]

    def infer(self, batch: dict[str, Any]) -> Tensor:
        return self._best[0](batch["images"])
