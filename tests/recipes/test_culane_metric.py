"""Lanes from logits, and their score."""

import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetrain.recipes.culane.decode import find_lanes
from safetrain.recipes.culane.lanes import read_lanes
from safetrain.recipes.culane.metric import LaneF1, count_matches
from safetrain.recipes.culane.strokes import lane_ious
from support import REPOSITORY, read_json, sample

# Made-up lanes, scored by the C++ evaluator of XingangPan/SCNN (commit 428d5e0, OpenCV 4.6). An IoU of null is 0 / 0.
OFFICIAL = read_json(Path(__file__).with_name("culane_official_scores.json"))
PLAIN = runpy.run_path(REPOSITORY / "scripts/benchmarks/culane.py")


def lanes(case, side):
    return [np.reshape(lane, (-1, 2)) for lane in OFFICIAL[case][side] or []]


def figures(metric):
    return {name: float(value) for name, value in metric.compute().items()}


@pytest.mark.parametrize("case", OFFICIAL)
def test_official_ious_and_counts(case):
    truth, predicted, expected = lanes(case, "truth"), lanes(case, "prediction"), OFFICIAL[case]
    ious = [value or 0 for row in expected["iou"] for value in row]
    assert lane_ious(truth, predicted).ravel().tolist() == pytest.approx(ious, abs=1e-6)
    assert count_matches(predicted, truth) == (expected["tp"], expected["fp"], expected["fn"])


def test_official_total():
    metric = LaneF1()
    for case in OFFICIAL:
        metric.update([lanes(case, "prediction")], [lanes(case, "truth")])
    assert len(OFFICIAL) == 27
    assert figures(metric) == pytest.approx({"f1": 61.3333, "precision": 63.8889, "recall": 58.9744}, abs=1e-4)


def test_crossroads_give_a_count_and_lower_the_total():
    cases = {"identical_four": "normal", "more_truth_than_predictions": "night", "crossroad": "cross"}
    metric = LaneF1()
    metric.update(*([lanes(case, side) for case in cases] for side in ("prediction", "truth")), list(cases.values()))
    expected = {"f1": 62.5, "precision": 62.5, "recall": 62.5, "f1_normal": 100, "f1_night": 100 / 3, "fp_cross": 2}
    assert figures(metric) == pytest.approx(expected)


def test_no_lanes_at_all_score_zero():
    metric = LaneF1()
    metric.update([[]], [[]])
    assert figures(metric) == {"f1": 0, "precision": 0, "recall": 0}


def test_cropped_strokes_equal_full_canvases_even_for_wild_lanes():
    rng = np.random.default_rng(0)
    for _ in range(150):
        start, stride = rng.uniform((-100, -100), (1740, 690)), rng.choice([3, 30, 300, 3000])
        lane = start + rng.normal(0, stride, (rng.integers(2, 9), 2)).cumsum(0)
        others = [lane + rng.normal(0, 5, lane.shape), lane.round()[::-1] + rng.normal(0, 0.1, lane.shape)]
        assert lane_ious([lane], others).tolist() == PLAIN["plain_ious"]([lane], others).tolist()


def test_the_benchmarks_two_methods_agree():
    ours, plain = PLAIN["metric_pair"](10)
    assert ours() == plain()
    assert 50 < ours()["f1"] < 100


@pytest.mark.filterwarnings("error")
def test_repeated_points_change_nothing():
    lane, dot = np.array([[800, 590], [850, 450], [990, 300]]), np.array([[5, 5]] * 3)
    assert lane_ious([lane, dot], [lane.repeat(2, 0), dot[:2]]).tolist() == [[1, 0], [0, 1]]


def test_real_truth_against_itself():
    truth = [read_lanes(path) for path in sample("data/culane").rglob("*.lines.txt")]
    metric = LaneF1()
    metric.update(truth, truth)
    assert len(truth) == 13 and figures(metric)["f1"] == 100


def plain_lanes(logits, existence):
    rows = [287, 277, 267, 257, 247, 238, 228, 218, 208, 199, 189, 179, 169, 160, 150, 140, 130, 121]
    found = {}
    for slot in range(1, 5):
        smooth = cv2.blur(logits.softmax(0)[slot].numpy(), (9, 9), borderType=cv2.BORDER_REPLICATE)[rows]
        xs = [int(row.argmax() / 800 * 1640) * (row.max() > 0.3) for row in smooth]
        points = [[x, 589 - 20 * index] for index, x in enumerate(xs) if x > 0]
        if existence[slot - 1].sigmoid() > 0.5 and len(points) >= 2:
            found[slot] = points
    return found


def test_lanes_from_logits_equal_a_blur_of_the_whole_map():
    torch.manual_seed(0)
    logits = torch.nn.functional.interpolate(torch.randn(4, 5, 12, 9), (288, 800), mode="bilinear")
    logits[:, 0] += torch.tensor([0, 1, 2, 9])[:, None, None]  # ever fewer points pass the threshold
    existence = torch.tensor([[1, -1, 0, 1.0], [1] * 4, [1] * 4, [1] * 4])
    found = [{slot: lane.tolist() for slot, lane in image.items()} for image in find_lanes(logits, existence)]
    assert found == list(map(plain_lanes, logits, existence))
    assert list(found[0]) == [1, 4] and found[1] and not found[3]
