#!/usr/bin/env bash
# Each site in a network namespace of its own. One site's link is cut after round 1 and healed after round 2.
# As root, with the commands on PATH:  benchmarks/cut_link.sh SITES OUT WEIGHTS [SETTING=VALUE ...]
# WEIGHTS is a file of the backbone's weights, since the namespaces reach nothing but each other.
set -euo pipefail
sites=$1 out=$2 weights=$3
shift 3
hub=cxrfed-$$ spaces=() started=()

clean_up() {
    kill "${started[@]}" 2>/dev/null || true
    for space in "${spaces[@]}"; do ip netns delete "$space"; done
}
trap clean_up EXIT
after_round() {
    until [ "$(cat "$out/run/rounds.jsonl" 2>/dev/null | wc -l)" -ge "$1" ]; do kill -0 "$server"; sleep 1; done
}

mkdir "$out"
ip netns add "$hub" && spaces+=("$hub")
ip -n "$hub" link add switch type bridge
ip -n "$hub" address add 192.0.2.1/24 dev switch
ip -n "$hub" link set switch up
flwr-server init "$out/fed" --host 192.0.2.1 --port 9092

number=1
for site in "$sites"/*/; do
    name=$(basename "$site") number=$((number + 1))
    space=$hub-$number
    ip netns add "$space" && spaces+=("$space")
    ip -n "$hub" link add "port$number" type veth peer name cable netns "$space"
    ip -n "$hub" link set "port$number" master switch up
    ip -n "$space" address add "192.0.2.$number/24" dev cable
    ip -n "$space" link set cable up
    flwr-server invite "$out/fed" "$name" --out "$out/$name.kit"
    ip netns exec "$space" env -u HTTPS_PROXY -u https_proxy \
        flwr-client run "$site" --kit "$out/$name.kit" --state "$out/$name" --once >"$out/$name.log" 2>&1 &
    started+=($!)
done
ip netns exec "$hub" flwr-server run "$out/fed" "out=$out/run" "model.weights=$weights" "$@" &
server=$!
started+=("$server")

after_round 1
echo "Cutting the link of $name"
ip -n "$hub" link set "port$number" down
after_round 2
flwr-server status "$out/fed"
echo "Healing the link of $name"
ip -n "$hub" link set "port$number" up
for process in "${started[@]}"; do wait "$process"; done
