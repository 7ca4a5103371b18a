"""The verbs that take a config, as a user types them."""

import csv
import os
import shutil
import subprocess
import sys

import pytest
import torch
from marks import source
from support import REPOSITORY, components, fit, python, read_json, safetrain, sample

from safetrain.findings.finding import Finding

pytestmark = pytest.mark.slow
NAME = "edgeai_mbv3lite"
CONFIG = ("--config-name", NAME)
SHORT = ("trainer.max_steps=3", "data.batch_size=8")


def weights(folder):
    return torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["state_dict"]


def test_the_demo_learns_and_its_checkpoint_serves_every_verb(tmp_path):
    run = tmp_path / "run"
    output = safetrain("fit", *CONFIG, f"output_dir={run}").stdout
    metrics = read_json(run / "metrics.json")
    assert metrics["val/top1"] >= 80 and metrics["demo"] is True
    assert read_json(run / "findings.json")["findings"] == []
    assert "no findings" in output and "waiting for data" in output
    for pattern in ("config.yaml", "curves.png", "predictions.png", "logs/tensorboard/*/events*"):
        assert next(run.glob(pattern)).stat().st_size
    with next(run.glob("logs/csv/*/metrics.csv")).open() as log:
        waits = [float(row["speed/data_wait_percent"]) for row in csv.DictReader(log) if row["speed/samples_per_s"]]
    assert waits and all(0 < wait < 100 for wait in waits)
    assert "error" in safetrain("fit", *CONFIG, f"output_dir={run}", status=2).stdout

    trained = (*CONFIG, "--checkpoint", run / "checkpoints/last.ckpt")
    safetrain("test", *trained, f"output_dir={tmp_path / 'test'}", "trainer.devices=2", "data.batch_size=19")
    assert read_json(tmp_path / "test/metrics.json")["test/top1"] == pytest.approx(metrics["val/top1"])

    safetrain("predict", *trained, f"output_dir={tmp_path / 'predict'}")
    records = read_json(tmp_path / "predict/predictions/top5.json")
    right = [record["image"].partition("/")[0] == record["classes"][0] for record in records]
    assert 100 * sum(right) / len(right) == pytest.approx(metrics["val/top1"])

    onnxruntime = pytest.importorskip("onnxruntime")
    safetrain("export", *trained, f"output_dir={tmp_path / 'export'}")
    task, _ = components(NAME)
    task.load_state_dict(weights(run))
    images = torch.randn(5, 3, 64, 64)
    (from_onnx,) = (session := onnxruntime.InferenceSession(tmp_path / "export/model.onnx")).run(
        None, {session.get_inputs()[0].name: images.numpy()}
    )
    exported = [torch.export.load(tmp_path / "export/model.pt2").module()(images), torch.from_numpy(from_onnx)]
    torch.testing.assert_close(exported, [task.network.eval()(images)] * 2, rtol=1e-3, atol=1e-3)


def test_the_reported_fault_is_named_and_trains_to_the_safe_weights(tmp_path):
    output = safetrain("preflight", *CONFIG, "as_reported=true", "--json", tmp_path / "found.json", status=1).stdout
    (finding,) = map(Finding.from_json, read_json(tmp_path / "found.json")["findings"])
    assert "Dropout" in source(finding.culprit) and "ReLU" in source(finding.saved_by)
    assert (finding.culprit.module, finding.saved_by.module) == ("network.classifier.2", "network.classifier.1")
    assert finding.shape == [32, 1280] and "error[ST101]" in output

    safetrain("fit", *CONFIG, "--multirun", "as_reported=false,true", *SHORT, f"output_dir={tmp_path / 'sweep'}")
    safe, reported = tmp_path / "sweep/0", tmp_path / "sweep/1"
    assert [finding["repaired"] for finding in read_json(reported / "findings.json")["findings"]] == [True]
    torch.testing.assert_close(weights(reported), weights(safe), rtol=0, atol=0)


def test_the_full_size_model_trains_on_real_files_on_two_ranks(tmp_path):
    settings = ("data.batch_size=4", "trainer.max_steps=4", "trainer.devices=2", "data.num_workers=1")
    metrics = fit(NAME, tmp_path, f"data.root={sample('data/imagenet')}", *settings)
    assert (metrics["step"], metrics["demo"]) == (4, False)
    assert weights(tmp_path)["network.classifier.3.weight"].shape == (1000, 1280)


def test_a_published_classifier_gives_its_listed_predictions(tmp_path):
    root = sample("data/imagenet")
    if python("-c", "import timm; timm.create_model('resnet18.a1_in1k', True)", status=None).returncode:
        pytest.skip("needs timm's resnet18.a1_in1k")
    model = ("model=timm", "model.pretrained=true", "data.eval_resize=235", "data.interpolation=bicubic")
    data = (f"data.root={root}", f"data.class_index={root / 'wnid_to_index.json'}", "data.num_workers=0")
    safetrain("validate", *CONFIG, *model, *data, f"output_dir={tmp_path / 'scores'}")
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert (metrics["val/top1"], metrics["val/top5"]) == pytest.approx((100 * 36 / 48, 100 * 45 / 48))
    safetrain("predict", *CONFIG, *model, *data, f"data.predict_path={root}", f"output_dir={tmp_path / 'classes'}")
    with (root / "resnet18_a1_in1k_predictions.csv").open() as file:
        listed = {row[0]: int(row[2]) for row in list(csv.reader(file))[1:]}
    records = read_json(tmp_path / "classes/predictions/top5.json")
    assert {record["image"]: record["labels"][0] for record in records} == listed


OWN_CONFIG = """
defaults: [edgeai_mbv3lite, _self_]
model: {_target_: mine.network}
optimizer: {_target_: apex.optimizers.FusedSGD}
"""
OWN_NETWORK = """
from torch import nn
def network(**_):
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Flatten(), nn.Linear(256, 6))
"""
# It has the habits that apex's source shows: writes that leave versions alone, and a `zero_grad` with no argument.
APEX_STAND_IN = """
import torch
class FusedSGD(torch.optim.Optimizer):
    def __init__(self, params, lr, momentum=0.0, weight_decay=0.0):
        super().__init__(params, {"lr": lr})
    def zero_grad(self):
        super().zero_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.add_(parameter.grad, alpha=-group["lr"])
        return loss
"""


def test_a_users_own_network_and_an_optimizer_like_apexs(tmp_path):
    (tmp_path / "apex").mkdir()
    for name, text in {"own.yaml": OWN_CONFIG, "mine.py": OWN_NETWORK, "apex/optimizers.py": APEX_STAND_IN}.items():
        (tmp_path / name).write_text(text)
    common = (*SHORT, "--config-dir", tmp_path, "optimizer.momentum=0", "optimizer.weight_decay=0")
    fit("own", tmp_path / "theirs", *common, "~optimizer.fused")
    fit("own", tmp_path / "torch", *common, "optimizer._target_=torch.optim.SGD")
    torch.testing.assert_close(weights(tmp_path / "theirs"), weights(tmp_path / "torch"))


def test_a_wheel_works_outside_the_checkout(tmp_path, monkeypatch):
    sources, site = tmp_path / "sources", tmp_path / "site"
    shutil.copytree(REPOSITORY, sources, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info"))
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, sources)
    shutil.rmtree(sources)
    # Without `site`, an editable install cannot fill in for what the wheel lacks.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), *(path for path in sys.path if "-packages" in path)]))

    def installed(*arguments):
        command = [sys.executable, "-S", "-m", "safetrain", *arguments]
        return subprocess.run(command, cwd=tmp_path, check=True, text=True, stdout=subprocess.PIPE).stdout

    assert "## Corrected" in installed("explain", "ST101")
    assert "no findings" in installed("preflight", *CONFIG)
    for package, folder in {"": "safetrain", "recipes": "recipes", "configs": "configs"}.items():
        files = [path for suffix in ("py", "yaml") for path in (REPOSITORY / folder).rglob(f"*.{suffix}")]
        assert all((site / "safetrain" / package / path.relative_to(REPOSITORY / folder)).exists() for path in files)


FAST_PATHS = ("task.channels_last=true", "optimizer.fused=true", "task.compile=true")


@pytest.mark.long
@pytest.mark.parametrize(
    ("fast_path", "accelerator"),
    [
        *((path, "cpu") for path in FAST_PATHS),
        *(pytest.param(path, "cuda", marks=pytest.mark.cuda) for path in (*FAST_PATHS, "task.compile=cuda_graphs")),
    ],
)
def test_a_fast_path_trains_as_the_plain_one_and_is_still_repaired(fast_path, accelerator, tmp_path):
    # A CUDA graph is replayed from its third step on, and more steps need a rate at which rounding does not grow.
    steps, rate = (5, 0.05) if "cuda_graphs" in fast_path else (1, 10)
    common = ("model=mbv3lite_small", f"trainer.max_steps={steps}", f"optimizer.lr={rate}")
    common += (f"trainer.accelerator={accelerator}",)
    plain = (*common, "model.dropout=1e-9", "task.channels_last=false", "optimizer.fused=false")
    fit(NAME, tmp_path / "plain", *plain)
    for folder, fault in (("fast", "false"), ("repaired", "true")):
        fit(NAME, tmp_path / folder, *plain, fast_path, f"as_reported={fault}", timeout=1200)
        torch.testing.assert_close(weights(tmp_path / folder), weights(tmp_path / "plain"), rtol=1e-2, atol=2e-3)
        assert len(read_json(tmp_path / folder / "findings.json")["findings"]) == (fault == "true")
