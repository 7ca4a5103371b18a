"""FaRL's face parser (Zheng et al., 2022): CLIP's ViT, adapters that make a pyramid of it, and UPerNet's head."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from safetrain import InputError

from .files import CLASSES
from .head import UPerHead, resize

CLIP_EMBEDDING = 512


class Backbone(nn.Module):
    """Images in 0..1 to maps at 4, 2, 1 and 1/2 times the side of the grid of patches."""

    image_mean: Tensor
    image_std: Tensor

    def __init__(self, input_size: int, patch_size: int, width: int, heads: int, feature_blocks: Sequence[int]) -> None:
        super().__init__()
        self.input_size, self.grid, self.feature_blocks = input_size, input_size // patch_size, list(feature_blocks)
        self.visual = VisionTransformer(
            img_size=input_size,
            patch_size=patch_size,
            embed_dim=width,
            depth=feature_blocks[-1] + 1,
            num_heads=heads,
            num_classes=0,
            pre_norm=True,
            norm_layer=partial(nn.LayerNorm, eps=1e-5),
            act_layer="quick_gelu",
        )
        # CLIP's last norm and projection are in every checkpoint but never run. Frozen, DDP does not wait for them.
        self.visual.head = nn.Linear(width, CLIP_EMBEDDING, bias=False).requires_grad_(False)
        self.visual.norm.requires_grad_(False)
        double = partial(nn.ConvTranspose2d, width, width, kernel_size=2, stride=2)
        quadruple = nn.Sequential(double(), nn.BatchNorm2d(width), nn.GELU(), double())
        self.fpns = nn.ModuleList([quadruple, double(), nn.Identity(), nn.MaxPool2d(2)])
        self.register_buffer("image_mean", torch.tensor(OPENAI_CLIP_MEAN).view(1, 3, 1, 1))
        self.register_buffer("image_std", torch.tensor(OPENAI_CLIP_STD).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        images = (resize(images, (self.input_size, self.input_size)) - self.image_mean) / self.image_std
        blocks: Any = self.visual.forward_intermediates(
            images, self.feature_blocks, output_fmt="NLC", intermediates_only=True
        )
        # [N, grid * grid, C] tokens are already a channels-last map.
        maps = [tokens.unflatten(1, (self.grid, self.grid)).contiguous().permute(0, 3, 1, 2) for tokens in blocks]
        return [adapter(features) for adapter, features in zip(self.fpns, maps)]


class FaceParser(nn.Module):
    """Warped RGB images [N, 3, S, S] in 0..1 to logits [N, 11, S, S]. The ViT ends at the last of `feature_blocks`."""

    def __init__(
        self,
        input_size: int = 448,
        patch_size: int = 16,
        width: int = 768,
        heads: int = 12,
        feature_blocks: Sequence[int] = (3, 5, 7, 11),
        head_width: int = 768,
        dropout: float = 0.1,
        inplace_sum: bool = False,
    ) -> None:
        super().__init__()
        if len(feature_blocks) != 4 or list(feature_blocks) != sorted(set(feature_blocks)) or feature_blocks[0] < 0:
            raise InputError(f"model.feature_blocks must be four rising numbers from 0, not {list(feature_blocks)}")
        if patch_size < 1 or input_size % patch_size or input_size < 2 * patch_size:
            raise InputError("model.input_size must be a multiple of model.patch_size, and at least twice it")
        if heads < 1 or width % heads:
            raise InputError("model.width must be a multiple of model.heads")
        self.backbone = Backbone(input_size, patch_size, width, heads, feature_blocks)
        self.head = UPerHead(width, head_width, len(CLASSES), dropout, inplace_sum)

    def forward(self, images: Tensor) -> Tensor:
        return resize(self.head(self.backbone(images)), images.shape[2:])
