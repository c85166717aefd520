"""`migd selftest`."""

from migd.cli.context import Context
from migd.core.errors import BadInput
from migd.selftest import run


def selftest(context: Context) -> int:
    options = context.options
    if options.read_only:
        return run.read_gpus(context.host, options.gpu or "all", options.report)
    if options.gpu is None:
        raise BadInput("name a spare GPU, as in `migd selftest 3`, or use --read-only, which changes nothing")
    return run.try_spare_gpu(context.host, options.gpu, options.report)
