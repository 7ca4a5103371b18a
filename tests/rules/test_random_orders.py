"""Random orders of forward, backward, clear, clip and step, against a reference that has no graph and no scaler."""

import random

import pytest
import torch
from torch import nn

import safetrain
from safetrain.rules.doors import start_watching
from safetrain.rules.routine import Routine
from safetrain.rules.session import Session


def loss_of(weights, x, reach):
    h = x
    for index in reach:
        h = (h @ weights[index]).tanh()
    return h.square().mean()


def initial(count):
    generator = torch.Generator().manual_seed(count)
    return [torch.randn(3, 3, generator=generator, dtype=torch.float64) for _ in range(count)]


def inputs(name):
    return torch.randn(4, 3, generator=torch.Generator().manual_seed(name), dtype=torch.float64)


def reference(program, count):
    """What the program means, or None if a backward follows a step on weights that its forward read."""
    weights, gradients, pending = initial(count), [None] * count, {}
    for verb, subject, *rest in program:
        if verb == "forward":
            leaves = [weight.clone().requires_grad_() for weight in weights]
            own = torch.autograd.grad(loss_of(leaves, inputs(subject), rest[0]), [leaves[i] for i in rest[0]])
            pending[subject] = dict(zip(rest[0], own))
        elif verb == "backward":
            if pending[subject] is None:
                return None
            for index, gradient in pending[subject].items():
                gradients[index] = gradient if gradients[index] is None else gradients[index] + gradient
        elif verb == "clear":
            gradients[subject] = None
        elif verb == "clip" and gradients[subject] is not None:
            gradients[subject] = gradients[subject] * min(1, 0.05 / (gradients[subject].norm() + 1e-6))
        elif verb == "step" and gradients[subject] is not None:
            weights[subject] = weights[subject] - 0.5 * gradients[subject]
            pending = {name: None if own is None or subject in own else own for name, own in pending.items()}
    return weights


def execute(program, count, fused, scaled):
    weights = [nn.Parameter(weight) for weight in initial(count)]
    optimizers = [torch.optim.SGD([weight], lr=0.5, fused=fused) for weight in weights]
    scaler = torch.amp.GradScaler("cpu", growth_interval=1, init_scale=16.0, enabled=scaled)
    losses = {}
    for verb, subject, *rest in program:
        if verb == "forward":
            losses[subject] = loss_of(weights, inputs(subject), rest[0])
        elif verb == "backward":
            scaler.scale(losses[subject]).backward()
        elif verb == "clear":
            optimizers[subject].zero_grad()
        elif verb == "unscale":
            scaler.unscale_(optimizers[subject])
        elif verb == "clip":
            nn.utils.clip_grad_norm_(weights[subject], 0.05)
        elif verb == "step":
            scaler.step(optimizers[subject])
        else:
            scaler.update()
    return weights


def correct_program(rng, count):
    program, names = [], iter(range(1000))
    for _ in range(3):
        waiting = rng.sample(range(count), count)
        while waiting:
            owners = [waiting.pop() for _ in range(rng.randint(1, len(waiting)))]
            reach = sorted({*owners, *rng.sample(range(count), rng.randint(0, count))})
            batches = [next(names) for _ in range(rng.randint(1, 3))]
            forwards, clears = [("forward", name, reach) for name in batches], [("clear", i) for i in range(count)]
            program += rng.sample(forwards + clears, len(forwards + clears))
            program += [("backward", name) for name in batches]
            for owner in owners:
                program += [("unscale", owner), ("clip", owner)] * rng.randint(0, 1) + [("step", owner)]
        program.append(("update", None))
    return program


def disturbed(rng, program):
    program = list(program)
    for _ in range(rng.randint(1, 2)):
        position = rng.choice([index for index, operation in enumerate(program) if operation[0] != "forward"])
        operation = program.pop(position)
        earliest = next(
            (
                i + 1
                for i, op in enumerate(program)
                if operation[0] == "backward" and op[:2] == ("forward", operation[1])
            ),
            0,
        )
        if rng.random() < 0.75:
            program.insert(max(earliest, position + rng.randint(-6, 6)), operation)
    return program


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_each_run_matches_the_reference_or_is_stopped(fused, scaled):
    stopped = matched = 0
    with safetrain.guard():
        for seed in range(120):
            rng = random.Random(seed)
            count = rng.randint(1, 3)
            right = correct_program(rng, count)
            if seed % 3 == 0:
                torch.testing.assert_close(execute(right, count, fused, scaled), reference(right, count))
            program = disturbed(rng, right)
            try:
                weights = execute(program, count, fused, scaled)
            except safetrain.SafeTrainError:
                stopped += 1
            except (RuntimeError, AssertionError, AttributeError) as error:  # GradScaler's own refusals
                assert scaled and any(
                    word in str(error) for word in ("unscale_", "step()", "inf checks", "_scale", "'device'")
                ), seed
            else:
                expected = reference(program, count)
                assert expected is not None, seed
                torch.testing.assert_close(weights, expected, msg=f"seed {seed}: {program}")
                matched += 1
    assert stopped > 15 and matched > 15


def outcome(program, fused):
    try:
        with Session() as session:
            start_watching(session)
            return execute(program, 1, fused, scaled=False)
    except safetrain.SafeTrainError as stop:
        return stop.findings[0].code


@pytest.mark.parametrize("fused", [False, True])
def test_the_shortcut_for_the_usual_order_changes_no_outcome(fused, no_audits, monkeypatch):
    def step(name):
        return [("forward", name, [0]), ("clear", 0), ("backward", name), ("clip", 0), ("step", 0)]

    opening = [operation for name in range(100, 104) for operation in step(name)]
    late = [operation for name in range(4) for operation in step(name)]
    programs = [opening + disturbed(random.Random(seed), late) for seed in range(60)]
    taken, after_update = [], Routine.after_update
    monkeypatch.setattr(Routine, "after_update", lambda *args: taken.append(True) or after_update(*args))
    quick = [outcome(program, fused) for program in programs]
    monkeypatch.setattr(Routine, "begin_if_clear", lambda self: False)
    assert list(map(str, quick)) == [str(outcome(program, fused)) for program in programs]
    assert len(taken) > len(programs) and {"ST201", "ST301"} <= {item for item in quick if isinstance(item, str)}
    for program, weights in zip(programs, quick):
        if not isinstance(weights, str):
            torch.testing.assert_close(weights, reference(program, 1))
