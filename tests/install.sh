#!/usr/bin/env bash
# Installs the package as a user would, into a new environment outside the checkout, and runs the demo there.
# Usage: tests/install.sh PYTHON wheel|git
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ "$2" = wheel ]; then
    "$1" -m build --outdir "$scratch/dist" "$root" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
    package=$(echo "$scratch"/dist/*.whl)
else
    package="git+file://$root"
fi
"$1" -m venv "$scratch/env"
cd "$scratch"
env/bin/pip install --quiet --no-compile "$(grep '^torch==' "$root/requirements-dev.txt")" "$package"
env/bin/gpu-health demo | tee demo.log
grep -q 'warning\[graph_leak\]' demo.log
grep -q 'demo.py:[0-9]* *number = self.catalogue.index' demo.log
env/bin/gpu-health explain graph_leak | grep -q detach
test -s gpu_health/demo/after/report.html
test -e env/lib/python*/site-packages/lightning_gpu_health/py.typed
