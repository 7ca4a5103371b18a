"""Each fault is trained under the guard and compared with its out-of-place twin in plain PyTorch."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from marks import blamed, source
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import safetrain


def scaled_sigmoid(h, fault):
    gate = h.sigmoid()  # saver
    if fault:
        gate *= 3  # culprit
        return gate
    return gate * 3


def operand_of_its_own_write(h, fault):
    h = h * 1
    if fault:
        h[:, 0] *= h[:, 1]  # culprit
        return h
    return torch.cat([h[:, :1] * h[:, 1:2], h[:, 1:]], 1)


def out_argument(h, fault):
    factor = torch.full_like(h, 2.0)
    product = h * factor
    if fault:
        torch.add(factor, 1, out=factor)  # culprit
    return product


def shape_changed_in_place(h, fault):
    gate = h.tanh()
    return gate.unsqueeze_(0)[0] if fault else gate  # culprit


def foreach_write(h, fault):
    factor = torch.full_like(h, 2.0)
    product = h * factor
    if fault:
        torch._foreach_mul_([factor], 5.0)  # culprit
    return product


def through_data(h, fault):
    gate = h.sigmoid()
    product = gate * 2
    if fault:
        gate.data.round_()  # culprit
    return product


def through_numpy_afterwards(h, fault):
    gate = h.sigmoid()
    product = gate * 2
    view = gate.detach().numpy()
    if fault:
        view[view < 0.5] = 0  # culprit
    return product


def through_an_earlier_numpy_view(h, fault):
    array = np.full(h.shape, 2, np.float32)
    product = h * torch.from_numpy(array)
    if fault:
        array += 1  # culprit
    return product


def scribbling_kernel(h, fault):
    gate = h.sigmoid()
    product = gate * 2
    if fault:
        ctypes.memset(gate.data_ptr(), 0, gate.nbytes)  # culprit
    return product


def in_inference_mode(h, fault):
    factor = torch.full_like(h, 2.0)
    product = h * factor
    if fault:
        with torch.inference_mode():
            factor.add_(1)  # culprit
    return product


def middle_piece(h, fault):
    first, second, third = (piece.unsqueeze(0) for piece in h.chunk(3, 1))
    if fault:
        second *= 3  # culprit
    else:
        second = second * 3
    return torch.cat([first * second, third, third.sin()], 2)[0]


def unbound_pieces(h, fault):
    columns = list(h.unbind(1))
    if fault:
        columns[2] += 1  # culprit
    else:
        columns[2] = columns[2] + 1
    return torch.stack([column.sin() for column in columns], 1)


def under(context):
    def block(h, fault):
        with context():
            return scaled_sigmoid(h, fault)

    return block


def in_another_thread(h, fault):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(scaled_sigmoid, h, fault).result()


FAULTS = {
    function.__name__: function
    for function in (
        scaled_sigmoid, operand_of_its_own_write, out_argument, shape_changed_in_place, foreach_write, through_data,
        through_numpy_afterwards, through_an_earlier_numpy_view, scribbling_kernel, in_inference_mode, middle_piece,
        unbound_pieces, in_another_thread,
    )
} | {
    "own_hooks": under(lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)),
    "checkpoint": lambda h, fault: checkpoint(lambda t: scaled_sigmoid(t, fault).sin(), h, use_reentrant=False),
    "reentrant": lambda h, fault: checkpoint(scaled_sigmoid, h, fault, use_reentrant=True),
    "checkpoint_data": lambda h, fault: checkpoint(lambda t: through_data(t, fault).sin(), h, use_reentrant=False),
}  # fmt: skip


def train(block, fault, steps=4, autocast=False, device="cpu"):
    torch.manual_seed(0)
    first, last = nn.Linear(4, 6).to(device), nn.Linear(6, 2).to(device)
    optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.5)
    for step in range(steps):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = last(block(first(torch.randn(5, 4).to(device)), fault(step))).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return torch.cat([first.weight.flatten(), last.weight.flatten()])


PAST_THE_KERNELS = ("scribbling_kernel", "in_inference_mode")


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_once_and_trains_as_its_twin(name):
    with safetrain.guard() as report:
        repaired = train(FAULTS[name], lambda step: True)
    assert torch.equal(repaired, train(FAULTS[name], lambda step: False))
    (finding,) = report.findings
    assert finding.repaired and blamed(finding)


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_left_alone(name, either_step):
    with safetrain.guard() as report:
        guarded = train(FAULTS[name], lambda step: False)
    assert not report.findings
    assert torch.equal(guarded, train(FAULTS[name], lambda step: False))


@pytest.mark.parametrize("name", [name for name in FAULTS if name not in PAST_THE_KERNELS])
def test_a_fault_in_one_late_step_between_audits(name, no_audits):
    with safetrain.guard() as report:
        repaired = train(FAULTS[name], lambda step: step == 6, steps=8)
    assert torch.equal(repaired, train(FAULTS[name], lambda step: False, steps=8))
    (finding,) = report.findings
    assert blamed(finding) or "numpy" in name  # only an audit follows NumPy's writes line by line


def test_a_late_write_in_inference_mode_stops_and_names_the_saver(no_audits):
    with pytest.raises(safetrain.SafeTrainError, match=r"product = h \* factor"), safetrain.guard():
        train(in_inference_mode, lambda step: step == 6, steps=8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["scaled_sigmoid", "through_data", "checkpoint", "reentrant"])
def test_repair_under_autocast(name, device, either_step):
    with safetrain.guard() as report:
        repaired = train(FAULTS[name], lambda step: True, autocast=True, device=device)
    assert torch.equal(repaired, train(FAULTS[name], lambda step: False, autocast=True, device=device))
    assert blamed(report.findings[0])


def test_a_finding_describes_the_tensor_and_both_modules():
    model = nn.Sequential(
        nn.Linear(4, 7),
        nn.Sigmoid(),  # saver
        nn.ReLU(inplace=True),  # culprit
    )
    (finding,) = safetrain.preflight(model, torch.randn(3, 4), lambda net, x: net(x).sum()).findings
    assert blamed(finding) and "# saver" in source(finding.saved_by)
    assert (finding.culprit.module, finding.saved_by.module) == ("2", "1")
    assert (finding.code, finding.shape, finding.dtype, finding.writes) == ("ST101", [3, 7], "float32", 1)
    assert safetrain.Finding.from_json(finding.to_json()) == finding


def test_one_pass_finds_every_fault():
    def loss(model, x):
        return out_argument(through_data(scaled_sigmoid(model(x), True), True), True).sum()

    findings = safetrain.preflight(nn.Linear(4, 6), torch.randn(5, 4), loss).findings
    assert len(findings) == 3 and all(map(blamed, findings))


def test_a_write_that_cannot_be_undone_stops(monkeypatch):
    monkeypatch.setattr("safetrain.rules.session.TRAINING_COPY_ALLOWANCE", 0)
    with pytest.raises(safetrain.SafeTrainError, match="ST102"), safetrain.guard(ignore=["ST102"]):
        train(scribbling_kernel, lambda step: True)


def test_a_parameter_that_the_forward_rewrites(either_step):
    def gradient(renormalise_in_place):
        torch.manual_seed(0)
        table, x = nn.Embedding(5, 3, max_norm=0.5), torch.randn(2, 3, requires_grad=True)
        scores = x @ (table.weight if renormalise_in_place else table.weight.clone()).t()
        (scores.sum() + table(torch.tensor([1, 2])).sum()).backward()
        return x.grad

    with safetrain.guard() as report:
        repaired = gradient(True)
    assert torch.equal(repaired, gradient(False)) and report.findings[0].repaired


def test_a_numpy_view_still_sees_the_tensor_after_a_repair(either_step):
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    view = x.numpy()
    with safetrain.guard():
        loss = (weight * x).sum()
        x.add_(1)
        loss.backward()
    assert view.tolist() == [2, 2, 2] and weight.grad.tolist() == [1, 1, 1]


CORRECT = {
    "two_batchnorm_forwards": lambda h, norm=nn.BatchNorm1d(6): norm(h) + norm(h * 2),  # noqa: B008
    "rrelu": lambda h: F.rrelu(h, training=True) + F.rrelu(h * 1, training=True, inplace=True),
    "write_to_a_checkpoints_output": lambda h: checkpoint(torch.sigmoid, h, use_reentrant=False).mul_(2),
    "perturbed_and_put_back": lambda h: (lambda g: (g * 2, g.data.neg_(), g.data.neg_())[0])(h.tanh()),
    "written_but_never_read": lambda h: (h.sigmoid().mul_(2), h)[1],
    "nan_in_a_saved_tensor": lambda h: torch.where(h > 9, h.detach() * torch.tensor(torch.nan), h) * h.sigmoid(),
    "sparse": lambda h: torch.sparse.mm(torch.eye(5).to_sparse(), h),
    "complex": lambda h: torch.fft.ifft(torch.fft.fft(h).conj() * torch.fft.fft(h)).real.tanh(),
    "func": lambda h: torch.func.vmap(torch.func.grad(lambda row: row.sin().mul_(2).sum()))(h),
    "jacobian": lambda h: h * torch.autograd.functional.jacobian(lambda t: t.sin().sum(), h, create_graph=True),
    "numbers": lambda h: (h * 1).add_(1).mul_(0.3).div_(2, rounding_mode=None).sub_(True * 1.0, alpha=2),
}


@pytest.mark.parametrize("name", CORRECT)
def test_correct_code_that_looks_suspicious(name, either_step):
    def run():
        return train(lambda h, fault: CORRECT[name](h), lambda step: False)

    with safetrain.guard() as report:
        guarded = run()
    assert not report.findings and torch.equal(guarded, run())


def test_hooks_that_copy_make_a_later_write_harmless():
    block = under(lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t))
    with safetrain.guard() as report:
        guarded = train(block, lambda step: True)
    assert not report.findings and torch.equal(guarded, train(block, lambda step: True))


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM, nn.RNN])
def test_recurrent_layers_with_a_retained_graph(cell, either_step):
    def run():
        torch.manual_seed(0)
        layer = cell(3, 4, 2)
        loss = layer(torch.randn(5, 2, 3))[0].square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return layer.weight_hh_l0.grad

    with safetrain.guard() as report:
        guarded = run()
    assert not report.findings and torch.equal(guarded, run())


def test_a_comment_silences_one_code_and_the_repair_stays():
    def block(h, fault):
        gate = h.sigmoid()
        return gate.mul_(3) if fault else gate * 3  # safetrain: ignore[ST101]

    with safetrain.guard() as report:
        repaired = train(block, lambda step: True)
    assert not report.findings and torch.equal(repaired, train(block, lambda step: False))


def test_torch_is_itself_again_afterwards():
    watched = [(torch.Tensor, "numpy"), (torch.optim.Optimizer, "zero_grad"), (threading.Thread, "_bootstrap_inner")]
    before = [getattr(*place) for place in watched]
    with safetrain.guard(), safetrain.guard():
        train(scaled_sigmoid, lambda step: True)
    assert before == [getattr(*place) for place in watched]
    with pytest.raises(RuntimeError, match="inplace operation"):
        train(scaled_sigmoid, lambda step: True)
