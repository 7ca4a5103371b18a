"""Reading CULane, and writing predictions in its layout."""

import random
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetrain.recipes.culane import demo
from safetrain.recipes.culane.data import CULaneData
from safetrain.recipes.culane.lanes import read_lanes
from support import components, sample
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from safetrain import InputError

FRAME, TRUTH = "driver_demo/test.MP4/00000.jpg", "driver_demo/test.MP4/00000.lines.txt"
MASK = "laneseg_label_w16/driver_demo/train.MP4/00000.png"


@pytest.fixture(scope="module")
def roads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roads")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "FRAMES", {"train": 2, "val": 2, "test": 8})
        demo.write_roads(folder)
    return folder


@pytest.fixture
def root(roads, tmp_path):
    return shutil.copytree(roads, tmp_path / "données CULane")


def dataset(root, split, **options):
    return CULaneData(root=str(root), batch_size=2, **options).dataset(split)


def test_real_training_sample_equals_the_published_preprocessing():
    root = sample("data/culane")
    data = CULaneData(root=str(root), batch_size=1)
    random.seed(1)
    angle = random.uniform(-3, 3)
    random.seed(1)
    batch = data.on_after_batch_transfer(data.collate([data.dataset("train")[2]]), 0)

    name = "driver_23_30frame/05151649_0422.MP4/01170"
    image = TF.rotate(TF.resize(Image.open(root / f"{name}.jpg"), [288, 800]), angle, InterpolationMode.BILINEAR)
    mask = TF.resize(Image.open(root / f"laneseg_label_w16/{name}.png"), [288, 800], InterpolationMode.NEAREST)
    expected = TF.normalize(TF.to_tensor(image), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(batch["images"][0], expected)
    assert torch.equal(batch["masks"], TF.pil_to_tensor(TF.rotate(mask, angle, fill=255)))
    assert batch["masks"].unique().tolist() == [0, 2, 3, 4, 255]
    assert batch["existence"].tolist() == [[0, 1, 1, 1]]


def test_dummy_batch_is_like_a_real_one(roads):
    data = CULaneData(root=str(roads), batch_size=2, image_size=(32, 64))
    batches = next(iter(data.train_dataloader())), data.dummy_batch()
    real, dummy = ({key: (value.shape, value.dtype) for key, value in batch.items()} for batch in batches)
    assert real == dummy


def test_categories_come_from_the_split_lists(root):
    assert dataset(root, "test").categories == list(demo.CATEGORIES)
    shutil.rmtree(root / "list/test_split")
    assert dataset(root, "test").categories == [None] * 8


def test_files_as_people_save_them(roads, root):
    for path in root.rglob("*.txt"):
        text = re.sub("(?m)^/", "", path.read_text()).replace(" ", " \t").replace("/", "\\").replace("\n", "\r\n\r\n")
        path.write_bytes(text.encode("utf-8-sig"))
    Image.open(root / MASK).convert("RGB").save(root / MASK)
    torch.testing.assert_close(*(dataset(folder, "train", rotation=0)[0] for folder in (roads, root)))
    clean, untidy = ([(item["lanes"], item["categories"]) for item in dataset(top, "test")] for top in (roads, root))
    np.testing.assert_equal(untidy, clean)


def test_spaces_in_listed_paths(root):
    for folder in root, root / "laneseg_label_w16":
        (folder / "driver_demo").rename(folder / "my clips")
    listed = root / "list/train_gt.txt"
    listed.write_text(listed.read_text().replace("driver_demo", "my clips"))
    assert dataset(root, "train")[0]["masks"].shape == (288, 800)


def test_validation_frames_can_come_from_the_labelled_list(root):
    (root / "list/val.txt").unlink()
    shutil.copy(root / "list/train_gt.txt", root / "list/val_gt.txt")
    assert dataset(root, "val")[1]["names"] == "driver_demo/train.MP4/00001.jpg"


@pytest.mark.parametrize(
    ("split", "name"),
    [("test", FRAME), ("test", TRUTH), ("train", MASK), ("val", "list/val.txt"), ("train", "list/train_gt.txt")],
)
def test_a_missing_file_is_named_before_any_is_loaded(root, split, name):
    (root / name).unlink()
    with pytest.raises(InputError, match=re.escape(str(root / name))):
        dataset(root, split)


@pytest.mark.parametrize("line", ["1 2 3", "1,5 590 2,5 580", "x y", "nan 590 2 580", "1e12 590 2 580"])
def test_a_bad_lane_is_named(root, line):
    (root / TRUTH).write_text(f"1 590 2 580\n\n{line}\n")
    with pytest.raises(InputError, match=r"00000\.lines\.txt:3"):
        dataset(root, "test")[0]


@pytest.mark.parametrize("row", ["/a.jpg", "/a.jpg /a.png 1 1 1", "/a.jpg /a.png 0 1 2 0", "/a.jpg /a.png 1 1 1 1 1"])
def test_a_bad_training_row_is_named(root, row):
    (root / "list/train_gt.txt").write_text(row)
    with pytest.raises(InputError, match=r"train_gt\.txt:1"):
        dataset(root, "train")


def test_labels_above_four_are_ignored_unless_they_are_all_there_is(root):
    labels = np.array(Image.open(root / MASK))
    Image.fromarray(np.where(labels == 2, 7, labels)).save(root / MASK)
    values = dataset(root, "train", rotation=0)[0]["masks"].unique().tolist()
    assert 255 in values and not {2, 7} & set(values)
    Image.fromarray(labels * 50).save(root / MASK)
    with pytest.raises(InputError, match="lane slots are 1 to 4"):
        dataset(root, "train")[0]


def test_a_resized_frame_cannot_be_scored(root):
    Image.open(root / FRAME).reduce(2).save(root / FRAME)
    with pytest.raises(InputError, match="820 x 295"):
        dataset(root, "test")[0]


def test_predictions_are_in_the_pixels_of_the_upright_picture(tmp_path):
    (tmp_path / "in/a b").mkdir(parents=True)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("L", (295, 820)).save(tmp_path / "in/a b/é.JPG", exif=turned)
    task, data = components("resa_culane", f"data.predict_path={tmp_path / 'in'}")
    lane = np.array([[800, 589], [900, 389]], np.float32)
    task.write_predictions(next(iter(data.predict_dataloader())), [{2: lane}], tmp_path / "out")

    assert (tmp_path / "out/a b/é.lines.txt").read_text() == "400 294.5 450 194.5 \n"
    assert read_lanes(tmp_path / "out/a b/é.lines.txt")[0].tolist() == (lane / 2).tolist()
    overlay = Image.open(tmp_path / "out/a b/é.JPG.overlay.jpg")
    assert overlay.size == (820, 295) and max(overlay.getpixel((425, 244))) > 150 > max(overlay.getpixel((99, 99)))


def test_pictures_that_would_share_an_output_are_refused(roads, tmp_path):
    for name in "a.jpg", "a.png":
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    with pytest.raises(InputError, match=r"would share a\.lines\.txt"):
        dataset(roads, "predict", predict_path=str(tmp_path))
