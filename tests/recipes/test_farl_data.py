"""Alignment, the warp, augmentation, LaPa's files and the score."""

import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetrain.recipes.farl_lapa import demo, geometry
from safetrain.recipes.farl_lapa.augmentation import Augmentation
from safetrain.recipes.farl_lapa.data import LaPaData
from safetrain.recipes.farl_lapa.files import read_points
from safetrain.recipes.farl_lapa.geometry import TARGETS, TanhWarp
from safetrain.recipes.farl_lapa.metric import FaceF1
from scipy.ndimage import map_coordinates
from support import sample
from torchmetrics.functional.classification import multiclass_f1_score

from safetrain import InputError

POINTS = np.array([(100, 120), (160, 114), (133, 150), (110, 185), (157, 180)])
STILL = Augmentation(angle_sd=0, scale_sd=0, max_shift=0, grey_probability=0, gammas=(1.0,), max_blur=0)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "FACES", {"train": 2, "val": 2, "test": 2})
    demo.write_faces(tmp_path / "Là Pa")
    return tmp_path / "Là Pa"


def lapa(root=None, **options):
    return LaPaData(**{"root": root and str(root), "batch_size": 2, "size": 64, "augmentation": STILL, **options})


def test_warp_has_upstreams_values():
    warp = TanhWarp()
    alignment = warp.align(POINTS)
    np.testing.assert_allclose(alignment[:, :2], [(1.943172, -0.138316), (0.138316, 1.943172)], atol=1e-6)
    np.testing.assert_allclose(alignment[:, 2], (19.7211, -18.1547), atol=1e-4)
    photo = warp.photo_points(alignment)
    np.testing.assert_allclose(photo[0, 0], (-323.98, -262.72), atol=1e-2)
    np.testing.assert_allclose(photo[[256, 400], [256, 100]], [(130.973, 131.763), (51.017, 215.302)], atol=1e-3)
    warped = warp.warped_points(alignment, torch.arange(260.0), torch.arange(300.0))[[0, 150, 299], [0, 133, 259]]
    np.testing.assert_allclose(warped, [(57.734, 41.701), (257.416, 291.717), (448.922, 489.527)], atol=1e-3)


def test_photo_is_sampled_bilinearly_with_black_outside(root):
    item = lapa(root).dataset("val")[0]
    photo = np.asarray(Image.open(item["photos"])) / 255
    x, y = TanhWarp(64).photo_points(item["alignments"]).numpy().transpose(2, 0, 1)
    expected = [map_coordinates(channel, [y, x], order=1, mode="grid-constant") for channel in photo.transpose(2, 0, 1)]
    np.testing.assert_allclose(item["images"], np.stack(expected, axis=2), atol=0.025)
    assert not item["images"][0, 0].any()


def test_logits_are_sampled_before_the_argmax_in_any_bands_and_under_autocast(monkeypatch):
    warp, logits = TanhWarp(32), torch.randn(11, 32, 32, generator=torch.Generator().manual_seed(0))
    alignment = warp.align(POINTS)
    x, y = warp.warped_points(alignment, torch.arange(260.0), torch.arange(300.0)).numpy().transpose(2, 0, 1)
    expected = np.argmax([map_coordinates(one, [y, x], order=1, mode="grid-constant") for one in logits.numpy()], 0)
    monkeypatch.setattr(geometry, "BAND_PIXELS", 260 * 7)
    with torch.autocast("cpu", torch.bfloat16):
        assert (warp.restore_labels(logits, alignment, 300, 260).numpy() != expected).sum() <= 3  # near-ties


def test_training_labels_warp_back_to_the_photos_own(root):
    data = lapa(root, size=512)
    shutil.copytree(root / "train", root / "val", dirs_exist_ok=True)
    warped, item = data.dataset("train")[1]["warped_labels"], data.dataset("val")[1]
    logits = torch.eye(11)[torch.from_numpy(warped).long()].permute(2, 0, 1)
    metric = FaceF1()
    metric.update(data.warp.restore_labels(logits, item["alignments"], *item["shapes"]), item["labels"])
    assert metric.compute()["f1"] > 99.5


def test_real_landmarks_align_near_their_targets():
    faces = lapa(predict_path=str(sample("data/lapa/test")), size=512).dataset("predict")
    assert [item["shapes"] for item in faces] == [(1494, 1424), (496, 486)]
    for face, item in zip(faces.faces, faces):
        aligned = np.c_[face.points, np.ones(5)] @ item["alignments"].T
        assert np.linalg.norm(aligned - TARGETS, axis=1).max() < 35  # the pupils are 120 apart


def test_jitter_has_the_published_distribution():
    random.seed(0)
    matrices = np.array([Augmentation().jitter(np.eye(2, 3), 512) for _ in range(3000)])
    factors, shifts = matrices[:, 0, 0] + 1j * matrices[:, 1, 0], matrices @ (255.5, 255.5, 1) - 255.5
    measured = [np.angle(factors).mean(), np.angle(factors).std(), abs(factors).mean(), abs(factors).std()]
    np.testing.assert_allclose(measured, [0, 0.314, 1, 0.1], atol=0.015)
    np.testing.assert_allclose([shifts.min(0), shifts.max(0)], [(-5.12, -5.12), (5.12, 5.12)], atol=0.03)


def test_grey_gamma_and_blur(monkeypatch):
    image = np.zeros((512, 512, 3), dtype=np.float32)
    image[100, 100] = (1, 0.5, 0.25)
    monkeypatch.setattr(random, "random", lambda: 0.7)  # a blur of floor(5.12 * 0.7) = 3
    expected = np.zeros_like(image)
    expected[99:102, 99:102] = (0.299 + 0.587 * 0.5 + 0.114 * 0.25) ** 2 / 9
    np.testing.assert_allclose(Augmentation(grey_probability=1, gammas=(2.0,)).degrade(image), expected, atol=1e-6)


def test_published_epoch_has_455_full_batches_that_cover_every_image():
    ranks = [lapa(batch_size=5).arrange(range(18_168), rank, 8, np.random.default_rng(0)) for rank in range(8)]
    assert np.shape(ranks) == (8, 455, 5)
    assert len(np.unique(ranks)) == 18_168


def test_dummy_batch_is_like_a_real_one(root):
    data = lapa(root, augmentation=Augmentation())
    real, dummy = next(iter(data.train_dataloader())), data.dummy_batch()
    assert {k: (v.shape, v.dtype) for k, v in real.items()} == {k: (v.shape, v.dtype) for k, v in dummy.items()}


def test_files_as_people_save_them_give_the_same_sample(root):
    clean = lapa(root).dataset("val")[0]
    photo, labels, landmarks = (
        next((root / "val" / kind).glob("demo_0.*")) for kind in ("images", "labels", "landmarks")
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(photo).transpose(Image.Transpose.ROTATE_90).save(photo.with_suffix(".PNG"), exif=exif)
    Image.open(labels).convert("RGB").save(labels.with_suffix(".PNG"))
    text = "\ufeff" + landmarks.read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
    landmarks.with_suffix(".TXT").write_bytes(text.encode())
    for file in (photo, labels, landmarks):
        file.unlink()
    (photo.parent / "._demo_0.jpg").write_bytes(b"\0")
    faces = lapa(root).dataset("val")
    assert len(faces) == 2
    assert np.array_equal(faces[0]["images"], clean["images"]) and torch.equal(faces[0]["labels"], clean["labels"])


@pytest.mark.parametrize("file", ["labels/demo_1.png", "landmarks/demo_1.txt"])
def test_missing_file_is_named_before_any_sample_loads(root, file):
    (root / "train" / file).unlink()
    with pytest.raises(InputError, match=f"there is no file .*train/{file}"):
        lapa(root).dataset("train")


def test_wrong_root_is_explained(root):
    with pytest.raises(InputError, match=r"data\.root must be the LaPa folder"):
        lapa(root.parent).dataset("train")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no numbers"),
        ("106\n" + "1 2\n" * 105, "211 numbers"),
        ("68\n" + "1 2\n" * 68, "starting with 68"),
        ("5\n1 2\n\n1,5 2\n", "line 4: `1,5`"),
        ("5\n1 nan\n", "line 2: `nan`"),
        ("5\n" + "3 3\n" * 5, "on one point"),
    ],
)
def test_bad_landmarks_are_named(tmp_path, text, cause):
    (tmp_path / "face.txt").write_text(text)
    with pytest.raises(InputError, match=f"face.txt.*{cause}"):
        read_points(tmp_path / "face.txt")


@pytest.mark.parametrize(
    ("change", "cause"), [(lambda x: x.point(lambda v: v * 11), "label 110"), (lambda x: x.resize((9, 7)), "is 9 x 7")]
)
def test_bad_label_maps_are_named(root, change, cause):
    file = root / "val" / "labels" / "demo_0.png"
    change(Image.open(file)).save(file)
    with pytest.raises(InputError, match=f"demo_0.png.*{cause}"):
        lapa(root).dataset("val")[0]


def test_predict_needs_landmarks_but_no_labels(root, tmp_path):
    shutil.rmtree(root / "test" / "labels")
    expected = lapa(root).dataset("predict")[0]["images"]
    loose = shutil.copy(root / "test/images/demo_0.jpg", tmp_path / "me.jpg")
    with pytest.raises(InputError, match=r"has no landmarks: there is no file .*me\.txt"):
        lapa(predict_path=str(loose)).dataset("predict")
    np.savetxt(tmp_path / "me.txt", read_points(root / "test/landmarks/demo_0.txt"), header="5", comments="")
    for path in (loose, root / "test", root / "test/images", root / "test/images/demo_0.jpg"):
        assert np.array_equal(lapa(predict_path=str(path)).dataset("predict")[0]["images"], expected)


def test_f1_pools_the_pixels_of_all_photos():
    torch.manual_seed(0)
    truths = [torch.randint(11, shape, dtype=torch.uint8) for shape in ((9, 7), (30, 41))]
    guesses = [truths[0], truths[1].where(torch.rand(30, 41) < 0.5, truths[1].roll(1))]
    metric = FaceF1()
    for guess, truth in zip(guesses, truths):
        metric.update(guess, truth)
    pooled = [torch.cat([labels.flatten().long() for labels in photos]) for photos in (guesses, truths)]
    expected = 100 * multiclass_f1_score(*pooled, 11, average=None)[1:].numpy()
    assert [float(value) for value in metric.compute().values()] == pytest.approx([expected.mean(), *expected])


def test_class_absent_from_both_sides_stays_out_of_the_mean():
    metric = FaceF1()
    metric.update(torch.tensor([[0, 1, 1, 6]]), torch.tensor([[0, 1, 1, 0]]))
    scores = metric.compute()
    assert (scores["f1"], scores["f1_skin"], scores["f1_nose"]) == (50, 100, 0) and scores["f1_hair"].isnan()
