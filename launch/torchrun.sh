#!/usr/bin/env bash
# launch/torchrun.sh script.py [arguments]. Run it on each host.
set -euo pipefail
. "$(dirname "$0")/cluster.sh"
exec torchrun --nproc_per_node "$RANKS" --nnodes "$NODES" --node_rank "$NODE_RANK" \
    --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" "$@"
