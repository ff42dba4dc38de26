"""DeepSpeed Domino, overlapping across layers; `intra` is its other schedule, within each layer."""

import warnings
from types import SimpleNamespace

from deepspeed.runtime.domino import async_linear
from deepspeed.runtime.domino.transformer import DominoTransformer, ModelType
from torch import Tensor, nn

from benchmarks.overlap import layout
from benchmarks.overlap.contenders.base import CannotRun, Contender
from benchmarks.overlap.contenders.deepspeed_setup import start_deepspeed
from benchmarks.overlap.layout import Weights

NAMES = {
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "attention.qkv": "self_attention.query_key_value",
    "attention.out": "self_attention.dense",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward.up": "linear_fc1",
    "feed_forward.down": "linear_fc2",
}


class Domino(Contender):
    length_first = True

    def build(self) -> nn.Module:
        if self.problem.workload.block != "sequential":
            raise CannotRun("has only GPT-2-style blocks")
        if self.problem.workload.batch == 1:
            raise CannotRun("needs a batch to halve")
        start_deepspeed()
        # Domino all-reduces behind autograd's back, which is right here, as the check shows.
        warnings.filterwarnings("ignore", "c10d::allreduce_: an autograd kernel was not registered")
        c = self.config
        settings = SimpleNamespace(
            num_layers=c.layers,
            hidden_size=c.hidden_size,
            ffn_hidden_size=c.ffn_size,
            num_attention_heads=c.heads,
            kv_channels=c.head_size,
            layernorm_epsilon=c.norm_eps,
            params_dtype=self.problem.dtype,
            add_bias_linear=True,
            gated_linear_unit=False,
            apply_residual_connection_post_layernorm=False,
            attention_dropout=0.0,
            hidden_dropout=0.0,
            perform_initialization=False,
            init_method=None,
            output_layer_init_method=None,
            domino_intra_layer_overlap="intra" in self.options,
        )
        mpu = SimpleNamespace(
            get_tensor_model_parallel_group=lambda: self.group,
            get_tensor_model_parallel_world_size=self.group.size,
        )
        async_linear.TP_group = self.group  # a global, which would keep an earlier workload's group
        model = DominoTransformer(settings, mpu, None, ModelType.encoder_or_decoder, post_layer_norm=False)
        model.to(self.x).load_state_dict(self.share(self.problem.weights))
        return model

    def share(self, whole: Weights) -> Weights:
        tp = self.group.size()
        return layout.rename(
            layout.share(layout.arrange(whole, self.config, tp), self.group.rank(), tp), NAMES
        )

    def forward(self) -> Tensor:
        return self.model(self.x, None)
