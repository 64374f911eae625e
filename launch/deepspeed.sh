#!/usr/bin/env bash
# launch/deepspeed.sh script.py [arguments]. Run it on each host.
set -euo pipefail
. "$(dirname "$0")/cluster.sh"
hosts=(--num_accelerators "$RANKS")
if ((NODES > 1)); then
    hosts=(--hostfile "${HOSTFILE:?set it to a file like configs/hostfile}" --no_ssh
        --node_rank "$NODE_RANK")
fi
exec deepspeed "${hosts[@]}" --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" "$@"
