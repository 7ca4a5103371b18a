"""Training a child from scratch."""

from typing import Any

from safetrain.weights import load_by_key

from ..imagenet.task import Classification
from .network import decay_groups


class Retraining(Classification):
    def parameter_groups(self) -> list[dict[str, Any]]:
        return decay_groups(self.network.parameters())

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        """The published figures are those of the averaged weights."""
        load_by_key(self.network, checkpoint.get("state_dict_ema") or checkpoint.get("state_dict", checkpoint))
