"""A faster forward pass for a plain timm ViT, with the same features.

It keeps the residual stream in the autocast dtype, serves every layer with one compiled
function, and computes the last layer for the class token alone, since nothing reads the rest.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from timm.layers import Attention, PatchEmbed
from timm.layers.patch_dropout import patch_dropout_forward
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from kerjepa_core.training.hardware import maybe_compile

RECOMPUTE_CHUNKS = 4


def is_plain_vit(model: nn.Module) -> bool:
    """Return whether ``model`` has timm's standard blocks and pools by its class token."""
    return (
        type(model) is VisionTransformer
        and type(model.patch_embed) is PatchEmbed
        and not model.patch_embed.dynamic_img_pad
        and model.global_pool == "token"
        and all(
            type(block) is Block
            and type(block.attn) is Attention
            and getattr(block.attn, "gate", None) is None
            for block in model.blocks
        )
    )


def compute_vit_features(
    vit: VisionTransformer,
    images: Tensor,
    *,
    token_fraction: float,
    compile: bool,
    recompute: bool = False,
) -> Tensor:
    """Compute ``vit(images)`` on a random subset of the patches.

    Args:
        vit: A model for which `is_plain_vit` is true.
        images: ``(n, 3, H, W)``.
        token_fraction: The fraction of the patches to keep in training mode.
        compile: Whether to run the embedding and the blocks through ``torch.compile``.
        recompute: Whether to use activation checkpointing for each block.

    Returns:
        Features ``(n, width)``.
    """
    x = maybe_compile(_embed_patches, compile)(vit, images)
    x, _ = patch_dropout_forward(x, 1 - token_fraction, vit.num_prefix_tokens, False, vit.training)
    forward_block = maybe_compile(_forward_block, compile)

    def apply_block(x: Tensor, drop_path_scales: Tensor, **kwargs: Any) -> Tensor:
        with select_attention_backend(x, is_short=x.shape[1] < 100):
            return forward_block(x, drop_path_scales, **kwargs)

    for block in vit.blocks:
        # Stochastic depth enters as a tensor, so that the layers' rates share compiled code.
        keep_prob = 1 - getattr(block.drop_path1, "drop_prob", 0.0) * vit.training
        drop_path_scales = x.new_ones(2, len(x), 1, 1)
        if keep_prob < 1:
            drop_path_scales = drop_path_scales.bernoulli_(keep_prob) / keep_prob
        layers = block.norm1, block.attn, block.ls1, block.norm2, block.mlp, block.ls2
        forward = partial(apply_block, layers=layers, class_only=block is vit.blocks[-1])
        if recompute:  # in chunks, since even one layer of a large batch takes gigabytes
            chunks = zip(
                x.chunk(RECOMPUTE_CHUNKS),
                drop_path_scales.chunk(RECOMPUTE_CHUNKS, dim=1),
                strict=True,
            )
            x = torch.cat(
                [checkpoint(forward, a, b.contiguous(), use_reentrant=False) for a, b in chunks]
            )
        else:
            x = forward(x, drop_path_scales)
    return vit.forward_head(vit.norm(x))


def select_attention_backend(x: Tensor, *, is_short: bool) -> AbstractContextManager:
    """Use the math backend for short sequences on a CPU, where flash attention is slower."""
    return sdpa_kernel(SDPBackend.MATH) if is_short and x.is_cpu else nullcontext()


def _embed_patches(vit: VisionTransformer, images: Tensor) -> Tensor:
    """Map images to the first block's input ``(n, tokens, width)``."""
    # One matrix product: a convolution over three channels is several times slower.
    project, (p, q) = vit.patch_embed.proj, vit.patch_embed.patch_size
    patches = images.unfold(2, p, p).unfold(3, q, q).permute(0, 2, 3, 1, 4, 5).flatten(3)
    x = F.linear(patches, project.weight.flatten(1), project.bias)  # (n, rows, columns, width)
    tokens = vit.patch_embed.norm(x if vit.dynamic_img_size else x.flatten(1, 2))
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(tokens))).to(x.dtype)


def _forward_block(
    x: Tensor, drop_path_scales: Tensor, layers: tuple[Any, ...], class_only: bool
) -> Tensor:
    """Apply a transformer block to all tokens, or only to the class token if ``class_only``."""
    norm1, attention, scale1, norm2, mlp, scale2 = layers
    attended = _attend_from_class_token(attention, norm1(x)) if class_only else attention(norm1(x))
    x = torch.addcmul(x[:, : attended.shape[1]], drop_path_scales[0], scale1(attended).to(x.dtype))
    return torch.addcmul(x, drop_path_scales[1], scale2(mlp(norm2(x))).to(x.dtype))


def _attend_from_class_token(attention: Attention, x: Tensor) -> Tensor:
    """Apply ``attention`` with the class token as the only query: (n, tokens, w) to (n, 1, w)."""
    qkv = attention.qkv(x).unflatten(2, (3, attention.num_heads, -1))
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()  # each (n, heads, tokens, head width)
    q, k = attention.q_norm(q[:, :, :1]), attention.k_norm(k)
    # An explicit softmax, compiled in bf16, has a gradient error that makes a deep ViT diverge.
    dropout = attention.attn_drop.p * attention.training
    attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout).flatten(1)[:, None]
    return attention.proj_drop(attention.proj(attention.norm(attended)))
