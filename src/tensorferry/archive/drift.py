"""How far the setting `dtype` moves a model's answers to its examples."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tensorferry.errors import Error
from tensorferry.runner import outputs
from tensorferry.runner.batching.agreement import comparable, typical_magnitude
from tensorferry.runner.core import Runner
from tensorferry.wire.decoder import decode

# Rounding to bfloat16 moves a deep network's output by a few percent.
_MAX_ERROR = 0.1
_MAX_SHARE_CHANGED = 0.5  # of the values that are not floats, such as classes
_OUTLIER = 100  # times the typical magnitude, as a masked logit is


@torch.inference_mode()
def model_outputs(runner: Runner) -> dict[str, Any]:
    """The parts of each example's output, before `finish` can make a small error a large one."""
    found = {}
    for name, message in runner.examples.items():
        torch.manual_seed(0)
        value, _ = runner.intake.admit(decode(message))
        output = runner.forward(runner.prepared(value))
        if isinstance(output, Iterator):  # later values depend on the first
            output = list(itertools.islice(output, 1))
        leaves = comparable(outputs.copied(output)).items()
        found[name] = {".".join(map(str, path)): leaf for path, leaf in leaves}
    return found


def check_drift(runner: Runner, uncast: Mapping[str, Any]) -> str:
    """Returns a note on the largest difference, or raises if the answers have gone wrong."""
    dtype = str(runner.settings.dtype).removeprefix("torch.")
    errors = [0.0]
    shares = [0.0]
    reshaped = False
    for name, ours in model_outputs(runner).items():
        theirs = uncast[name]
        for path in ours.keys() | theirs.keys():
            a = _as_tensor(ours.get(path))
            b = _as_tensor(theirs.get(path))
            if a is None or b is None or a.shape != b.shape:
                reshaped |= a is not None or b is not None or ours.get(path) != theirs.get(path)
                continue
            part = f'output "{path}"' if path else "the output"
            if b.is_floating_point() or b.is_complex():
                errors.append(_relative_error(a, b))
                is_wrong = errors[-1] > _MAX_ERROR
                finding = (
                    f"is off by {errors[-1]:.0%}" if errors[-1] < math.inf else "is not finite"
                )
            else:
                shares.append((a != b).sum().item() / max(a.numel(), 1))
                # After one token that differs, a generated text goes its own way.
                is_wrong = shares[-1] > _MAX_SHARE_CHANGED and not _generates(runner)
                finding = f"differs in {shares[-1]:.0%} of its values"
            if is_wrong:
                other = ", try bfloat16" if dtype == "float16" else ""
                raise Error(
                    f"in {dtype}, {part} for {name} {finding}, compared with the uncast model's. "
                    f"Leave dtype out{other}, or compute the sensitive step under "
                    "torch.autocast(device_type, enabled=False)"
                )
    note = f"dtype: in {dtype}, the examples' outputs differ from the uncast model's by "
    note += f"{max(errors):.2%} at most"
    if max(shares):
        note += f", and {max(shares):.0%} of an output's whole numbers differ"
    return note + (". Some outputs differ in their length or text" if reshaped else "")


def _generates(runner: Runner) -> bool:
    expressions = runner.state.hooks()["forward"].expressions
    return runner.settings.method == "generate" or any(e.endswith(".generate") for e in expressions)


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    try:
        return torch.as_tensor(leaf)
    except (TypeError, RuntimeError):  # a text, or nothing
        return None


def _relative_error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The length of the difference, over the length of `theirs`, without its outliers."""
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    ours = ours.to(wide)
    theirs = theirs.to(wide)
    is_ordinary = theirs.abs() <= _OUTLIER * typical_magnitude(theirs)
    if not ours[is_ordinary].isfinite().all():
        return math.inf
    difference = torch.linalg.vector_norm((ours - theirs)[is_ordinary]).item()
    size = torch.linalg.vector_norm(theirs[is_ordinary]).item()
    # A large value counts by its own error, as it would drown out all the others.
    is_large = ~is_ordinary & theirs.isfinite() & (ours != -math.inf)
    of_large = ((ours - theirs)[is_large].abs() / theirs[is_large].abs()).nan_to_num(math.inf)
    return float(max(difference / (size or 1), 0, *of_large.topk(min(1, len(of_large))).values))
