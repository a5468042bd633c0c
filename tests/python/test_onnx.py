"""ONNX's Attention node cases, translated to the native call."""

import numpy as np
import pytest

import rapt

onnx = pytest.importorskip("onnx")
KNOWN = {
    "is_causal",
    "kv_num_heads",
    "q_num_heads",
    "scale",
    "softcap",
    "softmax_precision",
    "qk_matmul_output_mode",
    "left_window_size",
    "right_window_size",
}


def node_cases():
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import attention  # noqa: F401, as importing it makes the cases

    return [case for case in node._NodeTestCases if case.model.graph.node[0].op_type == "Attention"]


def attend(settings, q, k, v, mask=None, past_k=None, past_v=None, lengths=None):
    rank = q.ndim
    if rank == 3:
        heads = (settings["q_num_heads"], *[settings["kv_num_heads"]] * 2)
        q, k, v = (
            x.reshape(*x.shape[:2], n, -1).swapaxes(1, 2)
            for x, n in zip((q, k, v), heads, strict=True)
        )
    past = 0 if past_k is None else past_k.shape[2]
    if past_k is not None:
        k, v = np.concatenate([past_k, k], 2), np.concatenate([past_v, v], 2)
    keywords = {
        "scale": settings.get("scale"),
        "softcap": settings.get("softcap") or None,
        "k_lengths": lengths,
    }
    if mask is not None:  # a short mask hides the keys beyond it
        hidden = False if mask.dtype == bool else -np.inf
        mask = np.pad(
            mask[(None,) * (4 - mask.ndim)],
            [(0, 0)] * 3 + [(0, k.shape[2] - mask.shape[-1])],
            constant_values=hidden,
        )
        keywords["mask" if mask.dtype == bool else "bias"] = mask
    shift = past if lengths is None else lengths.reshape(-1, 1, 1, 1) - q.shape[2]
    ahead = np.arange(k.shape[2]) - np.arange(q.shape[2]).reshape(1, 1, -1, 1) - shift
    left, right = (
        side if side >= 0 else np.inf
        for side in (settings.get(f"{name}_window_size", -1) for name in ("left", "right"))
    )
    keywords["mask"] = (
        keywords.get("mask", True)
        & (ahead >= -left)
        & (ahead <= (0 if settings.get("is_causal") else right))
    )
    out = rapt.attention(q, k, v, **keywords)
    return out.swapaxes(1, 2).reshape(len(q), q.shape[2], -1) if rank == 3 else out


@pytest.mark.parametrize("case", node_cases(), ids=lambda case: case.name)
def test_node_case(case):
    """Only the first output is compared. The others are copies of K and V, or the scores."""
    node = case.model.graph.node[0]
    settings = {
        attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute
    }
    assert settings.keys() <= KNOWN
    inputs, (expected, *_) = case.data_sets[0]
    given = iter(inputs)
    out = attend(settings, *(next(given) if name else None for name in node.input))
    tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[expected.dtype.name]
    np.testing.assert_allclose(
        out.astype(np.float32), expected.astype(np.float32), atol=tolerance, rtol=tolerance
    )
