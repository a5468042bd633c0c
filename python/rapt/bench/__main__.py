"""Times rapt beside PyTorch's attention backends, and beside other libraries that are installed."""

import argparse
import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import __version__, _binding
from ._cases import Case, cpu_cases, gpu_cases
from ._inputs import MASKS
from ._measure import measure
from ._report import HEADER, draw_chart, summary, table


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m rapt.bench", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="groups, or parts of 'group: name' (default: all but models)")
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
    add("--rounds", type=int, default=9, help="samples of each contender (default: 9)")
    add("--json", type=Path, metavar="FILE", help="write the measurements")
    add("--chart", metavar="FILE", help="draw the speed-ups; needs matplotlib")
    return parser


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
    parts = set(args.cases) - {case.group for case in cases}
    return [
        c for c in cases if c.group in args.cases or any(p in f"{c.group}: {c.name}" for p in parts)
    ]


def _main() -> int:
    parser = _parser()
    args = parser.parse_args()
    cases = _chosen_cases(args)
    if not cases:
        parser.error(f"no case matches {args.cases}; --list names them")
    if args.rounds < 1 or min(args.shape or [1]) < 1 or cases[0].heads % cases[0].kv_heads:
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
    print(setting, HEADER, sep="\n")
    measurements = []
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():  # as capture needs
        for number, case in enumerate(cases, 1):
            if sys.stderr.isatty():
                print(f"[{number}/{len(cases)}]", end="\r", file=sys.stderr)
            measurements.append(measure(case, args.device, args.also, args.peers, args.rounds))
            print(table(measurements[-1]), flush=True)
            if on_gpu:
                torch.cuda.empty_cache()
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
