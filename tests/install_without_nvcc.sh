#!/usr/bin/env bash
# Usage: install_without_nvcc.sh PYTHON SOURCE
# Installs on what looks like a machine with an H100 and no toolkit. The build must fetch NVIDIA's
# compiler from PyPI, and end with the CUDA kernels.
set -euo pipefail
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$1" -m venv "$folder/env"
printf '#!/bin/sh\necho "9.0, 580.65.06"\n' > "$folder/env/bin/nvidia-smi"
chmod +x "$folder/env/bin/nvidia-smi"

# The toolkit is hidden in a mount namespace of this command's own.
env -u CUDA_HOME PATH="$folder/env/bin:/usr/bin:/bin" unshare --map-root-user --mount bash -ec '
  [ ! -d /usr/local/cuda ] || mount -t tmpfs none /usr/local/cuda
  if command -v nvcc; then echo "this nvcc could not be hidden"; exit 1; fi
  pip install --quiet --no-deps "$1"' - "$2"
cd "$folder"/env/lib/*/site-packages/paddle_opt_ext
"$folder/env/bin/python" -c "import _kernels; assert _kernels.has_cuda; print('built with CUDA')"
