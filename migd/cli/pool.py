"""`migd pool`. It stays in memory for as long as the node has a pool, so it imports no more than it needs."""

from argparse import Namespace

from migd.gpu.grants import give_back_all
from migd.pool.service import serve
from migd.system.host import Host


def pool(options: Namespace, host: Host) -> None:
    host.require_root("serve a pool")
    if options.give_back:
        give_back_all(host)
    else:
        serve(host)
