# Sourced with a list of extras: makes .venv, installs gatherlib into it, and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
if ! cmp -s pyproject.toml ".venv/installed-$1"; then
    echo "Installing gatherlib[$1] into .venv. The first time, this takes a few minutes." >&2
    pip install --quiet "torch==${TORCH_VERSION:-2.13.0}" --editable ".[$1]"
    # Pinned, because the test extra lists what these two releases need.
    [[ $1 != *test* ]] || pip install --quiet --no-deps litdata==0.2.78 mosaicml-streaming==0.13.0
    cp pyproject.toml ".venv/installed-$1"
fi
