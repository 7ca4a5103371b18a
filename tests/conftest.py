import pytest
import torch

torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["audited", "between_audits"])
def either_step(request, monkeypatch):
    """`guard()` keeps full records in an audit, which a short test never leaves, and mere tickets otherwise."""
    if request.param == "between_audits":
        monkeypatch.setattr("safetrain.rules.session.Session.audit", lambda session, on: None)


@pytest.fixture
def no_audits(monkeypatch):
    """After the first two steps, training takes the path that it takes between audits."""
    monkeypatch.setattr("safetrain.rules.audits.OPENING_SECONDS", 0)
    monkeypatch.setattr("safetrain.rules.audits.SPACING", 1e9)
