#!/usr/bin/env bash
# Sets everything up, then runs the tests. Arguments go to pytest.
set -euo pipefail
. "$(dirname "$0")/setup.sh" test
exec pytest "$@"
