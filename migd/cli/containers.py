"""`migd refresh-cdi`."""

from migd.cli.context import Context
from migd.consumers import cdi


def refresh_cdi(context: Context) -> None:
    context.host.require_root("write the CDI spec")
    cdi.refresh_names(context.host, context.settings)
