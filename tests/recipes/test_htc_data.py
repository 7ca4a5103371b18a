"""Reading COCO, and scoring against it."""

import json
import random
import runpy
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from safetrain.recipes.htc.annotations import Annotations
from safetrain.recipes.htc.data import CocoData
from safetrain.recipes.htc.metric import FIGURES, CocoAP
from safetrain.recipes.htc.samples import EvaluationSet, evaluation_batch
from support import REPOSITORY, python, read_json, sample

from safetrain import InputError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools under NumPy 2
SQUARE = {"image_id": 7, "category_id": 5, "bbox": [8, 4, 16, 12], "area": 192, "iscrowd": 0}
SQUARE["segmentation"] = [[8, 4, 24, 4, 24, 16, 8, 16]]


def write_set(root, annotations=(SQUARE,), sizes=((48, 40),), **options):
    images = []
    for folder in ("annotations", "train2017", "stuffthingmaps/train2017"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number, (width, height) in enumerate(sizes, 7):
        images.append({"id": number, "file_name": f"é {number}.JPG", "width": width, "height": height})
        Image.new("L", (width, height), 200).save(root / "train2017" / images[-1]["file_name"])
        Image.new("L", (width, height), 0).save(root / f"stuffthingmaps/train2017/é {number}.PNG")
    categories = [{"id": 5, "name": "b"}, {"id": 2, "name": "a"}]
    content = json.dumps({"images": images, "annotations": annotations, "categories": categories}, indent=1)
    (root / "annotations/instances_train2017.json").write_text(content, encoding="utf-8-sig", newline="\r\n")
    return CocoData(**{"batch_size": 1, **options}, root=str(root), train_long_side=96, train_short_sides=[80, 80])


def real(**options):
    return CocoData(root=str(sample("data/coco")), batch_size=2, **options)


def test_boxes_masks_and_stuff_follow_resizing_flipping_and_padding(tmp_path):
    data = write_set(tmp_path)
    dataset, lefts = data.dataset("train"), set()
    for seed in range(4):
        random.seed(seed)
        view, truths = data.collate([dataset[0]])
        left, top, right, bottom = truths.boxes[0, 0].int().tolist()
        lefts.add(left)
        assert (top, right - left, bottom, truths.labels.item()) == (8, 32, 32, 1)
        assert truths.masks[0, top:bottom, left:right].all() and truths.masks.sum() == 32 * 24
        assert (truths.stuff[0, :10] == 0).all() and (truths.stuff[0, 10:] == 255).all()
        images = view.normalised()
        assert images.shape == (1, 3, 96, 96) and not images[:, :, 80:].any()
        assert images[0, :, 79, 95].tolist() == pytest.approx([1.307, 1.4657, 1.6814], abs=1e-3)
    assert lefts == {16, 48}


def test_what_is_no_target_is_skipped_and_its_image_still_trains(tmp_path):
    changes = [{"iscrowd": 1}, {"ignore": True}, {"area": 0}, {"bbox": [8, 4, 0.9, 12]}, {"bbox": [48, 4, 16, 12]}]
    annotations = [SQUARE | change for change in changes] + [SQUARE | {"image_id": 9}]
    data = write_set(tmp_path, annotations, sizes=[(48, 40), (48, 40), (48, 31)])
    dataset = data.dataset("train")
    truths = data.collate([dataset[0]]).truths
    assert len(dataset) == 1 and truths.valid.tolist() == [[False]] and not len(truths.masks)


def test_every_form_of_segmentation_gives_the_same_mask(tmp_path):
    counts = [8 * 40 + 4, *[12, 28] * 15, 12, 24 + 24 * 40]
    halves = [[8, 4, 20, 4, 20, 16, 8, 16], [12, 4, 24, 4, 24, 16, 12, 16], [1, 1, 2, 2]]
    annotations = write_set(tmp_path).annotations("train")
    string = annotations.run_lengths(annotations[0], SQUARE)["counts"].decode()
    forms = [halves, {"size": [40, 48], "counts": counts}, {"size": [40, 48], "counts": string}]
    masks = (
        write_set(tmp_path, [SQUARE] + [SQUARE | {"segmentation": form} for form in forms]).dataset("train")[0].masks
    )
    assert [np.array_equal(mask, masks[0]) for mask in masks] == [True] * 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, r"`bbox` of annotations\[0\] is \[1, 2, 3\]"),
        ({"bbox": [1, 2, 3, float("nan")]}, "`bbox`"),
        ({"segmentation": []}, "`segmentation`.*polygons"),
        ({"segmentation": [[1, 2, 3]]}, "`segmentation`"),
        ({"segmentation": [[1, 2, 3, 4, 5, "6"]]}, "segmentation of image 7"),
        ({"segmentation": [[1, 2, 3, 4, 5, float("nan")]]}, "segmentation of image 7"),
        ({"segmentation": {"size": [48, 40], "counts": [1920]}}, r"size is \[48, 40\]"),
        ({"segmentation": {"size": [40, 48], "counts": [5, 5]}}, "segmentation of image 7"),
        ({"category_id": 3}, "unlisted category_id 3"),
        ({"image_id": "7"}, "`image_id`.*whole number"),
        ({"iscrowd": "0"}, "`iscrowd`"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"instances_train2017\.json.*{message}"):
        write_set(tmp_path, [SQUARE | change]).dataset("train")[0]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("stuffthingmaps/train2017/é 7.PNG", lambda path: path.unlink(), r"é 7\.png.*model\.semantic=false"),
        ("stuffthingmaps/train2017/é 7.PNG", Image.new("L", (48, 40), 200).save, "holds the value 200"),
        ("stuffthingmaps/train2017/é 7.PNG", Image.new("L", (24, 20)).save, "24 x 20"),
        ("train2017/é 7.JPG", lambda path: path.unlink(), "1 image.*é 7"),
        ("train2017/é 7.JPG", Image.new("RGB", (40, 48)).save, "40 x 48.*48 x 40"),
        ("annotations/instances_train2017.json", lambda path: path.write_text('{\n"images": ['), "line 2"),
        ("annotations/instances_train2017.json", lambda path: path.write_text("[]"), "not a COCO instances file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, file, damage, message):
    data = write_set(tmp_path)
    damage(tmp_path / file)
    with pytest.raises(InputError, match=message):
        data.dataset("train")[0]


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    expected = write_set(tmp_path).annotations("train")
    expected.path.write_text(json.dumps(json.loads(expected.path.read_bytes(), parse_int=float)))
    [found] = evaluation_batch([EvaluationSet(Annotations(expected.path), tmp_path / "train2017", [])[0]]).images
    metric = CocoAP(expected.categories)
    metric.update([found], [found["annotations"][0] | {"score": 1.0}])
    assert metric.compute()["mask_ap"] == pytest.approx(100)


def test_a_step_holds_one_orientation_and_an_epoch_every_image(tmp_path):
    sizes = [(48, 40)] * 7 + [(40, 40), (40, 48)]
    data = write_set(tmp_path, [SQUARE | {"image_id": 7 + number} for number in range(9)], sizes, batch_size=2)
    dataset = data.dataset("train")
    steps = np.concatenate([data.arrange(dataset, rank, 2, np.random.default_rng(0)) for rank in range(2)], axis=1)
    assert steps.shape == (3, 4) and set(steps.flat) == set(range(9))
    assert all(len(set(step < 7)) == 1 for step in steps)


def test_annotations_are_held_in_a_few_python_objects(tmp_path):
    write_set(tmp_path, [SQUARE] * 2000)
    tracemalloc.start()
    annotations = Annotations(tmp_path / "annotations/instances_train2017.json")
    blocks = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert len(annotations[0]["annotations"]) == 2000 and blocks < 1000


def test_real_images_and_masks_equal_opencvs_and_pycocotools(monkeypatch):
    monkeypatch.setattr(random, "random", lambda: 0.9)
    data = real(stuff_maps=False, train_long_side=333, train_short_sides=[190, 210])
    coco, dataset = COCO(data.annotations("train").path), data.dataset("train")
    assert (len(dataset), len(data.dataset("val"))) == (19, 20)
    sides = set()
    for index, image in enumerate(sorted(coco.imgToAnns)):
        found, annotations = dataset[index], [item for item in coco.imgToAnns[image] if not item["iscrowd"]]
        size = found.image.pixels.shape[1::-1]
        sides.add(min(size))
        pixels = cv2.resize(cv2.imread(str(data.root / "train2017" / coco.imgs[image]["file_name"])), size)
        assert np.abs(pixels[..., ::-1].astype(int) - found.image.pixels).mean() < 0.5
        expected = [cv2.resize(coco.annToMask(item), size, interpolation=cv2.INTER_NEAREST) for item in annotations]
        assert np.array_equal(found.masks, expected)
        assert found.labels.tolist() == [sorted(coco.cats).index(item["category_id"]) for item in annotations]
    assert len(sides) > 5 and max(sides) <= 210


def test_real_stuff_maps_call_a_person_zero():
    data = real(train_annotations="annotations/instances_val2017_with_stuff.json", train_images="val2017")
    truths = data.collate([data.dataset("train")[1]]).truths
    person = truths.masks[truths.labels[0] == 0][0, ::8, ::8].bool()
    assert (truths.stuff[0][person] == 0).float().mean() > 0.95


def reference_figures(rank=0, ranks=1):
    """The COCO API's demonstration results; its boxes and masks come in the same order with the same scores."""
    folder = sample("data/coco/eval_reference")
    annotations = Annotations(folder / "instances_val2014_100.json")
    boxes, masks = (read_json(folder / f"instances_val2014_fake{kind}100_results.json") for kind in ("bbox", "segm"))
    metric = CocoAP(annotations.categories)
    for index in range(rank, len(annotations), ranks):
        image = annotations[index]
        metric.update([image], [box | mask for box, mask in zip(boxes, masks) if box["image_id"] == image["id"]])
    return {name: float(value) for name, value in metric.compute().items()}


def published_figures():
    stats = read_json(sample("data/coco/eval_reference/expected_stats.json"))
    kinds = {"box": stats["bbox"].values(), "mask": stats["segm"].values()}
    figures = {f"{kind}_{name}": 100 * value for kind in kinds for name, value in zip(FIGURES, kinds[kind])}
    return pytest.approx(figures, abs=1e-4)


def test_the_metric_gives_all_24_reference_figures():
    assert reference_figures() == published_figures()


def score_on_two_ranks(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    figures = [reference_figures(rank, 2), reference_figures(100 * rank)]  # and then with nothing on rank 1
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_the_metric_gives_all_24_reference_figures_on_two_ranks(tmp_path, monkeypatch):
    expected = published_figures()
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "tests"))
    python(__file__, tmp_path)
    assert [*read_json(tmp_path / "0.json"), *read_json(tmp_path / "1.json")] == [expected] * 4


def test_the_metric_equals_pycocotools_with_crowds_and_tied_scores():
    ours, reference = runpy.run_path(str(REPOSITORY / "scripts/benchmarks/htc.py"))["metric_pair"](images=20)
    assert ours() == pytest.approx(reference(), abs=1e-9)


def test_no_results_score_zero_and_empty_size_ranges_are_left_out():
    metric = CocoAP({5: "b"})
    metric.update([{"id": 7, "width": 48, "height": 40, "annotations": [SQUARE]}], [])
    figures = metric.compute()
    assert figures["mask_ap"] == figures["box_ap_small"] == 0 and "box_ap_large" not in figures


if __name__ == "__main__":
    torch.multiprocessing.start_processes(score_on_two_ranks, (Path(sys.argv[1]),), 2, start_method="fork")
