#!/usr/bin/env bash
# A stock SuperLink, a SuperNode for each site, and `flwr run`. Run it in namespaces of its own: stock Flower probes
# cloud metadata addresses, and the daemons end with the PID namespace.
#   stock_daemons.sh APP RUN_CONFIG SITE...
set -euo pipefail
if [ $$ != 1 ] || ip -oneline link show up | grep -q .; then
    echo "This needs new PID and network namespaces." >&2
    exit 2
fi
ip link set lo up
app=$1 config=$2
shift 2
export FLWR_HOME=$PWD/flwr FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 no_proxy=127.0.0.1
mkdir "$FLWR_HOME"
printf '[superlink]\ndefault = "ours"\n[superlink.ours]\naddress = "127.0.0.1:8000"\ninsecure = true\n' >"$FLWR_HOME/config.toml"

# A SuperNode starts flwr-clientapp for each message. This one hands its arguments to a process that is ready for it.
mkdir bin && mkfifo bin/calls
python -P "$(dirname "$0")/preloaded_clientapp.py" <>bin/calls &
cat >bin/flwr-clientapp <<'END'
#!/usr/bin/env bash
IFS=$'\t' log=$(readlink /proc/$$/fd/2)
echo "$log$IFS$*" >"$(dirname "$0")/calls"
END
chmod +x bin/flwr-clientapp
PATH=$PWD/bin:$PATH

flower-superlink --insecure --port 8000 --disable-runtime-dependency-installation >superlink.log 2>&1 &
superlink=$!
until (echo >/dev/tcp/127.0.0.1/8000) 2>/dev/null; do kill -0 $superlink; sleep 0.2; done
port=9100
for site in "$@"; do
    name=$(basename "$site") port=$((port + 1))
    flower-supernode --insecure --superlink 127.0.0.1:8000 --port $port \
        --node-config "site='$site' state='$PWD/$name.state'" >>"$name.log" 2>&1 &
done
flwr run "$app" --run-config "$config" --stream
