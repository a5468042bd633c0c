"""Trains a small GPT on the bytes of a text, once with rapt's attention and once with PyTorch's."""

import sys
from pathlib import Path

import torch
from torch import nn

import rapt

WIDTH, HEADS, CONTEXT, BATCH, STEPS = 64, 4, 96, 8, 200


class Block(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.to_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.to_qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.to_out(self.attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.Sequential(
            Block(attention), Block(attention), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)
        )

    def forward(self, text):
        return self.layers(self.bytes(text) + self.places.weight)


def train(attention, text):
    torch.manual_seed(0)
    model = Gpt(attention).to(text.device)
    optimiser, windows, losses = (
        torch.optim.AdamW(model.parameters(), 3e-3),
        text.unfold(0, CONTEXT + 1, 1),
        [],
    )
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = nn.functional.cross_entropy(model(batch[:, :-1]).mT, batch[:, 1:])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return torch.tensor(losses)


path = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "LICENSE"
text = torch.tensor(list(path.read_bytes()), device="cuda" if torch.cuda.is_available() else "cpu")
ours = train(rapt.torch.scaled_dot_product_attention, text)
stock = train(nn.functional.scaled_dot_product_attention, text)
for step in (*range(0, STEPS, 40), STEPS - 1):
    print(f"step {step:3}: rapt {ours[step]:.4f}, PyTorch {stock[step]:.4f}")
gap = (ours - stock).abs().max().item()
print(f"the losses {'agree' if gap < 0.01 else 'differ'}: at most {gap:.1e} apart")
sys.exit(not gap < 0.01)
