"""The HTC recipes through the command line."""

import json
import linecache
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetrain.recipes.htc.demo import write_shapes
from support import components, fit, read_json, safetrain, sample

from safetrain import InputError
from safetrain.cli.main import main
from safetrain.training.checkpoints import load_for_evaluation

BRIEFLY = ("trainer.max_steps=3", "trainer.limit_val_batches=2")


def last(folder):
    return folder / "checkpoints/last.ckpt"


def trained(folder):
    return torch.load(last(folder), weights_only=True)["state_dict"]


def evaluate(verb, run, folder, *overrides, name="htc_coco"):
    assert main([verb, "--config-name", name, f"--checkpoint={last(run)}", f"output_dir={folder}", *overrides]) == 0


def the_semantic_sum(findings):
    [finding] = read_json(findings)["findings"]
    assert linecache.getline(finding["culprit"]["file"], finding["culprit"]["line"]).strip() == "fused += lateral"
    assert "semantic_head.lateral_convs.1" in finding["saved_by"]["module"] and finding["writes"] == 4
    return finding


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    write_shapes(root)
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("htc") / "run"
    fit("htc_coco", folder)
    return folder


def test_categories_must_fit_the_model_and_the_checkpoint(shapes, monkeypatch):
    def task_on_shapes(*overrides):
        task, data = components("htc_coco", f"data.root={shapes}", "demo=true", *overrides)
        monkeypatch.setattr(type(task), "trainer", SimpleNamespace(datamodule=data))
        return task

    with pytest.raises(InputError, match=r"set model\.num_classes=3"):
        task_on_shapes("model.num_classes=2").build_metric()
    task = task_on_shapes()
    task.load_upstream({"meta": {"CLASSES": ("triangle", "disc", "diamond")}, "state_dict": task.network.state_dict()})
    with pytest.raises(InputError, match="in order of id"):
        task.build_metric()
    task.categories = {1: "disc", 3: "triangle", 7: "diamond"}
    with pytest.raises(InputError, match=r"category 3 is `diamond`.*knows it as `triangle`"):
        task.build_metric()


@pytest.mark.slow
def test_the_resnet_demo_learns_and_raises_nothing(run):
    assert read_json(run / "metrics.json")["val/mask_ap"] >= 50
    assert not read_json(run / "findings.json")["findings"]


@pytest.mark.long
def test_the_cbv2_demo_learns_and_raises_nothing(tmp_path):
    assert fit("htc_cbv2_coco", tmp_path)["val/mask_ap"] >= 50
    assert not read_json(tmp_path / "findings.json")["findings"]


@pytest.mark.slow
def test_pycocotools_gives_the_predicted_files_the_runs_figures(run, shapes, tmp_path):
    evaluate("predict", run, tmp_path)
    truths, metrics = COCO(shapes / "annotations/instances_val2017.json"), read_json(run / "metrics.json")
    for kind, field in (("box", "bbox"), ("mask", "segm")):
        evaluation = COCOeval(truths, truths.loadRes(str(tmp_path / f"predictions/{field}.json")), field)
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
        expected = [metrics[f"val/{kind}_{name}"] for name in ("ap", "ap_small")]
        assert 100 * evaluation.stats[[0, 3]] == pytest.approx(expected, abs=0.05)


@pytest.mark.slow
def test_predicting_on_a_folder_with_augmentation(run, shapes, tmp_path):
    (tmp_path / "photos/deep é").mkdir(parents=True)
    Image.open(shapes / "val2017/000000000001.jpg").resize((300, 300)).convert("CMYK").save(tmp_path / "photos/a.JPG")
    Image.new("I;16", (500, 3)).save(tmp_path / "photos/deep é/a.png")
    evaluate("predict", run, tmp_path / "out", f"data.predict_path={tmp_path}/photos", "data.test_augmentation=true")
    folder = tmp_path / "out/predictions"
    assert [image["file_name"] for image in read_json(folder / "images.json")["images"]] == ["a.JPG", "deep é/a.png"]
    assert Image.open(folder / "overlays/deep é/a.png.jpg").size == (500, 3)
    best = read_json(folder / "segm.json")[0]
    assert best["image_id"] == 1 and best["segmentation"]["size"] == [300, 300] and best["score"] > 0.5


@pytest.mark.slow
def test_two_ranks_train_under_amp_when_one_has_no_truth(shapes, tmp_path):
    content = read_json(shapes / "annotations/instances_train2017.json")
    wide = [image["id"] for image in content["images"] if image["width"] > image["height"]][:2]
    content["annotations"] = [
        annotation | {"iscrowd": int(annotation["image_id"] == wide[0])}
        for annotation in content["annotations"]
        if annotation["image_id"] in wide
    ]
    (tmp_path / "two.json").write_text(json.dumps(content))
    data = (f"data.root={shapes}", "demo=true", f"data.train_annotations={tmp_path}/two.json")
    settings = ("trainer.devices=2", "trainer.precision=bf16-mixed", "model.box_head=4conv_giou")
    metrics = fit("htc_cbv2_coco", tmp_path / "run", *data, *settings, *BRIEFLY)
    weights = trained(tmp_path / "run")
    assert metrics["step"] == 3 and not read_json(tmp_path / "run/findings.json")["findings"]
    assert weights["network.roi_head.mask_head.2.conv_logits.bias"].any()
    assert all(value.isfinite().all() for value in weights.values())


@pytest.mark.parametrize(
    "name", [pytest.param("htc_coco", marks=pytest.mark.slow), pytest.param("htc_cbv2_coco", marks=pytest.mark.long)]
)
def test_the_reported_sum_is_one_finding_and_is_repaired_exactly(name, tmp_path):
    safetrain("preflight", "--config-name", name, "as_reported=true", "--json", tmp_path / "found.json", status=1)
    the_semantic_sum(tmp_path / "found.json")
    for reported in ("false", "true"):
        fit(name, tmp_path / reported, f"as_reported={reported}", *BRIEFLY)
    assert the_semantic_sum(tmp_path / "true/findings.json")["repaired"]
    torch.testing.assert_close(trained(tmp_path / "true"), trained(tmp_path / "false"), rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize("name", ["htc_coco", "htc_cbv2_coco"])
def test_at_full_width_the_finding_is_the_reports(name, tmp_path):
    size = ("demo=false", "data.batch_size=1", "data.train_short_sides=[544,544]")
    safetrain("preflight", "--config-name", name, "as_reported=true", *size, f"--json={tmp_path}/found.json", status=1)
    assert the_semantic_sum(tmp_path / "found.json")["shape"] == [1, 256, 68, 92]


@pytest.mark.long
@pytest.mark.parametrize("name", ["htc_coco", "htc_cbv2_coco"])
def test_exports_detect_as_the_network_does(name, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    fit(name, tmp_path / "run", "trainer.max_steps=30", "trainer.limit_val_batches=0")
    evaluate("export", tmp_path / "run", tmp_path / "out", name=name)
    task, data = components(name)
    load_for_evaluation(task, last(tmp_path / "run"))
    program = torch.export.load(tmp_path / "out/model.pt2").module()
    session = runtime.InferenceSession(tmp_path / "out/model.onnx")
    for count in (1, 3):
        [view] = data.collate([data.dataset("val")[index] for index in range(count)]).views
        pixels = torch.zeros(count, 128, 128, 3, dtype=torch.uint8)
        pixels[:, : view.pixels.shape[1], : view.pixels.shape[2]] = view.pixels
        expected = task.eval().network.detect([view._replace(pixels=pixels)])
        from_onnx = session.run(None, {"pixels": pixels.numpy(), "sizes": view.sizes.numpy()})
        for found in (program(pixels, view.sizes), map(torch.from_numpy, from_onnx)):
            torch.testing.assert_close(list(found), list(expected), atol=2e-3, rtol=0)


@pytest.mark.long
def test_three_real_images_are_overfitted(tmp_path):
    """Targets, decoding and pasting agree, on real photographs and at a scale other than 1."""
    three = "annotations/instances_val2017_with_stuff.json"
    settings = f"""
        demo=true data.train_images=val2017 data.train_annotations={three} data.val_annotations={three}
        data.batch_size=3 data.train_long_side=480 data.train_short_sides=[320,320] data.test_size=[480,320]
        model.num_classes=80 model.width=32 model.hidden_width=256 model.roi_samples=96 model.detections=100
        model.train_proposals=300 model.test_proposals=300
        optimizer=adamw optimizer.lr=2e-3 trainer.max_steps=200 trainer.check_val_every_n_epoch=100
    """
    metrics = fit("htc_coco", tmp_path, f"data.root={sample('data/coco')}", *settings.split(), timeout=3000)
    assert metrics["val/box_ap50"] > 50 and metrics["val/mask_ap50"] > 50
