"""What every command needs: its options, the host, and the inputs that they point to."""

import os
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property

from migd.core import catalogue, labels
from migd.core.errors import BadInput, quote, refuse
from migd.core.model import Gpu
from migd.core.settings import CONF, ENVIRONMENT, Settings
from migd.gpu.machine import Machine
from migd.run.goal import Goal, GoalKind, Request, read_inputs, resolve, settings_for
from migd.site.inputs import Inputs
from migd.system import log
from migd.system.host import Host


@dataclass
class Context:
    options: Namespace
    host: Host

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.host)

    def await_rest(self, kind: GoalKind) -> None:
        """Only before a change. `migd export >FILE` is itself the writer of one of these files."""
        self.inputs = read_inputs(self.host, Request(kind), only_looks=getattr(self.options, "dry_run", False))

    @cached_property
    def settings(self) -> Settings:
        settings = self.inputs.command_settings
        for warning in settings.warnings:
            log.warning(warning)
        refuse(settings.lasting_problems)  # whether an emptied file is in the way depends on the goal
        return settings

    def machine(self, kind: GoalKind = GoalKind.MANUAL) -> Machine:
        return Machine(self.host, settings_for(self.inputs, kind))

    def manual_request(self) -> Request:
        """What the flags of `apply`, `plan` or `assert` ask for."""
        flags, layout = vars(self.options), self.layout()
        mode_only = flags["mode_only"]
        if mode_only is None:
            # The setting is about the selection. `plan` previews a switch too, whereas `apply -c` means what it says.
            named = flags["selected_config"] or flags["config_file"]
            mode_only = self.settings.mode_only and (not named or flags["command"] == "plan")
        return Request(
            GoalKind.MANUAL,
            label=layout.label,
            layout=layout,
            config_file=flags["config_file"] or "",
            hooks_file=flags.get("hooks_file") or "",
            mode_only=mode_only,
            skip_reset=bool(flags.get("skip_reset")),
            rolling=bool(flags.get("rolling")),
        )

    def goal(self, request: Request) -> Goal:
        """As things stand. A request that cannot be met is refused here, before the lock is waited for."""
        goal = resolve(self.inputs, request)
        if goal.problem:
            raise goal.problem
        return goal

    def gpus(self) -> tuple[Gpu, ...]:
        """Those that --gpus names, else this node's."""
        if (spec := getattr(self.options, "gpus", None)) not in (None, "here"):
            return catalogue.imagine(str(spec))
        with self.machine() as machine:  # without `settings`, as looking must work while the conf is being mended
            return machine.observe()

    def layout(self) -> labels.Layout:
        layout = self.layout_if_any()
        if not layout:
            raise BadInput(f"no label is selected in {CONF}; give one with -c (`migd list` shows them)")
        return layout

    def layout_if_any(self) -> labels.Layout | None:
        """The label is -c, else the environment's, else the only one in a file given here, else the daemon's."""
        options, settings = self.options, self.settings
        known = self.inputs.labels(settings, options.config_file or "")
        if options.selected_config:
            return labels.find(options.selected_config, known)
        if options.config_file and not known:
            raise BadInput(f"{options.config_file}: there is no label; 'mig-configs' is missing or empty")
        if settings.origins.get("selected_config") != ENVIRONMENT:
            shells = self.inputs.settings(os.environ)
            if len(known) == 1 and (options.config_file or shells.origins.get("config_file") == ENVIRONMENT):
                return labels.find(next(iter(known)), known)
            settings = self.inputs.daemon_settings
            refuse([*settings.emptied.values()])
        label = settings.selected_config
        if label and options.config_file:
            log.info(f"taking the label {quote(label)} from {settings.origins['selected_config']}")
        if not label:
            return None
        layout = labels.find(label, known, settings.origins["selected_config"])
        if not options.config_file:
            self.inputs.require_definition(layout)
        return layout
