import pytest
import torch
from marks import blamed
from torch import nn
from torch._dynamo.utils import counters

from safetrain import guard

BACKENDS = ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.long)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Gate(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.body, self.faulty = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True)), faulty

    def forward(self, x):
        gate = self.body(x).sigmoid()
        if self.faulty:
            gate *= 3  # culprit
            return gate
        return gate * 3


def train(faulty, backend):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Gate(faulty)
    compiled, optimizer = torch.compile(model, backend=backend), torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        compiled(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
    return model.state_dict(), dict(counters["stats"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_correct_model_stays_compiled(backend):
    weights, graphs = train(False, backend)
    with guard() as report:
        guarded_weights, guarded_graphs = train(False, backend)
    torch.testing.assert_close(guarded_weights, weights, rtol=0, atol=0)
    assert guarded_graphs == graphs and graphs["unique_graphs"] == 1 and not report.findings


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overwrite_in_compiled_code_is_named_and_repaired(backend):
    with guard() as report:
        weights, _ = train(True, backend)
    torch.testing.assert_close(weights, train(False, backend)[0])
    (finding,) = report.findings
    assert blamed(finding) and finding.repaired


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_derivatives_are_right_in_and_after_a_guard(backend):
    def slope():
        torch.compiler.reset()
        derivative = torch.func.grad(lambda x: x.sin().mul_(2).sum())
        return torch.compile(derivative, backend=backend, fullgraph=True)(x)

    x = torch.linspace(0, 1, 4)
    with guard():
        torch.compile(lambda x: x.sin().mul_(2), backend=backend)(x.clone().requires_grad_())
        inside = slope()
    torch.testing.assert_close([inside, slope()], [2 * x.cos()] * 2)


def test_cond_works():
    x = torch.ones(3, requires_grad=True)
    with guard():
        torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
