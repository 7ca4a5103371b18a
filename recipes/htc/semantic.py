"""The fused semantic head, where the reported fault lives."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .boxes import widened
from .layers import conv_relu, conv_stack, initialised, kaiming
from .pyramid import STRIDES
from .structures import STUFF_CLASSES, STUFF_STRIDE, UNLABELLED

FUSION_LEVEL = STRIDES.index(STUFF_STRIDE)
LOSS_WEIGHT = 0.2


class SemanticHead(nn.Module):
    """`inplace_sum` is upstream's form: it adds four levels into the output that the fifth level's ReLU has saved."""

    def __init__(self, width: int, depth: int, *, inplace_sum: bool = False) -> None:
        super().__init__()
        self.inplace_sum = inplace_sum
        self.lateral_convs = nn.ModuleList(conv_relu(width, 1, inplace=False) for _ in STRIDES)
        self.convs = conv_stack(width, depth)
        self.conv_embedding = conv_relu(width, 1)
        self.conv_logits = initialised(nn.Conv2d(width, STUFF_CLASSES, 1), kaiming)

    def forward(self, levels: Sequence[Tensor], stuff: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """The embedding at stride 8 and, given stuff maps, the loss."""
        fused = self.lateral_convs[FUSION_LEVEL](levels[FUSION_LEVEL])
        for number, (conv, level) in enumerate(zip(self.lateral_convs, levels)):
            if number == FUSION_LEVEL:
                continue
            lateral = conv(F.interpolate(level, fused.shape[2:], mode="bilinear", align_corners=True))
            if self.inplace_sum:
                fused += lateral
            else:
                fused = fused + lateral
        hidden = self.convs(fused)
        return self.conv_embedding(hidden), {} if stuff is None else {"semantic": self._loss(hidden, stuff)}

    def _loss(self, hidden: Tensor, stuff: Tensor) -> Tensor:
        logits = widened(self.conv_logits(hidden)).permute(0, 2, 3, 1).flatten(0, 2)  # no copy when channels-last
        total = F.cross_entropy(logits, stuff.flatten().long(), ignore_index=UNLABELLED, reduction="sum")
        return LOSS_WEIGHT * total / (stuff != UNLABELLED).sum().clamp(min=1)  # a mean over no pixels would be NaN
