"""Times rapt beside PyTorch's attention backends, and beside other libraries that are installed."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import __version__, _binding
from . import _real_work
from ._cases import Case, cpu_cases, gpu_cases
from ._flex import flex_cases
from ._inputs import MASKS
from ._latent import LatentCase, latent, measure_latent
from ._measure import Measurement, measure, refusal_for
from ._report import HEADER, draw_chart, summary, table
from ._sparse import sparse
from ._tangent import tangent_cases
from ._trained import Layer, capture, trained

_ON_REQUEST = (
    "mixed",
    "serving",
    "latent",
    "training",
    "tangent",
    "sparse",
    "flex",
    "peaked",
    "trained",
    "random",
    "shared",
    "sustained",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m rapt.bench", description=__doc__)
    add = parser.add_argument
    add(
        "cases",
        nargs="*",
        help="groups, or parts of 'group: name' (default: all but models, "
        f"{', '.join(_ON_REQUEST)})",
    )
    add("--list", action="store_true", help="name the cases and stop")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--shape",
        type=int,
        nargs=6,
        metavar=("BATCH", "HEADS", "KV_HEADS", "QUERIES", "KEYS", "WIDTH"),
        help="time this shape instead",
    )
    add(
        "--dtype", choices=("float16", "bfloat16", "float32"), default="bfloat16", help="of --shape"
    )
    add("--causal", action="store_true", help="for --shape")
    add("--mask", choices=MASKS, help="for --shape")
    add("--train", action="store_true", help="for --shape: time forward plus backward")
    add("--peers", nargs="*", metavar="NAME", help="time only these, such as torch")
    add(
        "--also",
        nargs="+",
        default=[],
        metavar="SETTING",
        help="also time rapt with this backend forced, or this option on",
    )
    add("--rounds", type=int, help="samples of each contender (default: 9; random 5; sustained 3)")
    add("--q-times", type=float, default=1, metavar="X", help="multiply Q, for peaked scores")
    add("--seed", type=int, default=0, help="of the group random (default: 0)")
    add(
        "--models",
        nargs="+",
        default=["openai-community/gpt2"],
        metavar="NAME",
        help="whose layers the group trained captures; needs transformers (default: GPT-2)",
    )
    add("--save-captures", type=Path, metavar="FILE", help="write those layers' Q, K and V")
    add("--captures", nargs="+", type=Path, metavar="FILE", help="read them, instead of --models")
    add("--json", type=Path, metavar="FILE", help="write the measurements")
    add("--chart", metavar="FILE", help="draw the speed-ups; needs matplotlib")
    return parser


def _trained_layers(args: argparse.Namespace) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for source in args.captures or args.models:
        layers |= torch.load(source, weights_only=True) if args.captures else capture(source)
    if args.save_captures:
        torch.save(layers, args.save_captures)
    return layers


def _requested_group(group: str, args: argparse.Namespace) -> Iterator[Case]:
    if group == "trained":
        cases = trained(_trained_layers(args), args.device)
    elif group == "tangent":
        cases = tangent_cases()
    elif group == "flex":
        cases = flex_cases()
    elif group == "random":
        cases = _real_work.random_calls(args.seed)
    elif group == "sparse":
        cases = sparse()
    elif group == "latent":
        cases = latent()
    else:
        cases = getattr(_real_work, group)()
    if args.device == "cuda":
        return cases
    return (replace(case, clock="synced") for case in cases if case.clock == "graph")


def _chosen_cases(args: argparse.Namespace) -> list[Case]:
    if args.shape:
        batch, heads, kv_heads, queries, keys, width = args.shape
        return [
            Case(
                "shape",
                "x".join(map(str, args.shape)),
                batch,
                heads,
                kv_heads,
                queries,
                keys,
                width,
                getattr(torch, args.dtype),
                args.causal,
                args.mask,
                task="train" if args.train else "forward",
                clock="graph" if args.device == "cuda" else "synced",
            )
        ]
    cases = list(gpu_cases() if args.device == "cuda" else cpu_cases())
    if not args.cases:
        return [case for case in cases if case.group != "models"]
    groups = {case.group for case in cases}
    parts = set(args.cases) - groups - set(_ON_REQUEST)
    chosen = [
        c for c in cases if c.group in args.cases or any(p in f"{c.group}: {c.name}" for p in parts)
    ]
    for group in _ON_REQUEST:
        starts = tuple(given for given in args.cases if given.partition(":")[0] == group)
        if starts:
            requested = _requested_group(group, args)
            chosen += (c for c in requested if f"{group}: {c.name}".startswith(starts))
    return chosen


def _with_flags(case: Case, args: argparse.Namespace) -> Case:
    return replace(
        case,
        name=case.name if args.q_times == 1 else f"{case.name}, Q x {args.q_times:g}",
        q_times=case.q_times * args.q_times,
        peers=case.peers if args.peers is None else tuple(args.peers),
        rounds=case.rounds if args.rounds is None else args.rounds,
    )


def _measure_or_fail(case: Case, args: argparse.Namespace) -> Measurement:
    try:
        if args.device == "cuda":
            torch.cuda.empty_cache()
        if isinstance(case, LatentCase):
            return measure_latent(case, args.device, args.also)
        return measure(case, args.device, args.also)
    except Exception as error:  # the other cases are still worth their time
        return Measurement(case.group, case.name, results={"rapt": refusal_for(error)})


def _main() -> int:
    parser = _parser()
    args = parser.parse_args()
    cases = [_with_flags(case, args) for case in _chosen_cases(args)]
    if not cases:
        parser.error(f"no case matches {args.cases}; --list names them")
    if cases[0].rounds < 1 or min(args.shape or [1]) < 1 or cases[0].heads % cases[0].kv_heads:
        parser.error("counts must be positive, and KV_HEADS must divide HEADS")
    if args.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    if args.list:
        print("\n".join(f"{case.group}: {case.name}" for case in cases))
        return 0
    on_gpu = args.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    device = _binding.describe_device(on_gpu, 0).partition(";")[0]
    setting = f"rapt {__version__}, torch {torch.__version__}, {device}"
    print(setting, HEADER, sep="\n", flush=True)
    measurements = []
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():  # as capture needs
        for number, case in enumerate(cases, 1):
            if sys.stderr.isatty():
                print(f"[{number}/{len(cases)}]", end="\r", file=sys.stderr)
            measurements.append(_measure_or_fail(case, args))
            print(table(measurements[-1]), flush=True)
    print("", summary(measurements), sep="\n")
    if args.json:
        args.json.write_text(
            json.dumps({"setting": setting, "cases": list(map(asdict, measurements))})
        )
    if args.chart:
        draw_chart(measurements, setting, args.chart)
    return int(any(m.results["rapt"].refusal for m in measurements))


if __name__ == "__main__":
    sys.exit(_main())
