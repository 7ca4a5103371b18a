"""The search space, what a path costs, and the depths that a budget allows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from safetrain import InputError

Operations = tuple[tuple[int, ...], ...]
"""A path: for each of the five searched stages, an index into `OPERATIONS` for each slot."""

OPERATIONS = ((3, 4), (3, 6), (5, 4), (5, 6), (7, 4), (7, 6))  # (kernel, expansion)
STAGES = ((24, 2), (40, 2), (80, 2), (96, 1), (192, 2))  # (output channels, stride of the first slot)
STEM_WIDTH, TAIL_WIDTH, HEAD_WIDTH = 16, 320, 1280
FULL_RESOLUTION = 224
# The stage, counted from 0, that each further slot goes to as the budget grows.
GROWTH_ORDER = (2, 2, 3, 3, 4, 4, 1, 0, 2, 3, 4, 1, 1, 0, 0)


class Slot(NamedTuple):
    inputs: int
    outputs: int
    stride: int
    side: int  # of its input, for a picture at full resolution


def slots(stage: int, depth: int) -> Iterator[Slot]:
    inputs, side = STEM_WIDTH, FULL_RESOLUTION // 2
    for width, stride in STAGES[:stage]:
        inputs, side = width, side // stride
    width, stride = STAGES[stage]
    for index in range(depth):
        yield Slot(width, width, 1, side // stride) if index else Slot(inputs, width, stride, side)


def squeezed_width(channels: int) -> int:
    """A quarter, to the nearest multiple of 8 that loses no more than a tenth."""
    width = max(8, int(channels / 4 + 4) // 8 * 8)
    return width + 8 if width < 0.9 * channels / 4 else width


# Costs follow ptflops 0.6.2: a convolution's multiply-adds, 2 for each BatchNorm element, and 1 for each biased
# output, pooled input and ReLU element. Swish, gates and additions are free.
def _conv_norm_cost(fan_in: int, channels: int, side: int) -> int:
    return (fan_in + 2) * channels * side**2


def _separable_cost(channels: int, outputs: int, kernel: int, side: int) -> int:
    squeezed = squeezed_width(channels)
    excitation = channels * side**2 + (channels + 2) * squeezed + (squeezed + 1) * channels
    return _conv_norm_cost(kernel**2, channels, side) + excitation + _conv_norm_cost(channels, outputs, side)


def block_flops(slot: Slot, operation: int) -> float:
    """In millions, at full resolution, like every FLOPs figure here."""
    kernel, expansion = OPERATIONS[operation]
    middle = slot.inputs * expansion
    expand = _conv_norm_cost(slot.inputs, middle, slot.side)
    return (expand + _separable_cost(middle, slot.outputs, kernel, slot.side // slot.stride)) / 1e6


def path_flops(path: Operations) -> float:
    """The method's estimate, which leaves out the stem's BatchNorm and the classifier."""
    first_side, last_side = FULL_RESOLUTION // 2, FULL_RESOLUTION // 32
    stem = 3 * 3**2 * STEM_WIDTH * first_side**2 + _separable_cost(STEM_WIDTH, STEM_WIDTH, 3, first_side)
    tail = _conv_norm_cost(STAGES[-1][0], TAIL_WIDTH, last_side)
    head = TAIL_WIDTH * last_side**2 + (TAIL_WIDTH + 1) * HEAD_WIDTH
    searched = sum(
        block_flops(slot, operation)
        for stage, operations in enumerate(path)
        for slot, operation in zip(slots(stage, len(operations)), operations)
    )
    return round(searched + (stem + tail + head) / 1e6, 6)


@dataclass(frozen=True)
class SearchSpace:
    depths: tuple[int, ...]
    resolution: int


def space_for_budget(min_flops: float = 0, max_flops: float = 600) -> SearchSpace:
    """The deepest space whose dearest blocks fit the budget, at a lower resolution if not even the cheapest do."""
    budget = f"the budget of {min_flops} to {max_flops} MFLOPs"
    if not min_flops <= max_flops:
        raise InputError(f"{budget} is empty; budget.min_flops must not exceed budget.max_flops")
    first, later = zip(*(slots(stage, 2) for stage in range(len(STAGES))))
    cheapest, dearest = (sum(block_flops(slot, choice) for slot in first) for choice in (0, len(OPERATIONS) - 1))

    last_side, limit, floor = FULL_RESOLUTION // 32, max_flops, min_flops
    while cheapest > limit:
        last_side, floor = last_side - 1, 0
        if last_side < 2:
            raise InputError(f"no network fits {budget}, even at 64 pixels; raise budget.max_flops")
        limit *= FULL_RESOLUTION // 32 / last_side

    depths = [1] * len(STAGES)
    for stage in GROWTH_ORDER:
        grown = dearest + block_flops(later[stage], len(OPERATIONS) - 1)
        if dearest >= floor and grown > limit:
            break
        depths[stage], dearest = depths[stage] + 1, grown
    if dearest < floor:
        raise InputError(f"no network reaches {budget}: the largest has {dearest:.1f}; lower budget.min_flops")
    return SearchSpace(tuple(depths), 32 * last_side)
