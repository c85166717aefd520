"""The commands and their flags, for the parser and for the manual pages."""

from typing import Any, NamedTuple


class Flag(NamedTuple):
    names: str
    help: str
    value: str = ""  # what its value is called; a flag without one is a switch
    variable: str = ""  # after MIG_PARTED_

    @property
    def dest(self) -> str:
        return self.names.split()[-1].lstrip("-").replace("-", "_")


class Command(NamedTuple):
    handler: str
    help: str
    example: str
    flags: tuple[Flag, ...] = ()
    operand: dict[str, Any] | None = None
    second_operand: dict[str, Any] | None = None

    @property
    def operands(self) -> list[dict[str, Any]]:
        return [operand for operand in (self.operand, self.second_operand) if operand]


DEBUG = Flag("-d --debug", "log every step", variable="DEBUG")
SIMULATE = Flag("--simulate", "use a simulated node, such as 8xa100-40gb or a30,h200", "GPUS")
FILE = Flag("-f --config-file", "read the labels from this file or folder; - is standard input", "FILE")
LABEL = Flag("-c --selected-config", "the label, if not the selected one", "LABEL")
HOOKS = Flag("-k --hooks-file", "run the hooks in this file", "FILE")
MODE_ONLY = Flag("-m --mode-only", "only the MIG mode counts, not the instances", variable="MODE_CHANGE_ONLY")
SKIP_RESET = Flag("-s --skip-reset", "leave a mode change pending instead of resetting", variable="SKIP_RESET")
FORMAT = Flag("-o --output-format", "yaml (default) or json", "FORMAT", "OUTPUT_FORMAT")
CHECKPOINT = Flag("-f --checkpoint-file", "the checkpoint", "FILE", "CHECKPOINT_FILE")
GPUS = Flag("--gpus", "answer for this hardware, such as 8xh100-80gb; or: here", "GPUS")
JSON = Flag("--json", "print JSON")
WAIT = Flag("--wait", "wait for busy GPUs, at most this long, such as 90, 30s or 5m (default 1h)", "TIME")
DRY_RUN = Flag("--dry-run", "draw what it would change, as `migd plan` does, and change nothing")
TRIAL = Flag("--trial", "save the change only if the services stay up this long, such as 5m; else go back", "TIME")
ROLLING = Flag("--rolling", "change the free GPUs now, even if others are busy")
_JOB_ID = {"dest": "id", "metavar": "ID", "help": "as `migd jobs` shows it"}

COMMANDS = {
    "status": Command(
        "status:status",
        "show the selection, every fault and every slice",
        "migd status --wait 60",
        (
            Flag(
                "--wait", "wait until the daemon is done, at most this long, such as 90, 30s or 5m (default 1h)", "TIME"
            ),
            Flag("--ready", "exit 0 if the selected layout or the fallback is in place"),
            JSON,
        ),
    ),
    "list": Command(
        "listing:list_things",
        "list the labels, a GPU's profiles, or its full layouts",
        "migd list profiles --gpus h200",
        (
            FILE,
            GPUS,
            Flag("--all", "also list layouts with +me, -me and +gfx profiles"),
            Flag("--names", "print only the labels, without asking the driver"),
            JSON,
        ),
        {"dest": "what", "nargs": "?", "default": "labels", "choices": ("labels", "profiles", "layouts")},
    ),
    "plan": Command(
        "plan:plan",
        "draw what a label would change",
        "migd plan -c all-balanced",
        (
            FILE,
            LABEL,
            HOOKS,
            MODE_ONLY,
            ROLLING._replace(help="also show which GPUs a rolling change would take now"),
            Flag("--exit-code", "exit 1 if there are changes, 3 if they are blocked"),
            JSON,
        ),
        {"dest": "label", "nargs": "?", "metavar": "LABEL", "help": "the same as -c LABEL"},
    ),
    "switch": Command(
        "change:switch",
        "apply a label and keep it across reboots",
        "migd switch all-balanced --wait",
        (TRIAL, ROLLING, WAIT, JSON),
        {"dest": "label", "metavar": "LABEL"},
    ),
    "set": Command(
        "change:set_gpus",
        "change some GPUs, and keep that across reboots",
        "migd set 1 4g.40gb,2g.20gb,19",
        (DRY_RUN, TRIAL, WAIT, JSON),
        {"dest": "devices", "metavar": "GPUS", "help": "indexes, ranges such as 4-7, PCI addresses, UUIDs, or all"},
        {
            "dest": "profiles",
            "metavar": "PROFILES",
            "nargs": "+",
            "help": "profile names or ids, each with a count if you like, as in 2x1g.10gb,9; or off; or on, for MIG "
            "with no instances; or pool",
        },
    ),
    "undo": Command(
        "change:undo",
        "go back to how things were before the last change",
        "migd undo --dry-run",
        (DRY_RUN, WAIT, JSON),
    ),
    "forget": Command(
        "forget:forget",
        "write off a card that has left the node",
        "migd forget 0000:3b:00.0",
        (JSON,),
        {"dest": "card", "metavar": "CARD", "help": "its PCI address or UUID, as `migd status` shows them"},
    ),
    "history": Command("history:history", "list each change, and who made it", "migd history --json", (JSON,)),
    "apply": Command(
        "change:apply",
        "apply a label without saving it as the selection",
        "migd apply -f layouts.yaml -c teaching",
        (
            *(FILE, LABEL, HOOKS, MODE_ONLY, SKIP_RESET),
            Flag("--driverless", "with --mode-only: set an A100's mode with no driver loaded"),
            *(ROLLING, WAIT, JSON),
        ),
    ),
    "run": Command(
        "run:run",
        "run a command on a slice, or on whole GPUs",
        "migd run 10gb -- python train.py",
        (
            WAIT._replace(
                help="wait for a free slice, at most this long, such as 90, 30s or 5m (default 1h; in a pool, a day)"
            ),
            Flag("--time", "in a pool, end the job after this long, such as 8h, 1h30m or 2:00:00", "TIME"),
        ),
        {
            "dest": "slice",
            "metavar": "NAME|SIZE|PROFILE|UUID|gpu[*N] -- COMMAND",
            "help": "a slice's name, the least memory, such as 10gb, a profile, a slice's UUID, or N whole GPUs",
        },
    ),
    "jobs": Command(
        "jobs:jobs",
        "list the pool's jobs, and those who wait",
        "migd jobs --since 30d",
        (Flag("--since", "add the jobs that have ended within this time, and each user's hours", "TIME"), JSON),
    ),
    "cancel": Command(
        "jobs:cancel", "end a job of the pool, or take a request out of the line", "migd cancel 12", (), _JOB_ID
    ),
    "extend": Command(
        "jobs:extend",
        "give a job of the pool more time",
        "migd extend 12 1h30m",
        (),
        _JOB_ID,
        {"dest": "time", "metavar": "TIME", "help": "how much more, such as 1h30m"},
    ),
    "assert": Command(
        "verify:assert_applied",
        "exit 0 if a label is in place, else 1",
        "migd assert -c all-balanced",
        (FILE, LABEL, MODE_ONLY, Flag("-a --valid-config", "check the syntax only", variable="VALID_CONFIG")),
    ),
    "check": Command(
        "verify:check",
        "check layouts or a conf, with no GPU or root",
        "migd check layouts.yaml --gpus 8xh100-80gb",
        (GPUS, Flag("-c --selected-config", "only this label has to fit", "LABEL"), JSON),
        {
            "dest": "files",
            "nargs": "+",
            "metavar": "FILE",
            "help": "a file of layouts, or a conf such as /etc/migd.conf",
        },
    ),
    "suggest": Command(
        "suggest:suggest",
        "turn needs into a config",
        "migd suggest training=40gb 'inference=10gb*3' --gpus h100-80gb",
        (
            GPUS,
            Flag("-l --config-label", "the label to write (default suggested)", "LABEL"),
            Flag("--names", "name the slices after the needs"),
            JSON,
        ),
        {
            "dest": "needs",
            "nargs": "+",
            "metavar": "NEED",
            "help": "for each GPU: NAME=40gb, NAME=3g.40gb, NAME=10gb*3, NAME=10gb*max or NAME=50%%",
        },
    ),
    "doctor": Command("doctor:doctor", "look for what would get in migd's way", "migd doctor --json", (JSON,)),
    "selftest": Command(
        "selftest:selftest",
        "try migd on a real GPU, and write a report",
        "migd selftest --read-only",
        (
            Flag("--read-only", "change nothing, and report what can be read; this is safe beside jobs"),
            Flag("--report", "write the report to this file, not to one in the current folder", "FILE"),
        ),
        {
            "dest": "gpu",
            "nargs": "?",
            "metavar": "GPU",
            "help": "a spare GPU, whose instances the test destroys and makes again; with --read-only, any GPUs",
        },
    ),
    "export": Command(
        "export:export",
        "print the current layout as a config, or for Slurm",
        "migd export -l mine > /etc/migd/config.d/mine.yaml",
        (
            FORMAT._replace(help="yaml (default), json or gres"),
            Flag("-l --config-label", "the label to write (default current)", "LABEL", "CONFIG_LABEL"),
            Flag("--pins", "pin each instance to its placement, as in 3g.40gb@4"),
            Flag("--short-types", "with -o gres: name the types 1g.10gb, without the model"),
        ),
    ),
    "generate-config": Command(
        "export:generate_config",
        "print the built-in labels as a config",
        "migd generate-config -f layouts.yaml",
        (Flag("-f --output-file", "write to this file", "FILE", "OUTPUT_FILE"), FORMAT, GPUS),
    ),
    "checkpoint": Command(
        "export:checkpoint", "save the exact placements", "migd checkpoint -f before.json", (CHECKPOINT,)
    ),
    "restore": Command(
        "change:restore",
        "go back to a checkpoint",
        "migd restore -f before.json",
        (CHECKPOINT, HOOKS, MODE_ONLY, WAIT, JSON),
    ),
    "import": Command(
        "takeover:take_over",
        "take over from nvidia-mig-manager, or adopt the layout",
        "migd import --write",
        (Flag("--write", "write the files, instead of showing them"),),
    ),
    "refresh-cdi": Command("change:refresh_cdi", "write the CDI devices of named slices again", "migd refresh-cdi"),
    "daemon": Command("change:daemon", "keep the selection in place; migd.service runs this", "migd daemon"),
    "pool": Command(
        "pool:pool",
        "serve slices on demand; migd-pool.service runs this",
        "migd pool",
        (Flag("--give-back", "make the jobs' device files everybody's again, as removing the package does"),),
    ),
}

# By what a person came to do, for --help and the man page. The first group is all that most people need.
GROUPS = {
    "start here": ("status", "list", "switch", "run"),
    "change the layout": ("plan", "set", "undo", "history"),
    "in a pool": ("jobs", "cancel", "extend"),
    "write a layout": ("suggest", "check", "export", "generate-config"),
    "set up a node, or find a fault": ("doctor", "forget", "selftest", "import"),
    "in scripts, as with nvidia-mig-parted": ("apply", "assert", "checkpoint", "restore"),
    "for systemd": ("daemon", "pool", "refresh-cdi"),
}
