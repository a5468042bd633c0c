"""Checks that each folder of src includes only from itself and from the layers beneath it."""

import re
import sys
from pathlib import Path

BASE = ["core", "reference", "tasks"]
GPU = [*BASE, "cuda/runtime", "cuda/common", "cuda/support"]


def allowed(folder):
    if folder in GPU:
        return GPU[: GPU.index(folder) + 1]
    if folder.startswith("cpu"):
        return [*BASE, "cpu", "cpu/simd", folder]
    return [*GPU, str(Path(folder).parent), folder]


source = Path(__file__).parent.parent / "src"
faults = [
    f"{file} includes from {included}"
    for file in source.rglob("*.[ch]*")
    for included in re.findall(r'#include "(.+)/', file.read_text())
    if included not in allowed(str(file.parent.relative_to(source)))
]
print("\n".join(faults) or "includes point only downwards")
sys.exit(bool(faults))
