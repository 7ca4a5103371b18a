"""The recipe through the command line."""

import linecache
import shutil
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from safetrain.recipes.farl_lapa.demo import write_faces
from support import components, fit, read_json, safetrain, sample
from torchmetrics.functional.classification import multiclass_f1_score

from safetrain import InputError
from safetrain.cli.main import main

CONFIG = ("--config-name", "farl_lapa")


def weights(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def only_finding(path):
    (finding,) = read_json(path)["findings"]
    assert "laterals[level] += above" in linecache.getline(finding["culprit"]["file"], finding["culprit"]["line"])
    assert "lateral_convs.2" in finding["saved_by"]["module"]
    return finding


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("farl") / "run"
    fit("farl_lapa", folder)
    return folder


def with_checkpoint(verb, demo, folder, *more):
    return [verb, *CONFIG, "--checkpoint", str(demo / "checkpoints/last.ckpt"), f"output_dir={folder}", *more]


def test_full_size_stops_without_its_backbone(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", Mock(side_effect=URLError("offline")))
    with torch.device("meta"):
        task, _ = components("farl_lapa", f"data.root={tmp_path}")
    with pytest.raises(InputError, match=r"(?s)LAIONFace20M-ep16\.pth.*task\.pretrained=random"):
        task.load_pretrained()


def test_batch_of_one_is_explained():
    task, data = components("farl_lapa", "data.batch_size=1")
    with pytest.raises(InputError, match=r"data\.batch_size must be at least 2"):
        task.losses(data.dummy_batch())


@pytest.mark.slow
def test_demo_learns_with_no_finding(demo):
    metrics = read_json(demo / "metrics.json")
    assert metrics["demo"] and metrics["val/f1"] >= 60
    assert read_json(demo / "findings.json")["findings"] == []


@pytest.mark.slow
def test_two_ranks_score_the_predicted_files_once_each(demo, tmp_path):
    safetrain(*with_checkpoint("test", demo, tmp_path / "test", "trainer.devices=2"))  # 33 photos, so one is padding
    assert main(with_checkpoint("predict", demo, tmp_path / "predict")) == 0
    write_faces(tmp_path / "LaPa")
    guesses, truths = [], []
    for file in (tmp_path / "LaPa/test/labels").iterdir():
        stem = tmp_path / "predict/predictions" / file.stem
        assert Image.open(f"{stem}.jpg.overlay.jpg").size == Image.open(file).size
        guesses.append(np.ravel(Image.open(f"{stem}.jpg.labels.png")))
        truths.append(np.ravel(Image.open(file)))
    scores = multiclass_f1_score(*(torch.from_numpy(np.concatenate(x)).long() for x in (guesses, truths)), 11, None)
    expected = 100 * float(scores[1:].mean())
    assert read_json(tmp_path / "test/metrics.json")["test/f1"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_exports_give_the_averaged_networks_logits(demo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    assert main(with_checkpoint("export", demo, tmp_path)) == 0
    task, _ = components("farl_lapa")
    task.load_state_dict(weights(demo))
    program, session = torch.export.load(tmp_path / "model.pt2"), runtime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 3):
        images = torch.rand(count, 3, 96, 96)
        onnx_logits = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
        for logits in (program.module()(images), onnx_logits):
            torch.testing.assert_close(logits, task.averaged(images), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_reported_form_is_one_finding_and_trains_to_the_safe_weights(tmp_path):
    safetrain("preflight", *CONFIG, "as_reported=true", "--json", tmp_path / "found.json", status=1)
    assert only_finding(tmp_path / "found.json")["shape"] == [8, 32, 10, 10]
    fit("farl_lapa", tmp_path / "safe", "trainer.max_steps=4")
    fit("farl_lapa", tmp_path / "reported", "trainer.max_steps=4", "as_reported=true")
    assert only_finding(tmp_path / "reported/findings.json")["repaired"]
    torch.testing.assert_close(weights(tmp_path / "reported"), weights(tmp_path / "safe"), rtol=0, atol=0)


@pytest.mark.long
def test_full_size_finding_shows_the_reported_tensor(tmp_path):
    settings = ["demo=false", "as_reported=true", "data.batch_size=3"]
    safetrain("preflight", *CONFIG, *settings, "--json", tmp_path / "found.json", status=1, timeout=3000)
    assert only_finding(tmp_path / "found.json")["shape"] == [3, 768, 28, 28]


@pytest.mark.long
def test_full_size_trains_on_real_photos(tmp_path):
    """The two photos with landmarks have no label maps, so each gets a box of skin round its landmarks."""
    shutil.copytree(sample("data/lapa/test"), tmp_path / "LaPa/train", copy_function=shutil.copyfile)
    split = tmp_path / "LaPa/train"
    split.chmod(0o755)
    (split / "labels").mkdir()
    for photo in (split / "images").iterdir():
        points = np.loadtxt(split / "landmarks" / f"{photo.stem}.txt", skiprows=1, dtype=int)
        labels = Image.new("L", Image.open(photo).size)
        labels.paste(1, (*points.min(0), *points.max(0)))
        labels.save(split / "labels" / f"{photo.stem}.png")
    (tmp_path / "LaPa/val").symlink_to(split)
    settings = ["task.pretrained=random", "data.batch_size=2", "data.num_workers=0", "trainer.max_steps=1"]
    metrics = fit("farl_lapa", tmp_path / "run", f"data.root={tmp_path / 'LaPa'}", *settings, timeout=3000)
    assert not metrics["demo"] and metrics["train/loss"] == pytest.approx(np.log(11), abs=0.7)
    assert read_json(tmp_path / "run/findings.json")["findings"] == []
