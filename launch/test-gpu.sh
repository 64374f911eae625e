#!/usr/bin/env bash
# Runs the GPU tests and a benchmark in the active environment, which needs accelerate and
# transformers. One GPU is enough. Each of the five jobs is stopped after 90 seconds.
set -uo pipefail
cd "$(dirname "$0")/.."
python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'" || exit
export PYTHONPATH="$PWD:$PWD/tests" PYTHONUNBUFFERED=1 GLOO_SOCKET_IFNAME=lo
status=0

job() {
    echo "== $*"
    timeout 90 python -m torch.distributed.run --master_addr 127.0.0.1 --nproc_per_node "$@" || status=1
}

job 1 tests/scripts/gpu.py nccl
job 2 tests/scripts/gpu.py nccl
job 2 tests/scripts/gpu.py init
GATHERLIB_GLOO_RANKS=1 job 2 tests/scripts/gpu.py nccl
job 2 benchmarks/gpu.py
exit $status
