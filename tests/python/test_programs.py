"""The command-line tools, the examples and the code in the manual."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rapt.bench import __main__ as bench
from rapt.bench import _real_work
from rapt.bench._inputs import count_flops, make_inputs
from rapt.bench._measure import measure
from rapt.bench._timing import median_seconds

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


def errors_of(case, device):
    on_gpu = device == "cuda"
    case = replace(case, clock=case.clock if on_gpu else "synced", rounds=1, peers=("torch",))
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
        results = measure(case, device, []).results
    assert all(result.seconds for result in results.values()), results
    return {name: result.error for name, result in results.items() if name.startswith("rapt")}


def test_bench_serving_step(device):
    case = _real_work.serving_step("", [(20, 13), (40, 0), (2, 5), (2, 70)])
    errors = errors_of(case, device)
    assert errors.keys() == {"rapt", "rapt-two-calls"} and all(e < 1e-2 for e in errors.values())
    pairs = sum(range(14, 34)) + sum(range(1, 41)) + 6 + 7 + 71 + 72
    assert count_flops(case, make_inputs(case, device)) == 4 * pairs * 32 * 128


def test_bench_shapes_the_scores():
    def scores(name):
        case = next(case for case in _real_work.peaked() if case.name == name)
        x = make_inputs(replace(case, batch=1, queries=64, keys=64), "cpu")
        return x.q.float() @ x.k.float().mT / case.width**0.5

    assert scores("d64 float16 full, Q x 10").std() == pytest.approx(10, rel=0.05)
    falling = scores("d128 bfloat16 full, falling by 300")
    assert (falling[..., 0] - falling[..., -1]).mean() == pytest.approx(300, rel=0.05)


def test_bench_on_a_shared_card(gpu):
    case = next(case for case in _real_work.shared() if case.clock == "shared")
    assert errors_of(replace(case, queries=1024, keys=1024), gpu)["rapt"] < 1e-2


def test_bench_is_not_misled_by_a_clock_that_drops():
    """It drops between the two samples of the middle round, after one each to warm up."""
    slowness = iter([1.0] * (2 + 9) + [1.07] * 9)
    samplers = {name: lambda: (next(slowness), 1) for name in ("one", "other")}
    seconds = median_seconds(samplers, "synced", rounds=9)
    assert seconds["one"] == pytest.approx(seconds["other"]) and 1 <= seconds["one"] <= 1.07


def test_bench_draws_by_its_seed():
    first, again, other = (list(_real_work.random_calls(seed)) for seed in (0, 0, 1))
    assert len(first) == 160 and first == again != other


def test_bench_reads_captures_and_outlives_a_failure(tmp_path, monkeypatch, capsys):
    q, k, v = torch.randn(3, 2, 40, 16)
    torch.save({"broken": (q, k, v[:, :9]), "sound": (q, k[:1], v[:1])}, tmp_path / "layers")
    flags = ["--captures", str(tmp_path / "layers"), "--json", str(tmp_path / "figures")]
    monkeypatch.setattr(sys, "argv", ["", "trained", "--device", "cpu", "--rounds", "1", *flags])
    assert bench._main() == 1
    assert "failed    trained: broken" in capsys.readouterr().out
    sound = json.loads((tmp_path / "figures").read_text())["cases"][1]
    assert 0 < sound["results"]["rapt"]["error"] < 1e-5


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
