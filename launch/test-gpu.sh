#!/usr/bin/env bash
# Runs the GPU tests with the active environment's torch, and fails if it sees no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
PYTHONPATH="$PWD" exec python -m pytest tests/test_gpu.py "$@"
