"""One cascade stage's box head and mask head."""

from itertools import pairwise

from torch import Tensor, nn

from .boxes import widened
from .layers import conv_relu, conv_stack, initialised, kaiming, normal, xavier
from .pooling import BOX_GRID


class BoxHead(nn.Module):
    def __init__(self, width: int, hidden_width: int, classes: int, *, convs: int, linears: int) -> None:
        super().__init__()
        self.shared_convs = conv_stack(width, convs, norm=True)
        widths = [width * BOX_GRID**2, *[hidden_width] * linears]
        self.shared_fcs = nn.ModuleList(initialised(nn.Linear(*pair), xavier) for pair in pairwise(widths))
        self.fc_cls = initialised(nn.Linear(hidden_width, classes + 1), normal(0.01))
        self.fc_reg = initialised(nn.Linear(hidden_width, 4), normal(0.001))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [R, classes + 1] with the background last, and deltas [R, 4] that all classes share."""
        hidden = self.shared_convs(pooled).flatten(1)
        for linear in self.shared_fcs:
            hidden = linear(hidden).relu_()
        return widened(self.fc_cls(hidden)), widened(self.fc_reg(hidden))


class MaskHead(nn.Module):
    def __init__(self, width: int, depth: int, classes: int, *, first: bool) -> None:
        super().__init__()
        self.convs = conv_stack(width, depth)
        self.upsample = initialised(nn.ConvTranspose2d(width, width, 2, 2), kaiming)
        self.conv_logits = initialised(nn.Conv2d(width, classes, 1), kaiming)
        self.conv_res = None if first else conv_relu(width, 1)

    def forward(self, pooled: Tensor, previous: Tensor | None) -> Tensor:
        """This stage's features. `previous`, the stage before's, is the mask information flow."""
        return self.convs(pooled if self.conv_res is None else pooled + self.conv_res(previous))

    def logits(self, features: Tensor, labels: Tensor) -> Tensor:
        """[R, 28, 28]: each RoI's map for its own label."""
        maps = self.conv_logits(self.upsample(features).relu_())
        return widened(maps.gather(1, labels[:, None, None, None].expand(-1, 1, *maps.shape[2:]))[:, 0])
