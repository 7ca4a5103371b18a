"""The composite backbone of CBNetV2 (Liang et al., 2021): an assistant Swin whose maps feed a lead Swin."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from safetrain.weights import load_by_key

from .swin import Swin

CLASSIFIER_ONLY = re.compile(r"^(module\.)?(head|norm)\.|(relative_position_index|attn_mask)$")


def _link(inputs: int, outputs: int) -> nn.Conv2d:
    link = nn.Conv2d(inputs, outputs, 1)
    for parameter in link.parameters():
        nn.init.zeros_(parameter)
    return link


class DualSwin(nn.Module):
    def __init__(
        self,
        *,
        width: int = 128,
        depths: Sequence[int] = (2, 2, 18, 2),
        heads: Sequence[int] = (4, 8, 16, 32),
        drop_path: float = 0.3,
        checkpointing: bool = True,
    ) -> None:
        super().__init__()
        self.widths = [width * 2**stage for stage in range(4)]
        self.cb_modules: Any = nn.ModuleList(
            Swin(
                width=width, depths=depths, heads=heads, drop_path=drop_path, checkpointing=checkpointing, embeds=first
            )
            for first in (True, False)
        )
        # Entry [i][k] brings the assistant's stage i + k to the lead's stage i.
        self.cb_linears: Any = nn.ModuleList(
            nn.ModuleList([nn.Identity(), *(_link(coarser, own) for coarser in self.widths[stage + 1 :])])
            for stage, own in enumerate(self.widths)
        )

    def load_classifier(self, state: Mapping[str, Tensor]) -> None:
        """Start both copies from an image classifier with timm's keys or the original ones."""
        state = {key: value for key, value in state.items() if not CLASSIFIER_ONLY.search(key)}
        if "layers.3.downsample.reduction.weight" in state:  # timm merges patches at the start of the next stage
            state = {re.sub(r"\d(?=\.downsample)", lambda at: str(int(at[0]) - 1), key): state[key] for key in state}
        for swin in self.cb_modules:
            norms = {key: value for key, value in swin.state_dict().items() if key.startswith("norm")}
            wanted = {key: value for key, value in state.items() if swin.patch_embed or "patch_embed" not in key}
            load_by_key(swin, norms | wanted)

    def forward(self, images: Tensor) -> list[list[Tensor]]:
        """The lead's maps and then the assistant's."""
        assistant, lead = self.cb_modules
        tokens = assistant.patch_embed(images)
        assisting = assistant(tokens)
        additions = [
            sum(
                (
                    F.interpolate(link(coarser), own.shape[2:])
                    for link, coarser in zip(links[1:], assisting[stage + 1 :])
                ),
                own,
            )
            for stage, (own, links) in enumerate(zip(assisting, self.cb_linears))
        ]
        return [lead(tokens, additions), assisting]
