"""COCO's box and mask AP."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from hotcoco import StreamingEval
from torch import Tensor, distributed
from torchmetrics import Metric

from .annotations import Record
from .results import without

FIGURES = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
FIGURES += ["ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"]
KINDS = {"box": ("bbox", "segmentation"), "mask": ("segm", "bbox")}  # COCO's name, and the field that it must not see


class CocoAP(Metric):
    """pycocotools' twelve figures for boxes and for masks, in percent, less any whose size range holds no truth.

    `update` matches a batch at once and keeps only the outcome, so no mask outlives its batch.
    """

    full_state_update = False
    box: list[Tensor]
    mask: list[Tensor]

    def __init__(self, categories: Mapping[int, str]) -> None:
        # `compute` gathers the states itself: they are ragged, stay on the host, and on some rank may be empty.
        super().__init__(sync_on_compute=False)
        self.categories = [{"id": category, "name": name} for category, name in categories.items()]
        for kind in KINDS:
            self.add_state(kind, [], dist_reduce_fx=None)

    def update(self, images: Sequence[Record], results: Sequence[Record]) -> None:
        """`images` are COCO's records, each with its `annotations`; each result has a box and a mask."""
        sizes = [{key: image[key] for key in ("id", "width", "height")} for image in images]
        annotations = (annotation for image in images for annotation in image["annotations"])
        # pycocotools ignores crowds and only crowds, whatever `ignore` says.
        truths = without("ignore", [{**annotation, "id": number} for number, annotation in enumerate(annotations, 1)])
        for kind, (field, unwanted) in KINDS.items():
            evaluator = StreamingEval(self.categories, field)
            evaluator.update(sizes, truths, without(unwanted, results))
            getattr(self, kind).append(torch.frombuffer(bytearray(evaluator.to_bytes()), dtype=torch.uint8))

    def _gathered(self, kind: str) -> list[bytes]:
        shares: list[Any] = [[state.cpu().numpy().tobytes() for state in getattr(self, kind)]]
        if distributed.is_available() and distributed.is_initialized():
            shares *= distributed.get_world_size()
            distributed.all_gather_object(shares, shares[0])
        return [state for share in shares for state in share]

    def compute(self) -> dict[str, Tensor]:
        figures = {}
        for kind in KINDS:
            evaluation = StreamingEval.merge(map(StreamingEval.from_bytes, self._gathered(kind))).finalize()
            evaluation.accumulate()
            evaluation.summary_lines()  # fills `stats` without printing
            for name, value in zip(FIGURES, torch.as_tensor(evaluation.stats)):
                if value >= 0 or name == "ap":  # the headline is always there, to pick the best checkpoint by
                    figures[f"{kind}_{name}"] = 100 * value.clamp(min=0)
        return figures
