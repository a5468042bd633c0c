"""Makes vLLM's wheel for CUDA run on the CPU, and shows it rapt's entry point."""

import os
import sys
import tempfile
import tomllib
from pathlib import Path

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it looks for a route to the outside
    # The engine prepares its batches with Triton kernels, which then run in Python.
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}

# rapt runs from its sources, so this is the part of its wheel's metadata that vLLM reads.
project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
site = tempfile.TemporaryDirectory()
metadata = Path(site.name, "rapt_attention-0.dist-info")
metadata.mkdir()
(metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0\n")
(metadata / "entry_points.txt").write_text(
    "".join(
        f"[{group}]\n{name} = {target}\n"
        for group, entries in project["entry-points"].items()
        for name, target in entries.items()
    )
)
sys.path.append(site.name)
