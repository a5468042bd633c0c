"""Of flash-attn's operators, the rotary embedding."""
