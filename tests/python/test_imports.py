import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import rapt

FIRST_CALLS = """
import sys, threading, rapt, torch
from concurrent.futures import ThreadPoolExecutor

x, barrier = torch.ones(1, 1, 2, 8), threading.Barrier(7)
calls = [lambda: rapt.attention(x, x, x)] * 4 + [
    lambda: rapt.attention(*[x.numpy()] * 3),
    lambda: rapt.flash_attn.flash_attn_func(x, x, x),
    lambda: rapt.xformers.memory_efficient_attention(x, x, x),
]
sys.setswitchinterval(1e-5)
with ThreadPoolExecutor(7) as pool:
    assert all((out == 1).all() for out in pool.map(lambda f: (barrier.wait(), f())[1], calls))
"""


def test_first_calls_from_several_threads():
    done = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


FIRST_SCORE_MOD = """
import torch, rapt

class Model(torch.nn.Module):
    def forward(self, x):
        return rapt.torch.flex_attention(x, x, x, lambda s, b, h, i, j: s.abs())

x = torch.ones(1, 1, 2, 8)
{}
Model()(x.requires_grad_()).sum().backward()
assert (x.grad == 1).all()
"""


@pytest.mark.parametrize(
    "first_call",
    [
        "torch.export.export(Model(), (x,), strict=False)",
        "with torch.inference_mode(): Model()(x)",
    ],
    ids=["export", "inference"],
)
def test_an_adapter_keeps_nothing_of_the_mode_that_imports_it(first_call):
    program = FIRST_SCORE_MOD.format(first_call)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def imports_of(path, package, modules):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in modules else source


def test_no_import_circle():
    """Imports inside functions count, and so do the adapters that load on first use."""
    root = Path(rapt.__file__).parents[1]
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (*root.glob("rapt/**/*.py"), *root.glob("rapt/*.pyi"))
    }
    graph = {
        name: set(imports_of(path, ".".join(path.parent.relative_to(root).parts), paths))
        for name, path in paths.items()
    }
    graph["rapt"] |= {f"rapt.{name}" for name in rapt._ADAPTERS}
    assert "rapt._kernels" in graph["rapt._tensors"]
    TopologicalSorter(graph).prepare()
