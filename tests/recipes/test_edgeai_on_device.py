"""`data.on_device=true` against torchvision's own transforms on Pillow's pictures, with the same random numbers."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetrain.recipes.edgeai_mbv3lite.on_device import OPERATIONS
from support import components, sample
from torchvision import transforms
from torchvision.transforms.autoaugment import _apply_op

from safetrain import InputError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def smooth_picture(seed, size=(90, 70)):
    noise = np.random.default_rng(seed).integers(30, 220, (5, 6, 3), np.uint8)
    return Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture
def root(tmp_path):
    for split, count in ("train", 40), ("val", 1):
        for label, name in enumerate("ab"):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(count):
                picture = smooth_picture([label, number], (60 + number, 110 - number))
                picture.save(tmp_path / split / name / f"{number}.JPEG", quality=95, subsampling=0)
    return tmp_path


def epoch(root, device, *overrides):
    _, data = components("edgeai_mbv3lite", f"data.root={root}", "data.batch_size=16", "data.num_workers=0", *overrides)
    loader = data.train_dataloader()
    if data.on_device:
        loader = data.training_loader(
            loader.dataset.samples, loader.dataset.collate, kind=type(loader), finish=loader.finish, device=device
        )
    return list(loader)


def differences(root, device, *overrides):
    """Each image's mean absolute difference between the two paths, in levels of 255."""
    plain, fast = (epoch(root, torch.device(device), *overrides, f"data.on_device={on}") for on in (False, True))
    assert [batch["names"] for batch in plain] == [batch["names"] for batch in fast]
    assert all(torch.equal(a["labels"], b["labels"]) and b["images"].device.type == device for a, b in zip(plain, fast))
    gaps = [a["images"].float() - b["images"].cpu().float() for a, b in zip(plain, fast)]
    return torch.cat(gaps).abs().mean((1, 2, 3))


@pytest.mark.parametrize("device", DEVICES)
def test_each_operation_of_the_policy_is_pillows(device):
    policy = transforms.AutoAugment()
    pictures = [smooth_picture(seed, (64, 64)) for seed in range(3)]
    images = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).to(device)
    for name, _, level in {step for pair in policy.policies for step in pair}:
        magnitudes, signed = policy._augmentation_space(10, (64, 64))[name]
        for sign in (1, -1)[: 1 + signed]:
            magnitude = 0.0 if level is None else sign * float(magnitudes[level])
            expected = np.stack([_apply_op(item, name, magnitude, policy.interpolation, None) for item in pictures])
            result = OPERATIONS[name](images, magnitude).permute(0, 2, 3, 1).cpu().numpy()
            assert np.abs(result.astype(int) - expected).mean() < 1, (name, magnitude)


@pytest.mark.parametrize("device", DEVICES)
def test_every_image_gets_its_own_crop_flip_and_policy(root, device):
    assert differences(root, device, "data.image_size=48", "data.augmentation.auto_augment=false").max() < 1
    assert differences(root, device, "data.image_size=48").max() < 5  # equalising stretches a difference of one level


@pytest.mark.parametrize("device", DEVICES)
def test_real_photographs(tmp_path, device):
    for split in "train", "val":
        shutil.copytree(sample("data/imagenet/train"), tmp_path / split)
    assert differences(tmp_path, device).median() < 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("alone", [False, True])
def test_files_that_are_not_plain_jpegs(root, device, alone):
    for path in list((root / "train").rglob("*.JPEG"))[:: 1 if alone else 3]:
        picture, kind = smooth_picture(int(path.stem)), int(path.stem) % 4
        options = [{"format": "PNG"}, {}, {}, {"progressive": True}][kind]
        picture.convert(["RGB", "L", "CMYK", "RGB"][kind]).save(path, **options)
    assert differences(root, device, "data.image_size=48", "data.augmentation.auto_augment=false").max() < 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-200], lambda data: b"", lambda data: data.replace(b"\xff\xc4\x00\x1f", b"\xff\xc4\0\4")],
)
def test_a_damaged_file_is_named(root, damage):
    path = root / "train/b/7.JPEG"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"b/7\.JPEG"):
        epoch(root, torch.device("cpu"), "data.on_device=true")
