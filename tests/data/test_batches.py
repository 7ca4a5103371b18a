import random

import numpy as np
import pytest
import torch
from training.long_runs.toys import ToyData


def epoch(number=0, start=0, workers=0):
    loader = ToyData(root=None, batch_size=5, num_workers=workers).train_dataloader()
    loader.sampler.set_epoch(number)
    loader.sampler.start = start
    return [(inputs.tolist(), indices.tolist()) for inputs, _, indices in loader]


def test_order_and_augmentation_depend_on_the_epoch_but_not_on_workers_or_the_starting_point():
    whole = epoch(1)
    assert sorted(index for _, indices in whole for index in indices) == list(range(48))
    assert epoch(1, workers=2) == whole != epoch(2)
    assert epoch(1, start=3, workers=2) == whole[3:]


def test_loading_leaves_the_models_generators_alone():
    def draws(between):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        between()
        return random.random(), np.random.random(), torch.rand(()).item()

    assert draws(epoch) == draws(lambda: None)


@pytest.mark.parametrize(("samples", "ranks"), [(48, 2), (47, 3), (100, 8)])
def test_ranks_share_out_every_sample_in_equally_many_batches(samples, ranks):
    data = ToyData(root=None, batch_size=5)
    shares = [data.arrange(range(samples), rank, ranks, np.random.default_rng(0)) for rank in range(ranks)]
    assert len({len(share) for share in shares}) == 1
    # Except a last batch of one, on which BatchNorm cannot train.
    assert len({index for share in shares for batch in share for index in batch}) >= samples - ranks
