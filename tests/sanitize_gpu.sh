#!/usr/bin/env bash
# Runs every CUDA kernel under compute-sanitizer, on valid inputs and on garbage.
#
#   tests/sanitize_gpu.sh [memcheck] [racecheck] [initcheck] [synccheck] [pytest arguments]
#
# With no tool named, all four run. PYTHON is the interpreter, and SANITIZER_ARGS goes to compute-sanitizer.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python}
tools=()
while [[ ${1:-} =~ ^(mem|race|init|sync)check$ ]]; do
  tools+=("$1")
  shift
done
((${#tools[@]})) || tools=(memcheck racecheck initcheck synccheck)

PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
if ! command -v compute-sanitizer >/dev/null; then
  echo "compute-sanitizer was not found: put the CUDA toolkit on the PATH, or set CUDA_HOME" >&2
  exit 2
fi
# Without a GPU every test would skip, and that would look like a clean run.
"$python" -c 'import sys; sys.path.insert(0, "tests"); from support import NO_GPU; sys.exit(NO_GPU or None)'

# Each tensor is then an allocation of its own, so memcheck sees its edges and initcheck sees it start unwritten.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

failed=()
for tool in "${tools[@]}"; do
  # The ops check their own calls into the runtime, and torch makes some that are meant to fail.
  options=(--tool "$tool" --error-exitcode 1 --report-api-errors no --show-backtrace device --print-limit 30)
  # initcheck must see every kernel that writes, torch's too.
  [[ $tool == initcheck ]] || options+=(--kernel-name kns=samebits)
  # synccheck's table of barriers fills up over many kernels, and the launch that finds it full fails.
  [[ $tool != synccheck ]] || options+=(--num-cuda-barriers 4096)
  echo "== $tool"
  # shellcheck disable=SC2086
  compute-sanitizer "${options[@]}" ${SANITIZER_ARGS:-} \
    "$python" -m pytest tests/contracts/test_garbage.py -m gpu -q -p no:cacheprovider "$@" || failed+=("$tool")
done

if ((${#failed[@]})); then
  echo "not clean: ${failed[*]}" >&2
  exit 1
fi
echo "clean: ${tools[*]}"
