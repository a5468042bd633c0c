"""Runs the pretrained GPT-2 on a paragraph, with rapt's attention and with PyTorch's."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import rapt

NAME = "openai-community/gpt2"
PARAGRAPH = (  # Jane Austen, Pride and Prejudice (1813)
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
    "must be in want of a wife. However little known the feelings or views of such a man may be on "
    "his first entering a neighbourhood, this truth is so well fixed in the minds of the "
    "surrounding"
)

rapt.transformers.register()
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(NAME)
ids = tokenizer(PARAGRAPH, return_tensors="pt").input_ids.to(device)
with torch.no_grad():
    ours, stock = (
        AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=name).to(device)(ids).logits
        for name in ("rapt", "sdpa")
    )

error = ((ours - stock).norm() / stock.norm()).item()
print(f"{ids.shape[1]} tokens; the next is {tokenizer.decode(ours[0, -1].argmax())!r}")
print(f"the logits {'match' if error < 1e-5 else 'differ'}: relative error {error:.1e}")
sys.exit(not error < 1e-5)
