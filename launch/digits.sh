#!/usr/bin/env bash
# Sets everything up, then evaluates a digit classifier on two ranks. RANKS=4 runs four.
set -euo pipefail
. "$(dirname "$0")/setup.sh" examples
export OMP_NUM_THREADS=1
exec torchrun --nproc_per_node "${RANKS:-2}" --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 \
    --local_addr 127.0.0.1 launch/digits.py
