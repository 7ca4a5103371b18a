"""The lane recipes through the command line."""

import linecache

import pytest
import torch
from safetrain.recipes.culane.lanes import read_lanes
from safetrain.recipes.culane.metric import LaneF1
from support import components, fit, read_json, safetrain, sample

NAMES = ["resa_culane", "scnn_culane"]


def weights(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def assert_in_place_line(findings, writes):
    (finding,) = findings
    culprit = finding["culprit"]
    assert culprit["file"].endswith("passing.py") and ".add_(" in linecache.getline(culprit["file"], culprit["line"])
    assert finding["writes"] == writes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "writes"), [("resa_culane", 20), ("scnn_culane", 11 + 10 + 49 + 48)])
def test_as_reported_trains_to_the_safe_weights(name, writes, tmp_path):
    short = "trainer.max_steps=4", "task.schedule.warmup_steps=1", "trainer.limit_val_batches=0"
    fit(name, tmp_path / "safe", *short)
    fit(name, tmp_path / "reported", *short, "as_reported=true")
    assert read_json(tmp_path / "safe/findings.json")["findings"] == []
    assert_in_place_line(read_json(tmp_path / "reported/findings.json")["findings"], writes)
    torch.testing.assert_close(weights(tmp_path / "reported"), weights(tmp_path / "safe"))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_export_keeps_the_outputs_at_another_batch_size(name, tmp_path):
    size = "data.image_size=[32,64]"
    network = components(name, size)[0].network.eval()
    torch.save({"model": network.state_dict()}, tmp_path / "upstream.pt")
    arguments = size, f"output_dir={tmp_path / 'out'}", "--checkpoint", tmp_path / "upstream.pt", "--format", "torch"
    safetrain("export", "--config-name", name, *arguments)
    images = torch.randn(3, 3, 32, 64)
    torch.testing.assert_close(torch.export.load(tmp_path / "out/model.pt2").module()(images), network(images))


@pytest.fixture(scope="module", params=NAMES)
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "run"
    fit(request.param, folder)
    return request.param, folder


@pytest.mark.long
def test_demo_learns(trained):
    _, folder = trained
    assert read_json(folder / "metrics.json")["val/f1"] >= 60
    assert read_json(folder / "findings.json")["findings"] == []


@pytest.mark.long
def test_written_predictions_score_what_two_uneven_ranks_do(trained, tmp_path):
    name, folder = trained
    common = "--config-name", name, "--checkpoint", folder / "checkpoints/last.ckpt", "trainer.devices=2"
    safetrain("test", *common, f"output_dir={tmp_path / 'test'}")
    safetrain("predict", *common, f"output_dir={tmp_path / 'predict'}")
    data, metric = components(name)[1], LaneF1()
    for frame in data.dataset("test"):
        written = (tmp_path / "predict/predictions" / frame["names"]).with_suffix(".lines.txt")
        metric.update([read_lanes(written)], [frame["lanes"]], [frame["categories"]])
    expected = {f"test/{key}": float(value) for key, value in metric.compute().items()}
    assert read_json(tmp_path / "test/metrics.json") == pytest.approx({**expected, "demo": True})
    assert {"test/f1_night", "test/fp_cross"} < set(expected) and expected["test/f1"] >= 60


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_full_size_steps_on_real_frames(name, tmp_path):
    settings = "task.pretrained=random", "data.batch_size=1", "data.num_workers=0", "trainer.limit_val_batches=0"
    metrics = fit(name, tmp_path, f"data.root={sample('data/culane')}", "trainer.max_steps=2", *settings)
    assert metrics["step"] == 2 and 0 < metrics["train/loss"] < 10 and not metrics["demo"]
    assert read_json(tmp_path / "findings.json")["findings"] == []
    state = torch.load(tmp_path / "checkpoints/last.ckpt", weights_only=True)["optimizer_states"][0]["state"]
    assert state[0]["momentum_buffer"].norm() > 0


@pytest.mark.long
def test_the_reports_tensor(tmp_path):
    settings = "demo=false", "as_reported=true", "data.batch_size=5"
    safetrain("preflight", "--config-name", "resa_culane", *settings, "--json", tmp_path / "found.json", status=1)
    findings = read_json(tmp_path / "found.json")["findings"]
    assert_in_place_line(findings, 20)
    assert findings[0]["shape"] == [5, 128, 36, 100]


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_demo_learns_in_float16(name, tmp_path):
    assert fit(name, tmp_path, "trainer.accelerator=cuda", "trainer.precision=16-mixed")["val/f1"] >= 60
