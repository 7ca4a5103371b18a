"""Swin Transformer for detection (Liu et al., 2021). Tokens are [N, H, W, C].

A map is padded to whole windows and then rolled, at any size. timm rolls first, and torchvision does not roll a small
map, so neither gives the outputs that detection checkpoints were trained with.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.models.swin_transformer import PatchMerging
from torchvision.ops import stochastic_depth

WINDOW, SHIFT = 7, 3
AREA = WINDOW * WINDOW


def _windows(tokens: Tensor) -> Tensor:
    """[N, H, W, C] to [N * windows, 49, C]."""
    return tokens.unflatten(2, (-1, WINDOW)).unflatten(1, (-1, WINDOW)).transpose(2, 3).flatten(3, 4).flatten(0, 2)


def _seam_mask(tokens: Tensor) -> Tensor:
    """[windows, 1, 49, 49]: -100 between two tokens that only the roll has made neighbours."""
    rows, columns = (
        torch.arange(side + -side % WINDOW, device=tokens.device).flip(0) < SHIFT for side in tokens.shape[1:3]
    )
    regions = _windows((2 * rows[:, None] + columns)[None, :, :, None])
    return (regions != regions.mT)[:, None] * -100.0


class WindowAttention(nn.Module):
    relative_position_index: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        span = 2 * WINDOW - 1
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(torch.empty(span**2, heads), std=0.02))
        places = (torch.arange(WINDOW)[:, None] * span + torch.arange(WINDOW)).flatten()
        self.register_buffer("relative_position_index", places[:, None] - places + span**2 // 2, persistent=False)

    def forward(self, tokens: Tensor, seams: Tensor | None) -> Tensor:
        """The windows are shifted if `seams` is given."""
        images, height, width, _ = tokens.shape
        padded = F.pad(tokens, (0, 0, 0, -width % WINDOW, 0, -height % WINDOW))
        bias = self.relative_position_bias_table.index_select(0, self.relative_position_index.flatten())
        bias = bias.T.reshape(1, self.heads, AREA, AREA)
        if seams is not None:
            padded = padded.roll((-SHIFT, -SHIFT), (1, 2))
            bias = (bias + seams).repeat(images, 1, 1, 1)
        query, key, value = self.qkv(_windows(padded)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype).contiguous())
        mixed = mixed.view(images, -1, padded.shape[2] // WINDOW, self.heads, WINDOW, WINDOW, value.shape[3])
        # A copy whatever the strides, which differ between attention kernels: an export may swap one for another.
        mixed = mixed.permute(0, 1, 4, 2, 5, 3, 6).clone(memory_format=torch.contiguous_format).view(padded.shape)
        if seams is not None:
            mixed = mixed.roll((SHIFT, SHIFT), (1, 2))
        return self.proj(mixed[:, :height, :width])


class Block(nn.Module):
    def __init__(self, width: int, heads: int, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), WindowAttention(width, heads), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))
        )

    def forward(self, tokens: Tensor, seams: Tensor | None) -> Tensor:
        tokens = tokens + stochastic_depth(self.attn(self.norm1(tokens), seams), self.drop_path, "row", self.training)
        return tokens + stochastic_depth(self.mlp(self.norm2(tokens)), self.drop_path, "row", self.training)


class Stage(nn.Module):
    def __init__(self, width: int, heads: int, drop_paths: list[float], *, merges: bool, checkpointing: bool) -> None:
        super().__init__()
        self.checkpointing = checkpointing
        self.blocks = nn.ModuleList(Block(width, heads, rate) for rate in drop_paths)
        self.downsample = PatchMerging(width) if merges else nn.Identity()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The stage's output, and the next stage's input."""
        seams = _seam_mask(tokens)
        for number, block in enumerate(self.blocks):
            inputs = (tokens, seams if number % 2 else None)
            recompute = self.checkpointing and self.training
            tokens = checkpoint(block, *inputs, use_reentrant=False) if recompute else block(*inputs)
        return tokens, self.downsample(tokens)


class PatchEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Conv2d(3, width, 4, 4), nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.norm(self.proj(images).permute(0, 2, 3, 1))


class Swin(nn.Module):
    """The four stages. `forward` starts from embedded patches, so that two copies can share one embedding."""

    def __init__(
        self,
        *,
        width: int,
        depths: Sequence[int],
        heads: Sequence[int],
        drop_path: float,
        checkpointing: bool,
        embeds: bool,
    ) -> None:
        super().__init__()
        self.patch_embed = PatchEmbedding(width) if embeds else None
        rates = torch.linspace(0, drop_path, sum(depths), device="cpu").split(list(depths))
        self.layers = nn.ModuleList()
        for stage in range(4):
            options = {"merges": stage < 3, "checkpointing": checkpointing}
            self.layers.append(Stage(width * 2**stage, heads[stage], rates[stage].tolist(), **options))
            self.add_module(f"norm{stage}", nn.LayerNorm(width * 2**stage))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, tokens: Tensor, additions: Sequence[Tensor] = ()) -> list[Tensor]:
        """Each stage's normed output as [N, C, H, W]. `additions`, in that form too, join the stages' inputs."""
        maps = []
        for stage, layer in enumerate(self.layers):
            output, tokens = layer(tokens + additions[stage].permute(0, 2, 3, 1) if additions else tokens)
            maps.append(self.get_submodule(f"norm{stage}")(output).permute(0, 3, 1, 2))
        return maps
