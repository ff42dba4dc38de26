"""PyTorch's own tensor parallelism. `compiled` compiles each block, collectives included."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from benchmarks.overlap import layout, plain
from benchmarks.overlap.contenders.base import Contender
from benchmarks.overlap.layout import Weights


class DTensor(Contender):
    def build(self) -> nn.Module:
        model = plain.Stack(self.problem, self.group.size())
        mesh = DeviceMesh.from_group(self.group, self.problem.device.type)
        for block in model.blocks:
            plan = {
                name: ColwiseParallel() if name in plain.COLUMN_PARALLEL else RowwiseParallel()
                for name, module in block.named_modules()
                if isinstance(module, nn.Linear)
            }
            parallelize_module(block, mesh, plan, src_data_rank=None)
            if "compiled" in self.options:
                block.compile(fullgraph=True, dynamic=False)
        return model

    def share(self, whole: Weights) -> Weights:
        tp = self.group.size()
        return layout.share(plain.plain_weights(whole, self.config, tp), self.group.rank(), tp)

    def gradients(self) -> Weights:
        return {
            name: grad if type(grad) is Tensor else grad.to_local()
            for name, grad in super().gradients().items()
        }
