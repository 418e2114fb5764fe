#!/usr/bin/env bash
# A run as hospitals would make it: a coordinator and one client a site, over TLS on this machine, with their defaults.
#
#   [PORT=9092] [TASK=covid] benchmarks/deployed.sh OUT SITE_FOLDER... [SETTING=VALUE ...]
set -euo pipefail
out=$1 sites=() settings=() clients=()
shift
for word in "$@"; do
    if [[ $word == *=* ]]; then settings+=("$word"); else sites+=("$word"); fi
done
trap 'kill "${clients[@]}" 2>/dev/null || true' EXIT

mkdir -p "$out"
flwr-server init "$out/fed" --host localhost --port "${PORT:-9092}" --task "${TASK:-covid}"
for site in "${sites[@]}"; do
    name=$(basename "$site")
    flwr-server invite "$out/fed" "$name" --out "$out/$name.kit"
    flwr-client run "$site" --kit "$out/$name.kit" --state "$out/$name.state" >"$out/$name.log" 2>&1 &
    clients+=($!)
done
flwr-server run "$out/fed" "out=$out/run" "${settings[@]}"
