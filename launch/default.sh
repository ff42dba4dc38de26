#!/usr/bin/env bash
# The default job: the tiny model on the built-in text, split over two ranks unless there is exactly one GPU.
# Two slices show the parallel context decoder at work. At this size, the planner would pick replicas.
set -euo pipefail
ranks=$("${PYTHON:-python}" -c 'import torch; print(1 if torch.cuda.device_count() == 1 else 2)')

RANKS=$ranks exec "$(dirname "$0")/single_node.sh" "parallel.tp=$ranks" parallel.slices=2 "$@"
