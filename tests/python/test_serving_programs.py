"""The serving example, and the benchmark's group `serving` at small sizes."""

import runpy
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from rapt.bench import _measure, _real_work, _report

CASES = {case.name: case for case in _real_work.serving()}


def shrunk(case):
    chunks = tuple(min(new, 32) for new in case.chunks[:3])
    lengths = tuple(new + old // 100 for new, old in zip(chunks, case.lengths, strict=False))
    sizes = {"heads": 4, "kv_heads": 2, "width": 64, "queries": sum(chunks), "keys": 512}
    return replace(case, **sizes, chunks=chunks, lengths=lengths, prefix=case.prefix // 128)


@pytest.mark.parametrize("name", CASES)
def test_every_row_is_timed_and_right(device, name, monkeypatch):
    monkeypatch.setattr(_measure, "plain_product", lambda: lambda: sum(range(10**5)))  # it is slow
    on_gpu = device == "cuda"
    case = replace(shrunk(CASES[name]), clock="warm" if on_gpu else "synced", rounds=1)
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
        measured = _measure.measure(case, device, [])
    assert all(result.seconds for result in measured.results.values()), measured
    errors = [r.error for name, r in measured.results.items() if not name.startswith("plain-")]
    assert all(error < 4e-3 for error in errors), measured
    is_beside_a_read = name.startswith("decode") and "plain-read" in measured.results
    assert is_beside_a_read or _report.speed_up(measured, "rapt")


def test_example(capsys):
    try:
        runpy.run_path(str(Path(__file__).parents[2] / "examples/serve_step.py"))
    finally:
        torch.set_default_device(None)
    assert "every step matches" in capsys.readouterr().out
