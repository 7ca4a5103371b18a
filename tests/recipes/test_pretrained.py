"""Downloads here are from files and mocks."""

from unittest.mock import Mock
from urllib.error import URLError

import pytest
import timm
import torch
from safetrain.recipes.pretrained import pretrained_state
from torchvision.models import ResNet50_Weights

from safetrain import InputError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))


def saved(path, content):
    path.parent.mkdir(exist_ok=True)
    torch.save(content, path)
    return path


def test_only_random_gives_no_weights():
    assert pretrained_state("random", "task.pretrained") is None


@pytest.mark.parametrize("wrapper", [None, "state_dict", "model"])
def test_file_is_unwrapped(tmp_path, wrapper):
    state = {"w": torch.tensor(3)}
    file = saved(tmp_path / "w.pth", {wrapper: state, "epoch": 1} if wrapper else state)
    assert pretrained_state(str(file), "task.pretrained") == state


def test_urls_are_cached_apart_even_with_one_file_name(tmp_path):
    files = {name: saved(tmp_path / name / "w.pth", {name: torch.tensor(1)}) for name in ("a", "b")}
    names = {name: file.as_uri() for name, file in files.items()}
    for name, file in files.items():
        assert list(pretrained_state(name, "task.pretrained", names)) == [name]
        file.unlink()
        assert list(pretrained_state(file.as_uri(), "task.pretrained")) == [name]


def test_torchvision_name_shares_torchvisions_cache(tmp_path, monkeypatch):
    download = Mock(side_effect=lambda url, path: torch.save({"w": torch.tensor(1)}, path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    assert list(pretrained_state("ResNet50_Weights.IMAGENET1K_V1", "task.pretrained")) == ["w"]
    cached = tmp_path / "hub/checkpoints/resnet50-0676ba61.pth"
    download.assert_called_once_with(ResNet50_Weights.IMAGENET1K_V1.url, str(cached))


def test_timm_name_leaves_the_generator_alone(monkeypatch):
    create = Mock(side_effect=lambda *_, **__: torch.nn.Linear(2, 2))
    monkeypatch.setattr(timm, "create_model", create)
    before = torch.get_rng_state()
    assert list(pretrained_state("swin_base_patch4_window7_224.ms_in22k", "task.pretrained")) == ["weight", "bias"]
    create.assert_called_once_with("swin_base_patch4_window7_224.ms_in22k", pretrained=True)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "source", [None, "", "no/such.pth", "ResNet50_Weights.NOPE", "ResNet50_Weights.IMAGENET1K_V1", "resnet18.a1_in1k"]
)
def test_weights_that_cannot_be_had_stop_the_run(monkeypatch, source):
    monkeypatch.setattr(torch.hub, "download_url_to_file", Mock(side_effect=URLError("offline")))
    monkeypatch.setattr(timm, "create_model", Mock(side_effect=OSError("offline")))
    with pytest.raises(InputError, match=r"task\.pretrained=PATH.*task\.pretrained=random"):
        pretrained_state(source, "task.pretrained")
