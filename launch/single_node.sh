#!/usr/bin/env bash
# Train on this machine: launch/single_node.sh parallel.tp=2 data.train=corpus/ run_dir=runs/first
#
#   RANKS     how many (default: one for each GPU, or one if there is none)
#   RESTARTS  how often to carry on from the last checkpoint after a failure (0)
#   PYTHON    the interpreter that has Stretto (python)
set -euo pipefail
python=${PYTHON:-python}
ranks=${RANKS:-$("$python" -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
if ((ranks > 1)); then export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}; fi  # as torchrun would, with a warning
# After a signal the ranks finish a step and save. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" \
    --max-restarts "${RESTARTS:-0}" --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m stretto.train "$@"
