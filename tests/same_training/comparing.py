"""How far one training's record (see scripts/common.py) is from another's."""

import math

FLOAT32 = {"numbers": 0.001, "weights": 0.002}  # the relative gaps that rounding may cause
BFLOAT16 = {"numbers": 0.01, "weights": 0.05}


def gaps(typed, found, numbers, weights, only=()):
    """In words, each quantity that differs by more than that. By default all are compared."""
    worst = []
    for name, series in typed["numbers"].items():
        other = found["numbers"].get(name, {})
        floor = max(map(abs, series.values())) / 100 or 1e-9
        for step, value in series.items() if name in (only or [name]) else ():
            if not abs(other.get(step, math.inf) - value) <= numbers * max(abs(value), floor):
                worst.append(f"{name} {value:.5g} -> {other.get(step, math.nan):.5g} at step {step}")
                break
    sizes = {name: math.hypot(*values) for name, values in typed["moved"].items()}
    least = math.hypot(*sizes.values()) / 200 or 1e-9
    gap, name = max(
        (math.dist(own, found["moved"][name]) / max(sizes[name], least), name) for name, own in typed["moved"].items()
    )
    if not gap <= weights and "weights" in (only or ["weights"]):
        worst.append(f"{name} is off by {gap:.1%} of its movement")
    return worst
