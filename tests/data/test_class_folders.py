import json

import pytest
from PIL import Image
from safetrain.recipes.imagenet.folders import read_class_index
from support import components, sample
from torchvision.datasets import ImageFolder

from safetrain import InputError


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / name, "PNG")


def index(root, split, *overrides):
    _, data = components("edgeai_mbv3lite", "model=mbv3lite_small", f"data.root={root}", *overrides)
    images = data.dataset(split)
    return [(images[number]["names"], images[number]["labels"]) for number in range(len(images))]


def test_real_folders_are_indexed_as_torchvision_indexes_them():
    root = sample("data/imagenet")
    assert [(f"{root}/val/{name}", label) for name, label in index(root, "val")] == ImageFolder(root / "val").samples


def test_litter_changes_no_label(tmp_path):
    root = tmp_path / "my dätä [1]"
    write(root, "train/a é/1.JPEG", "train/b/1.png", "val/a é/1.JPG", "val/b/it's.jpeg")
    write(root, "train/.ipynb_checkpoints/1.jpg", "val/._b", "val/b/._it's.jpeg", "val/.DS_Store")
    assert index(root, "val") == [("a é/1.JPG", 0), ("b/it's.jpeg", 1)]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/a/1.jpg", "val/ILSVRC2012_val_00000001.JPEG"], "outside any class folder.*Move each image"),
        (["train/a/1.jpg", "val/a/1.jpg", "val/2.jpg"], r"outside any class folder \(first: 2.jpg\)"),
        (["train/a/1.jpg", "train/b/1.jpg", "val/b/1.jpg"], "different classes.*first `a`.*data.class_index"),
        (["train/a/1.jpg", "val/a/notes.txt"], "val/a holds no images"),
        (["train/n01440764.tar", "val/a/1.jpg"], "unpack"),
        (["train/a/1.jpg"], "no `val` folder"),
    ],
)
def test_a_wrong_layout_says_what_to_do(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        index(tmp_path, "val")


@pytest.mark.parametrize("labels", [{"a": 7, "b": 3.0}, {"7": ["a", "tench"], "3": ["b", "goldfish"]}])
def test_a_class_index_as_windows_saves_it(tmp_path, labels):
    write(tmp_path, "val/a/1.jpg", "val/b/1.jpg")
    (tmp_path / "index.json").write_text(json.dumps(labels, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert index(tmp_path, "val", f"data.class_index={tmp_path}/index.json") == [("a/1.jpg", 7), ("b/1.jpg", 3)]


@pytest.mark.parametrize("label", ["-1", "1.5", "null", "NaN", "true", '"n/a"'])
def test_a_bad_label_is_named_with_its_class(tmp_path, label):
    (tmp_path / "index.json").write_text(f'{{"a": 0, "b": {label}}}')
    with pytest.raises(InputError, match=r"index\.json gives `b` the label"):
        read_class_index(tmp_path / "index.json")
