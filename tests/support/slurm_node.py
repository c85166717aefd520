"""What the tests of a Slurm node share."""

from tests.support.waiting import eventually


def fake_slurmd(bench, uid, *arguments, environment=""):
    folder = bench.host.path(f"/proc/{bench.holder(command='slurmd').pid}")
    (folder / "status").unlink()
    (folder / "status").write_text(f"Uid:\t{uid}\n")
    (folder / "exe").symlink_to("/opt/slurm/sbin/slurmd")
    (folder / "cmdline").write_text("\0".join(["slurmd", *arguments, ""]))
    (folder / "environ").write_text(environment)


SEVEN, THREE = "gpu:nvidia_a100_1g.5gb:7", "gpu:nvidia_a100_2g.10gb:3"
TWO = "gpu:nvidia_a100_1g.5gb:2"
RECORD, LINES = "/var/lib/migd/slurm.json", "/var/lib/migd/gres.conf"


def fails(bench, *command):
    result = bench.migd(*command)
    assert result.code == 1, result.said
    return result.said


def waiting(bench, slurm, label="three"):
    """A switch that has drained the node and waits for a job."""
    slurm.set(jobs={"n1": [7]})
    run = bench.start("switch", label, "--wait")
    eventually(lambda: "Slurm job 7 of ann" in run.text())
    return run
