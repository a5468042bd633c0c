import pytest
import torch

import rapt
from plain import assert_near


def test_transformer_with_a_text_mask(device):
    diffusers = pytest.importorskip("diffusers")
    model = (
        diffusers.PixArtTransformer2DModel(
            num_attention_heads=2,
            attention_head_dim=24,
            num_layers=2,
            cross_attention_dim=48,
            sample_size=16,
            caption_channels=32,
            use_additional_conditions=False,
        )
        .to(device)
        .eval()
    )
    latents, text = torch.randn(2, 4, 16, 16, device=device), torch.randn(2, 9, 32, device=device)
    mask = torch.arange(9, device=device) < torch.tensor([[9], [4]], device=device)
    keywords = {
        "encoder_hidden_states": text,
        "encoder_attention_mask": mask,
        "timestep": torch.tensor([1, 500], device=device),
    }
    expected, before = model(latents, **keywords).sample, rapt.torch.stats()["served"]
    with rapt.torch.activate():
        assert_near(model(latents, **keywords).sample, expected)
    assert rapt.torch.stats()["served"] == before + 4
