#!/usr/bin/env bash
# make-runtime.sh FOLDER PYTHON TORCH: an environment with those versions, for `make test-runtime`.
set -euo pipefail

command -v micromamba >/dev/null || { echo "This needs micromamba on PATH." >&2; exit 1; }
rm -rf "$1"
micromamba create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge \
  "python=$2" "pytorch-cpu=$3" numpy pip

# pip is never asked for torch, as it could fetch a build with gigabytes of CUDA.
mapfile -t needed < <(sed -n '/^dependencies/,/^]/s/^ *"\([^"]*\)".*/\1/p' pyproject.toml | grep -v '^torch[>=]')
install=("$1/bin/python" -m pip install --quiet --no-compile --root-user-action ignore)
"${install[@]}" --only-binary :all: "${needed[@]}" pytest-xdist hypothesis grpcio-tools trustme onnxruntime 'transformers<5'
"${install[@]}" --no-deps --editable .
