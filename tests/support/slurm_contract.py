"""Each answer of Slurm that migd relies on. The tests hold both the stand-in and a real Slurm to them.

A site is a cluster with one node on the host box.example.org, which has two GPUs of the type `a`.
"""

import time

import pytest

from migd.consumers.slurm.controller import Controller
from migd.consumers.slurm.slurmd import Slurmd
from migd.core.errors import ProgramFailed
from tests.support.fake_slurm import HOST
from tests.support.waiting import eventually

TWO = "gpu:a:2"


class Site:
    """What the stand-in and the real cluster share. migd's own questions go to either through `ask`."""

    def controller(self, *options):
        return Controller(self, Slurmd(arguments=options or ["-N", self.name]), 15)

    def node(self):
        return self.controller().node()

    def becomes(self, condition):
        return eventually(lambda: ((node := self.node()) and condition(node) and node) or time.sleep(0.1), 60)

    def update(self, *settings):
        self.ask(["scontrol", "update", f"NodeName={self.name}", *settings])

    def set_gpus(self, count, state=""):
        """As migd would write it. slurmd reads it at its next start."""
        self.write("/var/lib/migd/gres.conf", "".join(f"Name=gpu Type=a File=/dev/nvidia{n}\n" for n in range(count)))
        self.write("/var/lib/migd/gres.env", f'MIGD_GRES=gpu:a:{count}\nMIGD_NODE_STATE="{state}"\n')


class Contract:
    """A subclass needs the fixture `site`."""

    def test_a_node_is_shown_with_its_gpus_and_its_slurmds_start_and_another_is_not_found(self, site):
        began = int(time.time())
        site.start()
        node = site.becomes(lambda node: node.slurmd_started)
        assert node.flags == {"IDLE"}
        assert node.gpus == {"a": 2}
        assert began <= node.slurmd_started <= time.time()
        assert site.controller("-N", "other").node() is None
        assert site.controller().version() == "24.11.5"

    @pytest.mark.parametrize(
        ("name", "hostname", "with_no_argument"),
        [
            ("n1", "box", True),
            (HOST, HOST, True),
            ("localhost", "localhost", True),
            ("n1", HOST, False),
            ("n1", "localhost", False),
        ],
    )
    def test_scontrol_finds_the_name_that_slurmd_takes_only_in_some_cases(self, site, name, hostname, with_no_argument):
        site.start(name, hostname, options=[])
        assert site.ask(["scontrol", "show", "aliases"]).split() == ([name] if with_no_argument else [])
        assert site.ask(["scontrol", "show", "aliases", "box"]).split() == ([name] if hostname == "box" else [])
        assert site.ask(["scontrol", "show", "aliases", hostname]).split() == [name]
        assert site.ask(["getent", "hosts", HOST]).split()[1:] == [HOST, "box.cluster"]
        assert site.controller("-D").name == name

    @pytest.mark.parametrize(("name", "option"), [("n1", "-F"), (HOST, "-Z")])
    def test_a_future_node_is_shown_with_its_host_and_a_dynamic_one_takes_the_full_host_name(self, site, name, option):
        site.start(name, options=[option])
        assert site.controller(option).name == name

    @pytest.mark.parametrize("name", ["n1", "localhost"])
    def test_a_job_is_listed_with_its_node_and_its_gpus(self, site, name):
        site.start(name)
        job = site.start_job()
        assert [(found.id, found.asked_for_gpus) for found in site.controller().jobs()] == [(job, True)]
        assert site.node().gpus_in_use == 1
        assert site.controller("-N", "other").jobs() == []

    def test_the_heading_of_the_config_is_the_time_of_the_question_and_boot_time_moves_with_a_restart(self, site):
        def heading():
            return site.ask(["scontrol", "show", "config"]).partition("\n")[0]

        site.start()
        started, first = site.controller().started(), heading()
        eventually(lambda: heading() != first)
        assert site.controller().started() == started
        site.configure(TWO)
        assert site.controller().started() != started

    @pytest.mark.parametrize("state", ["RESUME", "UNDRAIN"])
    def test_a_reason_outlasts_its_drain_and_serves_for_that_of_a_reboot(self, site, state):
        site.start()
        site.start_job()
        site.controller().drain("fan")
        site.controller().set_reason('the "big" fan')
        assert site.node().drained
        site.update(f"State={state}")
        assert not site.node().drained
        assert site.node().reason == 'the "big" fan'
        site.ask(["scontrol", "reboot", "ASAP", site.name])
        assert site.node().drained
        assert site.node().reason == 'the "big" fan'

    def test_resume_is_refused_for_a_node_in_service_and_undrain_is_not(self, site):
        site.start()
        site.update("State=UNDRAIN")
        with pytest.raises(ProgramFailed, match="Invalid node state"):
            site.update("State=RESUME")

    @pytest.mark.parametrize(("state", "stays"), [("RESUME", False), ("UNDRAIN", True)])
    def test_only_resume_cancels_a_pending_reboot(self, site, state, stays):
        site.start()
        site.start_job()
        site.controller().drain("fan")
        site.ask(["scontrol", "reboot", site.name])
        assert site.node().reason == "fan"
        site.update(f"State={state}")
        assert not site.node().drained
        assert site.node().awaits_reboot == stays

    @pytest.mark.parametrize(("state", "stays"), [("RESUME", False), ("UNDRAIN", True)])
    def test_only_resume_lifts_down(self, site, state, stays):
        site.start()
        site.controller().drain("fan")
        site.update("State=DOWN", "Reason=fan")
        assert site.node().flags >= {"DOWN", "DRAIN"}
        site.update(f"State={state}", "Reason=other")
        assert ("DOWN" in site.node().flags) == stays
        assert not site.node().drained
        assert site.node().reason == "other"

    def test_too_few_gpus_replace_the_reason_and_bar_a_return_and_enough_do_not_lift_the_drain(self, site):
        site.start()
        site.controller().drain("fan")
        site.set_gpus(1)
        site.restart_slurmd()
        node = site.becomes(lambda node: node.rejected)
        assert node.has_slurms_own_reason
        assert node.gpus == {"a": 1}  # what was reported, and not what is configured
        for state in ("RESUME", "UNDRAIN"):
            with pytest.raises(ProgramFailed, match="Invalid node state"):
                site.update(f"State={state}")
        site.configure("gpu:a:1")
        assert site.becomes(lambda node: node.slurmd_started and not node.rejected).drained

    def test_slurmd_reports_no_more_than_the_slurm_conf_with_which_it_started(self, site):
        site.start()
        site.set_gpus(3)
        site.restart_slurmd()
        assert site.becomes(lambda node: node.flags == {"IDLE"}).gpus == {"a": 2}
        site.configure("gpu:a:3")
        assert site.becomes(lambda node: node.rejected).drained
        site.restart_slurmd()
        assert site.becomes(lambda node: not node.rejected).gpus == {"a": 3}

    def test_a_dynamic_node_takes_new_counts_only_after_a_deletion_which_forgets_its_drain(self, site):
        site.start(options=["-N", "n1", "-Z"])
        site.controller().drain("fan")
        site.set_gpus(3)
        site.restart_slurmd()
        assert site.node().is_dynamic
        assert site.node().gpus == {"a": 2}
        for state, reason in (("", ""), ("State=DRAIN Reason=held", "held")):
            site.controller().delete()
            assert site.node() is None
            site.set_gpus(3, state)
            site.restart_slurmd()
            node = site.becomes(lambda node: node.slurmd_started)
            assert node.gpus == {"a": 3}
            assert (node.drained, node.reason) == (bool(reason), reason)

    @pytest.mark.parametrize("obstacle", ["start_job", "reserve"])
    def test_a_node_with_a_job_or_a_reservation_is_not_deleted(self, site, obstacle):
        site.start(options=["-N", "n1", "-Z"])
        getattr(site, obstacle)()
        with pytest.raises(ProgramFailed, match="Requested nodes are busy"):
            site.controller().delete()

    def test_a_caller_with_no_rights_can_only_look(self, site):
        site.start()
        site.lose_rights()
        assert site.node()
        with pytest.raises(ProgramFailed, match="Invalid user id"):
            site.controller().drain("fan")

    def test_with_the_controller_away_only_the_name_and_the_version_can_be_had(self, site):
        site.start(options=[])
        site.stop_controller()
        assert site.controller("-D").name == "n1"
        assert site.controller().version()
        with pytest.raises(ProgramFailed, match="Unable to contact slurm controller"):
            site.node()
