"""Between audits a saved tensor has only a ticket, which must serve as well as a record."""

import gc
import weakref

import pytest
import torch
from marks import source
from torch import nn

import safetrain
from safetrain.rules.tickets import BATCH, TICKETS, Bundle

pytestmark = pytest.mark.usefixtures("either_step")


def kept_by_the_index():
    return len(TICKETS.unsorted) + sum(map(len, TICKETS._by_storage.values()))


def bundles():
    return {id(value): value for value in gc.get_objects() if type(value) is Bundle}


def test_each_operator_is_named_for_what_it_saved():
    weight, first, second = torch.ones(3, requires_grad=True), torch.full((3,), 2.0), torch.full((3,), 5.0)
    with safetrain.guard() as report:
        hidden = weight * first  # one
        loss = (hidden * second).sum()  # two
        first.zero_()
        second.zero_()
        loss.backward()
    assert weight.grad.tolist() == [10, 10, 10]
    assert [source(finding.saved_by).split()[-1] for finding in report.findings] == ["one", "two"]


@pytest.mark.parametrize("build", [torch.clone, lambda values: nn.Parameter(values, requires_grad=False)])
@pytest.mark.parametrize("memory", [torch.zeros(2, 2), torch.zeros(9)[1:5].view(2, 2).t()])
def test_a_leaf_that_is_given_other_memory(build, memory):
    weight, factor = torch.ones(2, 2, requires_grad=True), build(torch.tensor([[1.0, 2], [3, 4]]))
    with safetrain.guard() as report:
        loss = (weight * factor).sum()
        factor.data = memory
        loss.backward()
    assert weight.grad.tolist() == [[1, 2], [3, 4]] and report.findings[0].repaired


def test_a_weight_that_was_saved_only_as_a_view_is_still_a_weight():
    layer, x = nn.Linear(3, 3, bias=False), torch.ones(2, 3, requires_grad=True)
    with pytest.raises(safetrain.SafeTrainError, match="ST201"), safetrain.guard():
        loss = layer(x).sum()
        (gradient,) = torch.autograd.grad(loss, layer.weight, retain_graph=True)
        layer.weight.data.sub_(gradient)
        loss.backward()


def test_a_write_in_an_inner_guard_finds_what_the_outer_one_saved():
    weight, factor = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    with safetrain.guard():
        loss = (weight * factor).sum()
        with safetrain.guard():
            factor.data.zero_()
        loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_function_that_saves_after_its_bundle_was_sorted():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            with torch.enable_grad():  # the newest node is now not the Function's own
                ctx.inner = torch.ones(1, requires_grad=True).sin()
            torch.ones(4)[:2].zero_()
            ctx.save_for_backward(factor)
            return x * factor

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    weight, factor = torch.ones(3, requires_grad=True), torch.full((3,), 2.0)
    with safetrain.guard():
        loss = Scale.apply(weight, factor).sum()
        factor.data.zero_()
        loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_dropped_graph_frees_its_tensors_without_the_collector():
    weight = torch.ones(3, requires_grad=True)
    gc.disable()
    try:
        with safetrain.guard():
            output = weight.exp()
            memory = weakref.ref(output.untyped_storage())
            del output
            assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("writes", [False, True])
def test_forwards_with_no_backward_leave_nothing_behind(writes):
    weight, scratch = torch.ones(1, requires_grad=True), torch.ones(2)
    left_by_other_tests = bundles()
    with safetrain.guard():
        for _ in range(6 * BATCH):
            output = weight.sin()
            if writes:
                scratch[:1].zero_()
    assert kept_by_the_index() < 2.5 * BATCH
    del output
    assert bundles().keys() == left_by_other_tests.keys()
