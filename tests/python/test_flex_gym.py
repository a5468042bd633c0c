"""Every mask and score function of the attn-gym package, against PyTorch's result in fp64."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

from flex import assert_matches, fused, inputs  # noqa: F401

masks = pytest.importorskip("attn_gym.masks", reason="attn-gym is not installed")
mods = pytest.importorskip("attn_gym.mods")

SHAPE = BATCH, HEADS, LENGTH, _ = 2, 2, 144, 16


def offsets(device):
    return torch.tensor([0, 50, 61, 130, LENGTH], device=device)


def top_tiles(device):
    return torch.rand(BATCH, HEADS, 9, 9, device=device).topk(3).indices


def tile_sizes(device):
    return torch.tensor([16, 3, 16, 16, 9, 16, 1, 16, 12], device=device)


MASKS = {
    "batchify_mask_mod": lambda d: (masks.causal_mask, 40),
    "generate_block_diffusion_mask": lambda d: (LENGTH // 2, 8),
    "generate_dilated_sliding_window": lambda d: (30, 3),
    "generate_doc_mask_mod": lambda d: (masks.causal_mask, offsets(d)),
    "generate_packed_causal_doc_mask_mod": lambda d: (offsets(d),),
    "generate_vision_cross_attention_mask_mod": lambda d: (
        torch.tensor([[3, 70], [60, 140]], device=d),
        LENGTH // 2,
    ),
    "generate_global_sliding_window": lambda d: (9, torch.arange(LENGTH, device=d) % 100 == 7),
    "generate_jetspec_training_mask_mod": lambda d: (70, 8),
    "generate_jetspec_tree_causal_mask_mod": lambda d: (
        5,
        masks.build_tree_ancestor_matrix([i // 3 for i in range(LENGTH)], d),
    ),
    "generate_natten": lambda d: (12, 12, 5, 3),
    "generate_tiled_natten": lambda d: (12, 12, 5, 5, 4, 4),
    "generate_morton_natten": lambda d: (16, 16, 5, 5),
    "generate_prefix_lm_mask": lambda d: (70,),
    "generate_shared_prefix_mask_mod": lambda d: (offsets(d), torch.tensor([0, 0, 2, 0], device=d)),
    "generate_sliding_window": lambda d: (20,),
    "generate_sta_mask_mod_2d": lambda d: ((8, 16), (4, 12), (4, 4), 16),
    "generate_sta_mask_mod_3d": lambda d: ((4, 4, 8), (2, 2, 6), (2, 2, 2), 16),
    "generate_spatial_head_mask_mod": lambda d: (16, 4, 32, 1, True, 16),
    "generate_temporal_head_mask_mod": lambda d: (16, 4, 32, 1),
    "generate_vsa_mask_mod": lambda d: (top_tiles(d), 16, tile_sizes(d)),
}


def learnt(device, *shape):
    return (torch.randn(shape, device=device) / 2).requires_grad_()


def graph(device):
    return torch.rand(BATCH, LENGTH, LENGTH, device=device) < 0.03


def edge_paths(device):
    types = torch.randint(4, (BATCH, LENGTH, LENGTH), device=device)
    return mods.shortest_path_edge_types(graph(device), types, 3)


SCORES = {
    "generate_activation_score_mod": lambda d: (F.gelu, 1.0),
    "generate_alibi_bias": lambda d: (HEADS,),
    "generate_graphormer_spatial_bias": lambda d: (
        learnt(d, HEADS, 6),
        mods.shortest_path_distances(graph(d), 4),
    ),
    "generate_graphormer_edge_bias": lambda d: (learnt(d, HEADS, 3, 4), *edge_paths(d)),
    "generate_mla_rope_score_mod": lambda d: (
        learnt(d, BATCH, HEADS, LENGTH, 4),
        learnt(d, BATCH, 1, LENGTH, 4),
        HEADS,
        0.5,
    ),
    "generate_sandwich_bias": lambda d: (HEADS, LENGTH, 16, d),
    "generate_tanh_softcap": lambda d: (2,),
}


def made(name, device):
    """A score function, and those of its tensors that have gradients."""
    arguments = SCORES[name](device)
    tracked = [x for x in arguments if getattr(x, "requires_grad", False)]
    return getattr(mods, name)(*arguments), tracked


def test_no_function_is_left_out():
    names = {name for module in (masks, mods) for name in dir(module)}
    assert {name for name in names if name.startswith("generate_")} <= {*MASKS, *SCORES}


@pytest.mark.parametrize("name", MASKS)
def test_masks(device, name):
    mask_mod = getattr(masks, name)(*MASKS[name](device))
    block_mask = create_block_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, device, BLOCK_SIZE=64)
    assert_matches(*inputs(device, shape=SHAPE), None, block_mask)


def test_block_masks_made_by_hand(device):
    tiles, sizes = top_tiles(device), tile_sizes(device)
    causal = masks.causal.create_causal_block_mask_fast(None, None, LENGTH, LENGTH, device, 64)
    assert_matches(*inputs(device, shape=SHAPE), None, causal)
    for given in (None, sizes):
        block_mask = masks.create_vsa_block_mask(tiles, 16, 9, given)
        exact = masks.generate_vsa_mask_mod(tiles, 16, given)
        assert_matches(*inputs(device, shape=SHAPE), None, block_mask, exact_mask=exact)


@pytest.mark.parametrize("name", SCORES)
def test_scores_on_the_cpu(name):
    torch.manual_seed(0)
    score_mod, tracked = made(name, "cpu")
    assert_matches(*inputs("cpu", shape=SHAPE), score_mod, learnt=tracked, factor=3)


@pytest.mark.emulated
def test_all_scores_fused_at_once(fused):  # noqa: F811
    """One kernel for each pass, as compiling is what takes the time."""
    functions, tracked = zip(*(made(name, fused) for name in SCORES), strict=True)
    table = learnt(fused, 2 * LENGTH)

    def score_mod(score, b, h, i, j):
        return sum(each(score, b, h, i, j) for each in functions) / 3 + table[i - j]

    q, k, v = inputs(fused, torch.float16, SHAPE)
    assert_matches(q, k, v, score_mod, learnt=[table, *(x for each in tracked for x in each)])


def test_softcap_with_the_approximate_tanh():
    """Its generator would also import Inductor, to register a lowering."""
    torch.manual_seed(0)

    def score_mod(score, b, h, i, j):
        return 2 * mods.softcapping._tanh_approx(score / 2)

    assert_matches(*inputs("cpu", shape=SHAPE), score_mod)
