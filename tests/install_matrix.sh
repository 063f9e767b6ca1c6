#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, outside the checkout, and decodes with each install.
# Usage: install_matrix.sh TORCH_REQUIREMENT [OTHER_TORCH_REQUIREMENT]
set -euo pipefail

torch=$1
other_torch=${2:-}
model=${SAMEBITS_TEST_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

new_environment() {
  rm -rf env
  "${PYTHON:-python3}" -m venv env
  env/bin/pip install "$@"
}

new_clone() {
  rm -rf clone
  git -c advice.detachedHead=false clone --quiet "$checkout" clone
}

# Takes a name for the case, then pip's arguments. Leaves the environment without samebits.
check_install() {
  env/bin/pip install "${@:2}"
  env/bin/samebits info
  env/bin/samebits generate "$model" "Count to five, twice." --draft ngram --check --max-new-tokens 12
  local package
  package=$(env/bin/python -c 'import samebits; print(samebits.__path__[0])')
  test -f "$package/py.typed" -a -f "$package/_host.pyi"
  check_cpp_example "$package"
  env/bin/pip uninstall --yes samebits
  test ! -e "$package"
  echo "PASSED: $1"
}

check_cpp_example() {
  rm -rf example
  cmake -S clone/examples/cpp -B example -DCMAKE_PREFIX_PATH="$1" > /dev/null
  cmake --build example > /dev/null
  example/verify
}

# Takes a name for the kind of build, then its flags for pip.
check_sources() {
  new_clone
  rm -rf wheels
  env/bin/pip wheel --no-deps --wheel-dir wheels "${@:2}" ./clone
  check_install "wheel, $1" "$(echo wheels/*.whl)[hf]"
  check_install "sdist, $1" "${@:2}" "$(echo sdist/*.tar.gz)[hf]"
  # An older pip refuses a URL without a host.
  check_install "git URL, $1" "${@:2}" "samebits[hf] @ git+file://localhost$work/clone"
}

# The script's own tools stay off the PATH, where they would hide a build requirement that is not declared.
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install 'setuptools>=77' 'cmake>=3.25'
cmake() { "$work/tools/bin/cmake" "$@"; }
new_clone
(cd clone && ../tools/bin/python -c 'from setuptools import build_meta; build_meta.build_sdist("../sdist")' > /dev/null)

new_environment "$torch"
check_sources "with build isolation"

new_environment "$torch" 'setuptools>=77' 'cmake>=3.25' ninja 'pybind11>=2.13'
check_sources "without build isolation" --no-build-isolation

cmake -S clone -B library > /dev/null
cmake --build library --parallel "${MAX_JOBS:-$(nproc)}" > /dev/null
cmake --install library --prefix prefix > /dev/null
check_cpp_example "$work/prefix"
echo "PASSED: CMake alone"

if [[ -n $other_torch ]]; then
  new_environment "$other_torch"
  check_install "the wheel built under $torch, under $other_torch" "$(echo wheels/*.whl)[hf]"
fi
