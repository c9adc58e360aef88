#!/usr/bin/env bash
# Usage: install_without_compiler.sh PYTHON SOURCE
# Installs with nothing on the path but Python and git. The build must fetch a compiler from PyPI.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$1" -m venv "$folder/env"
ln -s "$(command -v git)" "$folder/env/bin/git"
"$folder/env/bin/pip" install --quiet --no-compile paddlepaddle setuptools

cd "$folder"
bare=(env -u CXX PATH="$folder/env/bin")
"${bare[@]}" pip install --quiet "$2"
"${bare[@]}" python -m paddle_opt_ext check
