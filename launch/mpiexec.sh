#!/usr/bin/env bash
# launch/mpiexec.sh script.py [arguments]. Run it once; for several hosts, set HOSTS=a:2,b:2.
# It gathers over MPI. If the model needs torch.distributed, export MASTER_ADDR as well.
set -euo pipefail
exec mpiexec -n "$((${RANKS:-2} * ${NODES:-1}))" ${HOSTS:+-host "$HOSTS"} python "$@"
