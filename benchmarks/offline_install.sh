#!/usr/bin/env bash
# Installs from the folder that `make wheels` built, in a namespace with no network, and trains there on phantoms.
#   benchmarks/offline_install.sh [WHEELS]
set -euo pipefail
wheels=$(realpath "${1:-dist/wheels}")
if [ -z "${INSIDE_NAMESPACE:-}" ]; then
    # An empty environment and no pip.conf, so that only the folder can supply a package.
    python=$(python3 -c 'import sys; print(sys._base_executable)')
    exec unshare --map-root-user --net env -i INSIDE_NAMESPACE=1 PATH=/usr/bin:/bin PIP_CONFIG_FILE=/dev/null \
        PYTHON="$python" "$0" "$wheels"
fi
HOME=$(mktemp -d)
export HOME
trap 'rm -rf "$HOME"' EXIT
cd "$HOME"

(cd "$wheels" && sha256sum --check --quiet SHA256SUMS)
"$PYTHON" -m venv cxrfed
time cxrfed/bin/pip install --quiet --no-index --no-compile --find-links "$wheels" cxrfed
cxrfed/bin/pip check
echo "$(ls "$wheels"/*.whl | wc -l) wheels, $(du -sh "$wheels" | cut -f1); installed, $(du -sh cxrfed | cut -f1)"

PATH=$HOME/cxrfed/bin:$PATH
flwr-server init fed --host localhost --port 9092
flwr-sim run model=test_efficientnet model.side=32 model.weights=random rounds=1 out=run
flwr-client --version
flwr-client write-units --root root
flwr-server write-units --root root
ls root/etc/systemd/system/flwr-{client,server}.service
