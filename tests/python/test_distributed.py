"""The test starts this file as a program, which forks ranks that each check their shard."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from plain import assert_near, normal, plain_attention
from rapt.distributed import all_to_all_attention, ring_attention, shard, unshard

RANK_COUNTS = (2, 4)


def test_matches_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, __file__, tmp_path.as_uri()],
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("checked") == sum(RANK_COUNTS)


def check_rank(rank, ranks, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for attend in (ring_attention, all_to_all_attention):
        for causal, masked, dtype in (
            (False, False, torch.float32),
            (True, True, torch.float32),
            (True, False, torch.bfloat16),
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
        for name in ("scale", "softcap"):
            with pytest.raises(TypeError, match=f"{name} requires a gradient"):
                attend(*own, **{name: torch.tensor(0.5, requires_grad=True)})
    print("checked", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    import_module("torch.fx.experimental.symbolic_shapes")  # or autograd does, on every rank
    for ranks in RANK_COUNTS:
        torch.multiprocessing.start_processes(
            check_rank, (ranks, f"{sys.argv[1]}/store{ranks}"), ranks, start_method="fork"
        )
