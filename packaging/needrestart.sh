#!/bin/sh
# needrestart runs this in place of `systemctl restart migd`, which would apply the selection again.
# The mark tells the daemon that an updated library is no reason to change a GPU.
touch /run/migd/upgraded
systemctl try-restart migd.service
status=$?
# The daemon takes the mark away as it starts. One that is left would hold back a start by hand.
rm -f /run/migd/upgraded
exit $status
