"""DeepSpeed AutoTP for training, with its all-reduces overlapping the weight gradients.

The model is sharded by the calls that `deepspeed.initialize` makes, but runs without the engine,
which would only add time.
"""

import re
from unittest import mock

from deepspeed.module_inject import auto_tp, layers
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from torch import nn

from benchmarks.overlap import layout, plain
from benchmarks.overlap.contenders.base import Contender
from benchmarks.overlap.contenders.deepspeed_setup import start_deepspeed
from benchmarks.overlap.layout import Weights


class AutoTP(Contender):
    def build(self) -> nn.Module:
        start_deepspeed()
        tp = self.group.size()
        specs = [
            {"patterns": [rf".*\.{re.escape(name)}\.weight$" for name in names], "partition_type": kind}
            for kind, names in (("column", plain.COLUMN_PARALLEL), ("row", plain.ROW_PARALLEL))
        ]
        settings = TPTrainingConfig(
            autotp_size=tp,
            tp_overlap_comm=True,
            partition_config={"use_default_specs": False, "layer_specs": specs},
        )
        layers.configure_tensor_parallel_runtime(settings)
        model = plain.Stack(self.problem, tp)
        sharder = auto_tp.AutoTP(
            module=model,
            all_reduce_linears=(),
            prefix="",
            state_dict=None,
            linear_layer_setting=(nn.Linear, nn.Embedding),
            orig_layer_impl=None,
            partition_config=settings.get_partition_config_object(),
            training_mode=True,
        )
        # It reads its group from a global, which the engine would set once and for all.
        with mock.patch("deepspeed.utils.groups._TENSOR_MODEL_PARALLEL_GROUP", self.group):
            sharder.set_tensor_parallel_config(tp, self.group)
        sharder.update_linear_policies()
        sharder._replace_module(model)
        return model

    def share(self, whole: Weights) -> Weights:
        tp = self.group.size()
        return layout.share(plain.plain_weights(whole, self.config, tp), self.group.rank(), tp)
