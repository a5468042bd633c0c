"""FlexAttention's score and mask functions.

tracing    a Python function -> a `program` of scalar operations, by `rules` on `symbols`
pattern    a BlockMask and its mask program -> the C call's block mask and bits
source     a score program -> C, with its derivatives, guided by `analysis`
compiler   that and a kernel's own sources -> an image, by NVRTC and a cache on disk
fused      runs those images
formula    runs a score program as PyTorch operations, where no kernel takes one
operators  both passes, as PyTorch's operators
"""
