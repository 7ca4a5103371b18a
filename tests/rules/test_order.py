from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from marks import blamed, source
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain

pytestmark = pytest.mark.usefixtures("either_step")


class ThroughData(torch.optim.Optimizer):
    """Like apex's optimizers: no version is raised, and `zero_grad` takes no argument."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.defaults["lr"] * parameter.grad


OPTIMIZERS = [torch.optim.SGD, partial(torch.optim.Adam, fused=True), ThroughData]
CALLS = {
    "plain": lambda net, x: net(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
}


def gan(build, call, autocast, early_step, device="cpu"):
    torch.manual_seed(0)
    generator, critic = (
        nn.Linear(3, 4).to(device),
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).to(device),
    )
    for_generator, for_critic = build(generator.parameters(), lr=0.1), build(critic.parameters(), lr=0.1)
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            fake = generator(torch.randn(6, 3).to(device))
            critic_loss = critic(fake.detach()).mean()
            generator_loss = -call(critic, fake).mean()  # forward
        for_generator.zero_grad()
        if not early_step:
            generator_loss.backward()
        for_critic.zero_grad()
        critic_loss.backward()
        for_critic.step()  # culprit
        if early_step:
            generator_loss.backward()  # backward
        for_generator.step()
    return generator.weight


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("build", OPTIMIZERS)
def test_a_step_before_a_pending_backward_stops_and_the_right_order_does_not(build, call, autocast, device):
    with pytest.raises(safetrain.SafeTrainError) as stop, safetrain.guard():
        gan(build, CALLS[call], autocast, True, device)
    (finding,) = stop.value.findings
    assert finding.code == "ST201" and blamed(finding)
    assert any("# backward" in source(site) for site, _ in finding.related)
    assert finding.saved_by is not None
    with safetrain.guard():
        guarded = gan(build, CALLS[call], autocast, False, device)
    assert torch.equal(guarded, gan(build, CALLS[call], autocast, False, device))


def setup():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(5, 3)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def by_hand(update):
    def program():
        model, _, x = setup()
        first, second = model(x).sum(), model(x).square().sum()
        first.backward()
        for parameter in model.parameters():
            update(parameter)
        second.backward()

    return program


def frozen_during_the_forward():
    model, optimizer, x = setup()
    own = model(x).sum()
    model.requires_grad_(False)
    other = model(x.requires_grad_()).sum()
    model.requires_grad_(True)
    descend(optimizer, own)
    other.backward()


def one_autocast_region():
    model, optimizer, x = setup()
    with torch.autocast("cpu", torch.bfloat16):
        for _ in range(2):
            descend(optimizer, model(x).sum())


def pruned_under_autocast():
    model, optimizer, x = setup()
    with torch.autocast("cpu", torch.bfloat16):
        own, other = model(x).sum(), model(x.requires_grad_()).square().sum()
    own.backward(retain_graph=True)
    optimizer.step()
    other.backward(inputs=[x])


@pytest.mark.parametrize(
    "program",
    [
        by_hand(lambda p: p.data.sub_(p.grad)),
        by_hand(lambda p: p.detach().sub_(p.grad)),
        by_hand(lambda p: setattr(p, "data", p.data - p.grad)),
        frozen_during_the_forward,
        one_autocast_region,
        pruned_under_autocast,
    ],
)
def test_other_stale_forwards(program):
    with pytest.raises(safetrain.SafeTrainError, match="ST201"), safetrain.guard():
        program()


def maml(model, optimizer, x):
    weights = dict(model.named_parameters())
    gradients = torch.autograd.grad(model(x).square().mean(), list(weights.values()), create_graph=True)
    adapted = {name: weight - 0.1 * gradient for (name, weight), gradient in zip(weights.items(), gradients)}
    descend(optimizer, torch.func.functional_call(model, adapted, x.flip(0)).abs().mean())


def lbfgs(model, _, x):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    optimizer.step(closure)


def forward_on_a_clone(model, optimizer, x):
    snapshot = {name: weight.clone() for name, weight in model.named_parameters()}
    later = torch.func.functional_call(model, snapshot, x).sum()
    descend(optimizer, model(x).square().sum())
    descend(optimizer, later)


KEPT = []


def forward_in_a_thread(model, optimizer, x):
    KEPT.append(model(x))
    with ThreadPoolExecutor(1) as pool:
        descend(optimizer, pool.submit(model, x).result().sum())


def graph_that_is_only_kept(model, optimizer, x):
    KEPT.append(model(x))
    descend(optimizer, model(x).sum())


def sharpness_aware(model, optimizer, x):
    for sign in (1, -1):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        with torch.no_grad():
            model[0].weight.add_(model[0].weight.grad, alpha=0.01 * sign)
    optimizer.step()


def adversarial_input(model, optimizer, x):
    probe = x.clone().requires_grad_()
    model(probe).sum().backward()
    descend(optimizer, model(x + 0.1 * probe.grad.sign()).sum())


def cleared_through_data(model, optimizer, x):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()
    model(x).sum().backward()
    optimizer.step()


def step_in_backward(model, _, x):
    def apply(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}
    hooks = [parameter.register_post_accumulate_grad_hook(apply) for parameter in model.parameters()]
    model(x).sum().backward()
    for hook in hooks:
        hook.remove()


def nan_batch_dropped(model, optimizer, x):
    (model(x).sum() * torch.nan).backward()
    optimizer.zero_grad()
    optimizer.step()
    descend(optimizer, model(x).sum())
    optimizer.zero_grad()


def skipped_fused_step_then_retry(model, _, x):
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, fused=True), torch.amp.GradScaler("cpu")
    loss = model(x).sum()
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(loss * factor).backward(retain_graph=True)
        scaler.step(optimizer)
        scaler.update()


def limit_in_scaled_units(model, optimizer, x):
    scaler = torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(model(x).sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5 * scaler.get_scale())
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize(
    "step",
    [
        maml, lbfgs, forward_on_a_clone, forward_in_a_thread, graph_that_is_only_kept, sharpness_aware,
        adversarial_input, cleared_through_data, step_in_backward, nan_batch_dropped, skipped_fused_step_then_retry,
        limit_in_scaled_units,
    ],
)  # fmt: skip
def test_correct_orders_pass_untouched(step):
    def run():
        model, optimizer, x = setup()
        for _ in range(12):
            step(model, optimizer, x)
        KEPT.clear()
        return model[0].weight

    with safetrain.guard() as report:
        guarded = run()
    assert not report.findings and torch.equal(guarded, run())
