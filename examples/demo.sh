#!/bin/sh
# Shows the daemon partition a simulated node, follow an edit of its conf, go back from a trial, and open a pool.
# Needs no GPU and no root.
set -eu
migd=${MIGD:-migd}
XDG_STATE_HOME=$(mktemp -d)
export XDG_STATE_HOME
conf=$XDG_STATE_HOME/migd/2xa100-40gb/etc/migd.conf
daemon=
trap '[ -z "$daemon" ] || { kill $daemon; wait; }; rm -rf "$XDG_STATE_HOME"' EXIT
trap exit INT TERM

say() { printf '\n==> %s\n' "$*"; }
run() { "$migd" --simulate 2xa100-40gb "$@"; }

say "A simulated node with two A100s. Its migd.conf selects all-balanced."
run plan -c all-balanced
echo MIGD_SELECTED_CONFIG=all-balanced >"$conf"

say "The daemon starts, as it would at boot."
"$migd" --simulate 2xa100-40gb daemon &
daemon=$!
for _ in $(seq 100); do
    if run assert >/dev/null 2>&1; then break; fi
    sleep 0.2
done
run status --wait 30

say "This is what all-1g.5gb would change. The two small slices can stay."
run plan -c all-1g.5gb

say "The conf is edited to select it, and the daemon follows."
echo MIGD_SELECTED_CONFIG=all-1g.5gb >"$conf"
run status --wait 30

say "all-2g.10gb gets a trial. It is in place, and is saved only if all is well after five minutes."
"$migd" --simulate 2xa100-40gb switch all-2g.10gb --trial 5m &
trial=$!
for _ in $(seq 100); do
    if run status 2>/dev/null | grep -q "on trial"; then break; fi
    sleep 0.2
done
run status || true

say "On a real node, a service that dies fails the trial. Here it is interrupted, and goes back all the same."
kill $trial
wait $trial || true
run status --wait 30

say "Now the GPUs become a pool, which is empty space."
run switch all-pool

say "A job asks for 20 GB, and gets a new slice for as long as it runs. This one runs migd status."
run run 20gb -- "$migd" --simulate 2xa100-40gb status

say "The job has ended, so its slice goes."
for _ in $(seq 100); do
    if ! run status 2>/dev/null | grep -q 4g.20gb; then break; fi
    sleep 0.2
done
run status
