"""The command-line tools, the examples and the code in the manual."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if page.exists() and "```python" in page.read_text()
]


def run(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=400,
    )


def output_of(*arguments, **environment):
    done = run(*arguments, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_info_and_the_cap_on_instruction_sets():
    assert "CPU with scalar" in output_of("-m", "rapt.info", RAPT_CPU_ISA="scalar")
    assert (
        'RAPT_CPU_ISA is "mmx"; expected one of scalar'
        in run("-m", "rapt.info", RAPT_CPU_ISA="mmx").stderr
    )


def test_import_needs_no_framework():
    assert (
        output_of("-c", "import sys, rapt; print({'torch', 'numpy'} & sys.modules.keys())")
        == "set()\n"
    )


def test_bench(device, tmp_path):
    path = tmp_path / "figures.json"
    text = output_of(
        "-m",
        "rapt.bench",
        "--device",
        device,
        "--shape",
        1,
        4,
        2,
        64,
        64,
        32,
        "--train",
        "--causal",
        "--rounds",
        1,
        "--json",
        path,
    )
    results = json.loads(path.read_text())["cases"][0]["results"]
    assert (
        "speed-up" in text
        and results["rapt"]["seconds"] > 0
        and 0 < results["rapt"]["error"] < 1e-2
    )


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="it downloads a model")
def test_gpt2_example():
    assert "logits match" in output_of(ROOT / "examples/gpt2.py")


def test_training_example():
    assert "losses agree" in output_of(ROOT / "examples/train_gpt.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    assert "rapt" in namespace
