"""From a network's logits to lanes. All but the last step runs on the device, for the whole batch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .lanes import FRAME_HEIGHT, FRAME_WIDTH, Lane

RISES = 20 * np.arange(18)  # of each point above the frame's last row


def resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    if logits.shape[2:] == tuple(size):
        return logits
    return F.interpolate(logits, tuple(size), mode="bilinear", align_corners=True)


def find_lanes(logits: Tensor, existence: Tensor, threshold: float = 0.3) -> list[dict[int, Lane]]:
    """Each image's lanes by slot (1 to 4), on a 1640 x 590 frame. `logits` is [N, 5, H, W], at the input's size."""
    height, width = logits.shape[2:]
    reach = round(4 * width / 800)  # the published 9 x 9 box, in proportion
    centres = np.floor(height - 1 - RISES * height / FRAME_HEIGHT).astype(np.int64)
    # Only the rows under those boxes are ever read. Clipping replicates the border.
    rows = (centres[:, None] + np.arange(-reach, reach + 1)).clip(0, height - 1)  # [18, 9]
    boxes = logits[:, :, torch.from_numpy(rows).to(logits.device)].float().softmax(1)[:, 1:]  # [N, 4, 18, 9, W]
    padded = F.pad(boxes.mean(3), (reach, reach, 0, 0), mode="replicate")
    peaks, columns = F.avg_pool2d(padded, (1, 2 * reach + 1), stride=1).max(3)  # [N, 4, 18]
    columns = columns * ((peaks > threshold) & (existence > 0)[..., None])

    xs = np.floor(columns.cpu().numpy() / width * FRAME_WIDTH)
    points = np.stack([xs, np.broadcast_to(FRAME_HEIGHT - 1 - RISES, xs.shape)], -1).astype(np.float32)
    found = ([lane[lane[:, 0] > 0] for lane in image] for image in points)
    return [{slot: lane for slot, lane in enumerate(lanes, 1) if len(lane) >= 2} for lanes in found]
