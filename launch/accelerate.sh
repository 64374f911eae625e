#!/usr/bin/env bash
# launch/accelerate.sh script.py [arguments]. Run it on each host.
set -euo pipefail
. "$(dirname "$0")/cluster.sh"
# Without GPUs, set ACCELERATE_USE_CPU=true. Accelerate's `--cpu` would start one process only.
exec accelerate launch --config_file "$(dirname "$0")/configs/accelerate.yaml" \
    --num_processes "$((RANKS * NODES))" --num_machines "$NODES" --machine_rank "$NODE_RANK" \
    --main_process_ip "$MASTER_ADDR" --main_process_port "$MASTER_PORT" "$@"
