"""The stable codes. `docs/rules` has a page for each, which `safetrain explain` prints."""

from collections.abc import Iterable
from importlib.resources import files

from ..errors import InputError, nearest

HEADLINES = {
    "ST101": "tensor overwritten while backward still needs it",
    "ST102": "tensor overwritten where autograd cannot see it",
    "ST103": "in-place operation on a piece from `chunk`, `split` or `unbind`",
    "ST201": "weights stepped between a forward and its backward",
    "ST301": "gradients used again without being cleared",
    "ST302": "gradients from another optimizer's loss leak into this step",
    "ST303": "gradients cleared before any step used them",
    "ST304": "zeroed gradients move parameters that took no part",
    "ST401": "gradients clipped while still scaled",
    "ST402": "step bypasses the gradient scaler",
    "ST403": "backward bypasses the gradient scaler",
    "ST404": "loss scale updated while scaled gradients are pending",
    "ST405": "gradients unscaled too early or twice",
    "ST406": "the gradient scaler skips every step",
    "ST501": "step on gradients that were not averaged over the ranks",
    "ST601": "the loss has no graph",
    "ST602": "the loss or a gradient is not finite",
}


def known_codes(codes: Iterable[str]) -> frozenset[str]:
    codes = [codes] if isinstance(codes, str) else codes
    wanted = frozenset(code.strip().upper() for item in codes for code in item.split(","))
    for code in wanted - HEADLINES.keys():
        raise InputError(f"no code `{code}`; {nearest(code, HEADLINES)}")
    return wanted


def explain(code: str) -> str:
    pages = files("safetrain.explanations")
    return "\n".join((pages / f"{name}.md").read_text(encoding="utf-8") for name in sorted(known_codes([code])))
