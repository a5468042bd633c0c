"""The test starts this file as a program, which forks ranks that each check their shard."""

import os
import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as stock

import rapt
from plain import assert_near, normal, plain_attention
from rapt.distributed import all_to_all_attention, ring_attention, shard, unshard

RANK_COUNTS = (2, 4)


def test_matches_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
    done = subprocess.run(
        [sys.executable, __file__, tmp_path.as_uri()],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("checked") == sum(RANK_COUNTS)


def check_dtensors(ranks):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2, ranks // 2))

    def spread(x, *dims):
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        return distribute_tensor(x.detach(), mesh, placements).requires_grad_()

    def native(q, k, v, bias):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return rapt.attention(q, k, v, bias=bias, sinks=sinks, layout="blhd").transpose(1, 2)

    torch.manual_seed(0)
    sinks, drop_in = torch.randn(12), rapt.torch.scaled_dot_product_attention
    for attend, dims, kv_dims, kv_heads, stays in (
        (native, (0, 1), (0, 1), 4, True),
        (partial(drop_in, enable_gqa=True), (1, 1), (None, None), 1, True),
        (stock, (1, 0), (1, 0), 12, True),
        (native, (1, 2), (2, None), 3, False),  # neither of these can be divided
    ):
        shapes = (3, 12, 6, 8), *[(3, kv_heads, 4, 8)] * 2, (1, 12, 6, 4)
        whole = normal(*shapes, grad=True)
        own = [
            spread(x, *d)
            for x, d in zip(whole, (dims, kv_dims, kv_dims, (None, None)), strict=True)
        ]
        served = rapt.torch.stats()["served"]
        with rapt.torch.activate(), CommDebugMode() as traffic:
            out = attend(*own)
        assert rapt.torch.stats()["served"] - served == (attend is stock)
        assert (out.placements == own[0].placements and not traffic.get_total_counts()) == stays
        expected = plain_attention(
            *whole[:3], bias=whole[3], sinks=sinks if attend is native else None
        )
        assert_near(out.full_tensor(), expected)
        found = torch.autograd.grad(out, own, out.detach().cos())
        for one, wanted in zip(
            found, torch.autograd.grad(expected.sin().sum(), whole), strict=True
        ):
            assert_near(one.full_tensor(), wanted)

    torch.manual_seed(0)
    (q,), scales = normal((2, 8, 3, 8), dtype=torch.float16), torch.rand(2, 4) + 0.5
    caches = normal(*[(2, 4, 5, 8)] * 2, dtype=torch.float8_e4m3fn)
    serving = {"k_scale": scales, "v_scale": scales[0], "tree_mask": torch.rand(2, 3, 3) > 0.5}
    out = rapt.attention(spread(q, 0, 1).detach(), *caches, **serving)
    assert torch.equal(out.full_tensor(), rapt.attention(q, *caches, **serving))

    x = spread(torch.eye(16).repeat(2, 1, 1, 1), 0, None)
    torch.manual_seed(dist.get_rank() % (ranks // 2))
    kept = rapt.attention(x, x, x, dropout=0.5).to_local() != 0
    dist.all_gather(everyones := [kept.clone() for _ in range(ranks)], kept)
    assert torch.equal(everyones[0], everyones[ranks // 2 - 1])
    assert not torch.equal(everyones[0], everyones[ranks // 2])


def check_rank(rank, ranks, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for attend in (ring_attention, all_to_all_attention):
        for causal, masked, dtype, precise in (
            (False, False, torch.float32, False),
            (True, True, torch.float32, False),
            (True, False, torch.bfloat16, False),
            (True, False, torch.bfloat16, True),
        ):
            torch.manual_seed(0)
            whole = normal((2, 8, 48, 16), (2, 4, 48, 16), (2, 4, 48, 16), dtype=dtype)
            mask = torch.rand(2, 48) > 0.4 if masked else None
            direction = torch.randn_like(whole[0])
            expected = plain_attention(
                *(x.requires_grad_() for x in whole),
                causal=causal,
                mask=mask[:, None, None] if masked else None,
            )
            own = [shard(x.detach()).requires_grad_() for x in whole]
            with rapt.options(precise=precise):
                out = attend(*own, causal=causal, key_mask=shard(mask, 1) if masked else None)
            assert_near(unshard(out.detach()), expected)
            found = torch.autograd.grad(out, own, shard(direction))
            for one, wanted in zip(
                found, torch.autograd.grad(expected, whole, direction.double()), strict=True
            ):
                assert_near(one, shard(wanted))
        for odd in (own[0][:, :, :2], own[0].double()):
            with pytest.raises(ValueError, match="q on rank 1 differs"):
                attend(odd if dist.get_rank() == 1 else own[0], *own[1:])
        with pytest.raises(ValueError, match=r"k has dtype torch\.float8_e4m3fn"):
            attend(own[0], *(x.detach().to(torch.float8_e4m3fn) for x in own[1:]))
        for name in ("scale", "softcap"):
            with pytest.raises(TypeError, match=f"{name} requires a gradient"):
                attend(*own, **{name: torch.tensor(0.5, requires_grad=True)})
    check_dtensors(ranks)
    print("checked", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    for name in ("rapt.torch", "torch.distributed.tensor.debug"):  # or every rank would
        import_module(name)
    for ranks in RANK_COUNTS:
        torch.multiprocessing.start_processes(
            check_rank, (ranks, f"{sys.argv[1]}/store{ranks}"), ranks, start_method="fork"
        )
