"""What the tests of `migd run` share."""

SAY = ("printenv", "CUDA_VISIBLE_DEVICES")
SAY_AND_STAY = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES; exec sleep 3600")


def prepared(bench, *entries):
    bench.host.path("/proc/locks").symlink_to("/proc/locks")
    assert bench.apply(*entries).code == 0
    bench.changes()
    return bench


def is_free(bench, wanted):
    return bench.migd("run", wanted, "--", "true").code == 0
