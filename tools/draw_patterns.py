"""Draws the pictures of docs/sparse.md, from that page's own examples."""

import re
from pathlib import Path

import torch
from matplotlib.image import imsave

docs, page = Path(__file__).parents[1] / "docs", {}
for block in re.findall(r"```python\n(.*?)```", (docs / "sparse.md").read_text(), re.DOTALL):
    exec(block, page)
key = torch.arange(0, 768, 4, device=page["device"])
query = key[:, None]
for name, pattern in {
    "documents": page["same_document"](0, 0, query, key),
    "tiles": page["neighbours"][query // 64, key // 64],
    "bias": page["relative_bias"](0, 0, 0, query, key),
}.items():
    values = pattern.detach().float().cpu()
    imsave(docs / "patterns" / f"{name}.png", values, cmap="Blues", metadata={"Software": None})
