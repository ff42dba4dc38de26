#!/usr/bin/env bash
# Train on several machines that share run_dir. Run this on each, with NODE counting from 0:
#
#   NODES=2 NODE=0 HEAD=first-node launch/multi_node.sh parallel.tp=8 run_dir=/shared/runs/first
#
#   HEAD, PORT  where node 0 is reached (port 29500)
#   RANKS       on each node (default: one for each GPU)
#   RESTARTS    how often to carry on from the last checkpoint after a failure (3)
#   PYTHON      the interpreter that has Stretto (python)
#
# If the host names do not resolve to the cluster's network, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.
set -euo pipefail
# After a signal the ranks finish a step and save. torchrun would kill them after 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}

exec "${PYTHON:-python}" -m torch.distributed.run --nproc-per-node "${RANKS:-gpu}" \
    --nnodes "${NODES:?set it to the number of nodes}" --node-rank "${NODE:?set it to the number of this node}" \
    --master-addr "${HEAD:?set it to the address of node 0}" --master-port "${PORT:-29500}" \
    --max-restarts "${RESTARTS:-3}" --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m stretto.train "$@"
