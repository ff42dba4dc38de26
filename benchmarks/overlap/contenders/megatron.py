"""Megatron-Core's local layers, with their all-reduces overlapping the weight gradients.

Their own attention holds the whole score matrix, so the others' fused kernel takes its place, as
Transformer Engine's would. `compiled` turns on Megatron's fusions, which use `torch.compile`.
"""

import warnings
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.overlap import layout, plain
from benchmarks.overlap.contenders.base import CannotRun, Contender
from benchmarks.overlap.layout import Weights

with warnings.catch_warnings(action="ignore"):  # about Apex and Transformer Engine
    from megatron.core import parallel_state
    from megatron.core.models.common.embeddings import RotaryEmbedding
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

NAMES = {
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "attention.qkv": "self_attention.linear_qkv",
    "attention.out": "self_attention.linear_proj",
    "feed_forward_norm": "pre_mlp_layernorm",
    "feed_forward.up": "mlp.linear_fc1",
    "feed_forward.down": "mlp.linear_fc2",
}


class FusedAttention(nn.Module):
    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: None, **_: Any) -> Tensor:
        """[length, batch, heads, head size] to [length, batch, heads x head size]."""
        out = plain.causal_attention(*(x.permute(1, 2, 0, 3) for x in (q, k, v)))
        return out.permute(2, 0, 1, 3).flatten(2).contiguous()


class Megatron(Contender):
    length_first = True

    def build(self) -> nn.Module:
        if self.config.block != "sequential":
            raise CannotRun("has no J block")
        if (
            not parallel_state.is_initialized()
            or parallel_state.get_tensor_model_parallel_world_size() != self.group.size()
        ):
            parallel_state.destroy_model_parallel()
            parallel_state.initialize_model_parallel(self.group.size(), create_gloo_process_groups=False)
        settings = self._settings()
        spec = get_gpt_layer_local_spec(normalization=settings.normalization)
        spec.submodules.self_attention.submodules.core_attention = FusedAttention
        # Megatron asks CUDA where to put new tensors, on a CPU too.
        with mock.patch("torch.cuda.current_device", lambda: self.problem.device):
            model = TransformerBlock(settings, spec, post_layer_norm=False).to(self.x)
            self.angles = None
            if self.config.positions == "rope":
                rope = RotaryEmbedding(self.config.head_size, 1.0, rotary_base=self.config.rope_base)
                self.angles = rope(self.config.max_positions)
        model.load_state_dict(self.share(self.problem.weights), strict=False)
        return model

    def _settings(self) -> TransformerConfig:
        c, fused = self.config, "compiled" in self.options
        return TransformerConfig(
            tensor_model_parallel_size=self.group.size(),
            num_layers=c.layers,
            hidden_size=c.hidden_size,
            ffn_hidden_size=c.ffn_size,
            num_attention_heads=c.heads,
            num_query_groups=c.kv_heads,
            normalization="RMSNorm" if c.norm == "rms" else "LayerNorm",
            layernorm_epsilon=c.norm_eps,
            activation_func=F.silu if c.gated else F.gelu,
            gated_linear_unit=c.gated,
            add_bias_linear=c.ffn_bias,
            attention_dropout=0.0,
            hidden_dropout=0.0,
            params_dtype=self.problem.dtype,
            bf16=self.problem.dtype == torch.bfloat16,
            perform_initialization=False,
            cuda_graph_scope=[],
            bias_dropout_fusion=fused,
            # The fused GELU is an approximation, too coarse for fp32.
            bias_activation_fusion=fused and (c.gated or self.problem.dtype != torch.float32),
        )

    def share(self, whole: Weights) -> Weights:
        tp = self.group.size()
        return layout.rename(
            layout.share(layout.arrange(whole, self.config, tp), self.group.rank(), tp), NAMES
        )

    def forward(self) -> Tensor:
        return self.model(self.x, None, rotary_pos_emb=self.angles)
