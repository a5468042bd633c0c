"""Tables and a chart of measurements.

A speed-up is over PyTorch's default in the same run or, for serving, over the case's other row.
"""

import math
from collections import defaultdict
from importlib import import_module
from statistics import geometric_mean

from ._contenders import SERVING_BASELINES
from ._measure import Measurement, Result
from ._sparse import FLEX
from ._tangent import FORWARD_ALONE

HEADER = f"  {'':18}{'time, us':>12}{'rate':>16}{'extra MB':>10}{'error':>10}{'speed-up':>10}"
_BASELINES = ("torch", FLEX, *SERVING_BASELINES)
_LOSS = 0.97  # a speed-up below it is more than noise


def speed_up(measured: Measurement, name: str) -> float | None:
    results = measured.results
    own = results[name].seconds
    baseline = next((results[other] for other in _BASELINES if other in results), Result())
    return baseline.seconds / own if own and baseline.seconds else None


def _row(measured: Measurement, name: str) -> str:
    result = measured.results[name]
    if result.seconds is None:
        return f"  {name:18}refused: {result.refusal}"
    flops = measured.flops / result.seconds
    if measured.cache_bytes:
        rate = f"{measured.cache_bytes / result.seconds / 1e9:.0f} GB/s"
    else:
        rate = f"{flops / 1e12:.{1 if flops > 1e13 else 3}f} TFLOPS" if flops else ""
    extra = "" if result.extra_bytes is None else f"{result.extra_bytes / 1e6:.1f}"
    error = "" if result.error is None else f"{result.error:.2e}"
    ratio = speed_up(measured, name)
    bits = {None: "", True: "  same bits for copies", False: "  other bits for copies"}
    return (
        f"  {name:18}{result.seconds * 1e6:12.1f}{rate:>16}{extra:>10}{error:>10}"
        f"{f'{ratio:.2f}' if ratio else '':>10}{bits[result.same_bits_for_copies]}"
    )


def table(measured: Measurement) -> str:
    lines = [
        f"{measured.group}: {measured.name}",
        *(_row(measured, name) for name in measured.results),
    ]
    own = measured.results["rapt"].seconds
    limits = [
        r.seconds for name, r in measured.results.items() if name.startswith("plain-") and r.seconds
    ]
    if own and limits:
        lines.append(f"  rapt runs at {max(limits) / own:.0%} of the limit")
    if own and (forward := measured.results.get(FORWARD_ALONE, Result()).seconds):
        lines.append(f"  rapt takes {own / forward:.2f} times the forward pass's time")
    own_error = measured.results["rapt"].error
    if own_error and (cudnn_error := measured.results.get("torch-cudnn", Result()).error):
        lines.append(f"  rapt's error is {own_error / cudnn_error:.2f} times cuDNN's")
    return "\n".join(lines)


def _worst_cases(measurements: list[Measurement]) -> list[str]:
    """rapt's losses, or else its five smallest leads; its largest errors; and its failures."""
    ratios, errors, failures = [], [], []
    for measured in measurements:
        name, own = f"{measured.group}: {measured.name}", measured.results["rapt"]
        if ratio := speed_up(measured, "rapt"):
            ratios.append((ratio, name))
        if own.error is not None:
            errors.append((math.inf if math.isnan(own.error) else own.error, name))
        if own.refusal:
            failures.append(f"  failed    {name}: {own.refusal}")
    shown = max(5, sum(ratio < _LOSS for ratio, _ in ratios))
    return [
        "rapt's worst cases",
        *(f"  speed-up  {ratio:<9.2f}{name}" for ratio, name in sorted(ratios)[:shown]),
        *(f"  error     {error:<9.1e}{name}" for error, name in sorted(errors, reverse=True)[:3]),
        *failures,
    ]


def summary(measurements: list[Measurement]) -> str:
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    for measured in measurements:
        for name in measured.results:
            if name not in _BASELINES and (ratio := speed_up(measured, name)):
                ratios[measured.group, name].append(ratio)
    lines = [f"{'speed-ups':32}{'cases':>6}{'geomean':>9}{'worst':>7}{'best':>7}  under {_LOSS}"]
    for (group, name), values in ratios.items():
        figures = (
            f"{len(values):6}{geometric_mean(values):9.2f}{min(values):7.2f}{max(values):7.2f}"
        )
        lines.append(f"{group:14}{name:18}{figures}{sum(x < _LOSS for x in values):12}")
    if len(measurements) > 1:
        lines += ["", *_worst_cases(measurements)]
    return "\n".join(lines)


def draw_chart(measurements: list[Measurement], title: str, path: str) -> None:
    bars = {f"{m.group}: {m.name}": ratio for m in measurements if (ratio := speed_up(m, "rapt"))}
    figure = import_module("matplotlib.figure").Figure(
        (8, 1.2 + 0.2 * len(bars)), layout="constrained"
    )
    axes = figure.subplots()
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in bars.values()]
    drawn = axes.barh(list(bars), [ratio - 1 for ratio in bars.values()], left=1, color=colours)
    axes.bar_label(drawn, [f"{ratio:.2f}" for ratio in bars.values()], padding=3, fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlim(min(0.8, *bars.values()) / 1.2, max(bars.values()) * 1.3)
    axes.set_ylim(len(bars), -1)
    axes.tick_params(labelsize=8)
    axes.set_xlabel("speed-up over PyTorch's default")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path)
