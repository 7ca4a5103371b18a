"""The data module that every recipe starts from."""

import signal
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

from ..errors import InputError
from .batches import EpochPlans, PlannedBatches


def _leave_ctrl_c_to_the_rank(worker: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


class RecipeData(LightningDataModule, ABC):
    """A data set as downloaded under `root`, or, with no root, a generated one in the same layout.

    Nothing is read before a loader is asked for, so the preflight runs without data.
    """

    def __init__(
        self,
        *,
        root: str | None,
        batch_size: int,
        num_workers: int = 0,
        seed: int = 0,
        drop_last: bool = False,
        eval_batch_size: int | None = None,
        predict_path: str | None = None,
    ) -> None:
        super().__init__()
        if batch_size < 1 or num_workers < 0:
            raise InputError("data.batch_size must be at least 1, and data.num_workers at least 0")
        if root is not None and not (root and Path(root).expanduser().is_dir()):
            raise InputError(f"data.root is `{root}`, which is not a folder")
        if predict_path is not None and not Path(predict_path).expanduser().exists():
            raise InputError(f"data.predict_path is `{predict_path}`, which does not exist")
        self._given_root = root
        self.batch_size, self.num_workers, self.seed, self.drop_last = batch_size, num_workers, seed, drop_last
        self.eval_batch_size = eval_batch_size or batch_size
        self.predict_path = None if predict_path is None else Path(predict_path).expanduser()

    @abstractmethod
    def write_demo(self, root: Path) -> None:
        """Write learnable data in the download's layout. It must be the same in every process."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset:
        """The samples of `train`, `val`, `test` or `predict`: the images at `predict_path`, or else the test set's.

        Augmentation draws from the global generators of Python, NumPy or torch, which are seeded for each batch.
        """

    @abstractmethod
    def dummy_batch(self) -> Any:
        """A training batch as the loader would give it, made without reading any file."""

    @staticmethod
    def collate(samples: list[Any]) -> Any:
        return default_collate(samples)

    def arrange(self, dataset: Any, rank: int, ranks: int, generator: np.random.Generator) -> Sequence[np.ndarray]:
        """One epoch of this rank's training batches. Every rank gets an equal generator and as many batches."""
        order = generator.permutation(len(dataset))
        mine = np.resize(order, -(-len(order) // ranks) * ranks)[rank::ranks]
        batches = np.split(mine, range(self.batch_size, len(mine), self.batch_size))
        # BatchNorm cannot train on a last batch of one pooled sample.
        shortest = self.batch_size if self.drop_last else min(2, self.batch_size)
        return [batch for batch in batches if len(batch) >= shortest]

    @cached_property
    def root(self) -> Path:
        if self._given_root is not None:
            return Path(self._given_root).expanduser()
        self._demo_folder = tempfile.TemporaryDirectory(prefix="safetrain-demo-")
        self.write_demo(Path(self._demo_folder.name))
        return Path(self._demo_folder.name)

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _loader(self, dataset: Dataset, kind: type[DataLoader] = DataLoader, **options: Any) -> DataLoader:
        return kind(
            dataset,
            num_workers=self.num_workers,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            # Forked workers share the index with their rank, and are shielded from signals meant for it.
            multiprocessing_context="fork" if self.num_workers and sys.platform == "linux" else None,
            worker_init_fn=None if sys.platform == "linux" else _leave_ctrl_c_to_the_rank,
            generator=torch.Generator(),  # or each new iterator would draw from the model's generator
            **options,
        )

    def train_dataloader(self) -> DataLoader:
        return self.training_loader(self.dataset("train"), self.collate)

    def training_loader(self, dataset: Any, collate: Callable[[list[Any]], Any], **options: Any) -> DataLoader:
        """Batches in an order, and with random numbers, that a resumed run finds again."""
        rank, ranks = self._place()
        plans = EpochPlans(partial(self.arrange, dataset, rank, ranks), self.seed, rank)
        if not len(plans):
            raise InputError(
                f"{len(dataset)} training samples make no batch of {self.batch_size} on each of {ranks} process(es); "
                "lower data.batch_size"
            )
        batches = PlannedBatches(dataset, collate)
        return self._loader(batches, sampler=plans, batch_size=None, persistent_workers=self.num_workers > 0, **options)

    def _evaluation_loader(self, split: str) -> DataLoader:
        dataset: Any = self.dataset(split)
        rank, ranks = self._place()
        if not len(dataset):
            raise InputError(f"the {split} set under {self.root} is empty")
        # Training's guard takes this sampler's padding out again, so each sample counts once.
        shard: Any = DistributedSampler(dataset, ranks, rank, shuffle=False)
        if split == "predict":
            shard = range(rank, len(dataset), ranks)
        return self._loader(dataset, sampler=shard, batch_size=self.eval_batch_size, collate_fn=self.collate)

    def val_dataloader(self) -> DataLoader:
        return self._evaluation_loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self._evaluation_loader("predict")
