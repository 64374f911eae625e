# Sourced by the launcher scripts. For several hosts, set these on each of them.
: "${RANKS:=2}" "${NODES:=1}" "${NODE_RANK:=0}" "${MASTER_ADDR:=127.0.0.1}" "${MASTER_PORT:=29500}"
