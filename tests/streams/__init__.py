"""A GPU's streams, simulated on a CPU, to find races and memory that is reused too early.

    with simulated_streams():
        ...  # raises Race at the end

Every operation really runs, at once, and collectives go over Gloo, so results are right. Meanwhile the
simulation works out what a GPU would have been free to run at the same time.

It follows one thread. It does not see into inductor's kernels, and it keeps backward on the current stream,
which is right as long as no autograd node is made on a side stream.
"""

from tests.streams.device import Race
from tests.streams.simulation import as_cuda, simulated_streams

__all__ = ["Race", "as_cuda", "simulated_streams"]
