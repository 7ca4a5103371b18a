"""The wording of findings about gradients, the scaler and the ranks."""

from collections.abc import Sequence

from torch import Tensor, nn

from ..findings.finding import Finding
from .sites import Stack, locate


def _finding(code: str, advice: str, *lines: tuple[Stack | None, str], note: str | None = None) -> Finding:
    """The first of the `lines` that is known is the culprit."""
    known = [(locate(stack), label) for stack, label in lines if stack is not None and stack.frames]
    (culprit, label), *related = known or [(locate(Stack(())), lines[0][1])]
    return Finding(code, culprit, label, advice, related=related, notes=[note] if note else [])


def names_of(parameters: Sequence[Tensor], root: nn.Module | None) -> str:
    names = {} if root is None else {id(parameter): name for name, parameter in root.named_parameters()}
    shown = [
        f"`{names[id(item)]}`" if id(item) in names else f"one of shape {list(item.shape)}" for item in parameters[:3]
    ]
    return ", ".join(shown) + (f" and {len(parameters) - 3} more" if len(parameters) > 3 else "")


def never_cleared(step: Stack, backward: Stack | None) -> Finding:
    return _finding(
        "ST301",
        "call `optimizer.zero_grad()` after each step, on every path through the loop",
        (backward, "this backward adds to gradients that a step has already applied"),
        (step, "this step applies them, and nothing clears them afterwards"),
    )


def leaked(foreign: Stack, foreign_step: Stack, backward: Stack) -> Finding:
    return _finding(
        "ST302",
        "clear this optimizer's gradients just before its own backward, or keep the other loss out with `.detach()`",
        (backward, "this backward adds to what the other loss left behind"),
        (foreign, "this loss reaches the parameters of more than one optimizer"),
        (foreign_step, "it was meant for this step"),
    )


def cleared_early(backward: Stack, clear: Stack | None, step: Stack) -> Finding:
    return _finding(
        "ST303",
        "clear once for each step: right after it, or before the first backward that belongs to it",
        (clear, "this throws the gradients away"),
        (step, "this step never sees them"),
        (backward, "this backward computes them"),
    )


def idle_moved(clear: Stack | None, step: Stack, idle: list[Tensor], root: nn.Module | None) -> Finding:
    return _finding(
        "ST304",
        "set gradients to None, which is the default of `zero_grad()`",
        (clear, "this leaves zeros where None would mean no gradient"),
        (step, "momentum or weight decay moves those parameters here"),
        note=f"no backward reached {names_of(idle, root)}",
    )


def clipped_scaled(clip: Stack, backward: Stack | None) -> Finding:
    return _finding(
        "ST401",
        "call `scaler.unscale_(optimizer)` before clipping",
        (clip, "this compares scaled gradients with an unscaled limit"),
        (backward, "this backward is scaled"),
    )


def step_bypassed(step: Stack, backward: Stack | None, overflowed: bool = False) -> Finding:
    return _finding(
        "ST402",
        "step with `scaler.step(optimizer)`; in a LightningModule, step the optimizer from `self.optimizers()`",
        (
            step,
            "this step applies gradients that "
            + ("overflowed" if overflowed else "are still multiplied by the loss scale"),
        ),
        (backward, "this backward is scaled"),
    )


def backward_bypassed(backward: Stack | None, unscale: Stack | None) -> Finding:
    return _finding(
        "ST403",
        "use `scaler.scale(loss).backward()`; in a LightningModule, `self.manual_backward` or `self.safe_update`",
        (backward, "these gradients are not scaled"),
        (unscale, "they are divided by the loss scale here all the same"),
    )


def scale_updated_early(update: Stack, backward: Stack | None) -> Finding:
    return _finding(
        "ST404",
        "call `scaler.update()` once, after every optimizer has stepped",
        (update, "this may change the scale"),
        (backward, "these gradients carry the old scale, and no step has used them yet"),
    )


def unscaled_early(unscale: Stack, backward: Stack) -> Finding:
    return _finding(
        "ST405",
        "unscale and clip once, after the last backward of the accumulation window",
        (unscale, "this unscales the gradients"),
        (backward, "this backward then adds scaled ones to them"),
    )


def unscaled_twice(again: Stack, first: Stack) -> Finding:
    return _finding(
        "ST405",
        "unscale each gradient once: give a shared parameter to one optimizer only",
        (again, "this divides by the loss scale a second time"),
        (first, "the gradients are unscaled here"),
    )


def always_skipped(step: Stack, count: int, scale: float, cause: str) -> Finding:
    return _finding(
        "ST406",
        "look for the operation that overflows or gives NaN; run it in float32, or train in bfloat16",
        (step, f"skipped {count} times in a row"),
        note=f"the loss scale is down to {scale:.3g}, so the scale is not the cause: {cause}",
    )


def not_averaged(step: Stack, backward: Stack | None) -> Finding:
    return _finding(
        "ST501",
        "run the forward through the DDP wrapper, and the last backward outside `no_sync`; "
        "in a LightningModule use `self.manual_backward` or `self.safe_update`",
        (backward, "these gradients stay on their own rank"),
        (step, "this step would move each rank's weights differently"),
        note="if a backward reaches only some parameters, DDP needs `find_unused_parameters=True`",
    )
