"""Imports of flash_attn, flash_attn_interface and xformers that resolve to rapt."""

import sys
from importlib import import_module, invalidate_caches, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec

import pytest
import torch

import rapt
import rapt.flash_attn
import rapt.xformers
from plain import assert_near, normal, plain_attention

ALL = ("flash_attn", "flash_attn_interface", "xformers")
THEIR_MODEL = """
import flash_attn_interface
import xformers
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_varlen_func
from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask
from xformers.ops.fmha.cutlass import BwOp, FwOp

def by_flash_attn(x, mask):
    x, indices, offsets, longest, _ = unpad_input(x, mask)
    out = flash_attn_varlen_func(x, x, x, offsets, offsets, longest, longest, causal=True)
    return pad_input(out, indices, *mask.shape)

def by_version_3(x):
    return flash_attn_interface.flash_attn_func(x, x, x, None, True)

def by_xformers(x):
    bias, x = BlockDiagonalCausalMask.from_tensor_list([x])
    return bias.split(xformers.ops.memory_efficient_attention(x, x, x, bias, op=(FwOp, BwOp)))[0]
"""


def take_their_modules():
    return {name: sys.modules.pop(name) for name in [*sys.modules] if name.split(".")[0] in ALL}


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """The only folder that may hold these packages. Afterwards, imports are as they were."""
    others = [x for x in sys.path if not any(PathFinder.find_spec(name, [x]) for name in ALL)]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *others])
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    before = take_their_modules()
    yield tmp_path
    take_their_modules()
    sys.modules.update(before)


def install(site, package):
    (site / package).mkdir()
    (site / package / "__init__.py").write_text("__version__ = 'installed'")
    (site / package / "extra.py").touch()
    invalidate_caches()


def test_their_code_runs_unedited(device):
    assert not any(map(find_spec, ALL))
    assert rapt.stand_in() == rapt.stand_in() == ALL
    model = {}
    exec(THEIR_MODEL, model)
    (x,) = normal((2, 5, 2, 16), device=device)
    expected = plain_attention(*[x.transpose(1, 2)] * 3, causal=True).transpose(1, 2)
    assert_near(model["by_flash_attn"](x, torch.ones(2, 5, device=device)), expected)
    assert_near(model["by_version_3"](x), expected)
    assert_near(model["by_xformers"](x), expected)


def test_the_modules_are_rapts_own():
    rapt.stand_in()
    for name in ("flash_attn.layers.rotary", "xformers.ops.fmha.attn_bias", "xformers.ops"):
        own = f"rapt.{name.replace('xformers.ops', 'xformers')}"
        assert import_module(name) is import_module(own) and sys.modules[own].__spec__.name == own
    assert import_module("flash_attn_interface") is rapt.flash_attn_3
    assert import_module("rapt.xformers.attn_bias") is rapt.xformers.fmha.attn_bias
    for name in ("flash_attn.cute", "flash_attn.layers.other", "xformers.components"):
        with pytest.raises(ModuleNotFoundError, match=name):
            import_module(name)


def test_libraries_find_the_packages_and_their_versions():
    rapt.stand_in()
    assert all(map(find_spec, ALL)) and not sys.modules.keys() & ALL
    assert metadata.version("flash-attn") == import_module("flash_attn").__version__
    assert metadata.version("xformers") == import_module("xformers").__version__
    assert metadata.version("flash-attn-3") == import_module("flash_attn_interface").__version__
    sys.path[:] = []  # or every installed package would be read
    assert metadata.packages_distributions() == {
        name: [name.replace("interface", "3")] for name in ALL
    }
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("flash-attn-4")


def test_an_installed_package_is_left_alone(site):
    install(site, "xformers")
    assert rapt.stand_in("xformers") == ()
    assert import_module("xformers").__version__ == "installed"
    with pytest.raises(RuntimeError, match="xformers is already imported"):
        rapt.stand_in(shadow=True)
    assert find_spec("flash_attn") is None
    assert rapt.stand_in() == ("flash_attn", "flash_attn_interface")


@pytest.mark.parametrize("package", ALL)
def test_an_installed_package_is_shadowed_when_asked(site, package):
    install(site, package)
    assert rapt.stand_in(package, shadow=True) == (package,)
    assert import_module(package).__version__ != "installed"
    assert [name for name in ALL if find_spec(name)] == [package]
    with pytest.raises(ModuleNotFoundError):
        import_module(f"{package}.extra")


def test_other_packages_are_refused():
    with pytest.raises(ValueError, match="packages holds 'flash-attn'"):
        rapt.stand_in("xformers", "flash-attn")
    assert find_spec("xformers") is None
