"""manuals.py SHARE: write the man pages and shell completions, from the commands' table and migd.conf."""

import re
import sys
from pathlib import Path

from migd import __version__
from migd.cli.commands import COMMANDS, DEBUG, GROUPS, SIMULATE, Command, Flag
from migd.core import catalogue

LABELS = "migd list --names 2>/dev/null"
NAMES = "find /run/migd/names -name '*.env' -exec basename {} .env ';' 2>/dev/null"
MODELS = " ".join(catalogue.models())
DOCS = "The manual is in /usr/share/doc/migd/docs, and begins with getting-started.md."


def roff(text: str) -> str:
    return "\\&" + text.replace("\\", "\\e").replace("-", "\\-").replace("'", "\\(aq").replace("`", "")


def page(name: str, section: int, summary: str, parts: dict[str, list[str]]) -> str:
    lines = [
        f'.TH {name.upper()} {section} "" "migd {__version__}"',
        ".nh",
        ".ad l",
        ".SH NAME",
        f"{name} \\- {summary}",
    ]
    for title, body in parts.items():
        lines += [f'.SH "{title}"', *body]
    return "\n".join(lines) + "\n"


def item(term: str, text: str) -> list[str]:
    return [".TP", f"\\fB{roff(term)}\\fR", roff(text)]


def flag_items(flags: tuple[Flag, ...]) -> list[str]:
    def text(flag: Flag) -> str:
        return flag.help + (f" (or set MIG_PARTED_{flag.variable})" if flag.variable else "")

    return [
        line for flag in flags for line in item(f"{flag.names.replace(' ', ', ')} {flag.value}".strip(), text(flag))
    ]


def operand_item(operand: dict[str, str]) -> list[str]:
    return item(operand["metavar"], operand["help"].replace("%%", "%"))


def command_section(name: str) -> list[str]:
    command = COMMANDS[name]
    usage = " ".join(operand.get("metavar") or "|".join(operand["choices"]) for operand in command.operands)
    operands = [line for operand in command.operands if "help" in operand for line in operand_item(operand)]
    about = f"{command.help[0].upper()}{command.help[1:]}. Example: {command.example}"
    return [f".SS {roff(f'{name} {usage}'.strip())}", roff(about), *operands, *flag_items(command.flags)]


def command_page() -> str:
    commands = {
        f"COMMANDS: {title.upper()}": [line for name in names for line in command_section(name)]
        for title, names in GROUPS.items()
    }
    statuses = (
        "The command did what was asked.",
        "assert or status found another layout, or a change or the driver failed.",
        "The usage or the input is bad. That includes a layout that cannot fit.",
        "A GPU is busy, or run found no free slice.",
        "A reboot is needed.",
    )
    files = {
        "/etc/migd.conf": "The selection and the settings.",
        "/usr/share/migd/migd.conf": "This release's commented conf, with every setting and its default.",
        "/etc/migd/config.yaml, /etc/migd/config.d/": "The layouts, in nvidia-mig-parted's v1 format with additions.",
        "/etc/migd/config.d/migd-set.yaml": "The layouts that migd set and migd undo have written.",
        "/etc/migd/hooks.yaml": "Hooks, in the v1 format of nvidia-mig-parted.",
        "/run/migd/names/NAME.env": "CUDA_VISIBLE_DEVICES for the slice with that name.",
        "/var/lib/migd/, /run/migd/": "What migd stores across boots, such as the history, and for this boot only.",
    }
    about = (
        "migd keeps a node's NVIDIA GPUs partitioned as /etc/migd.conf says: at boot, and at each edit. "
        "It changes only what it must, never ends a job, and goes back if a change fails."
    )
    parts = {
        "SYNOPSIS": [".B migd", "[\\fIOPTIONS\\fR] \\fICOMMAND\\fR [\\fIARGUMENTS\\fR]"],
        "DESCRIPTION": [roff(about)],
        "OPTIONS": flag_items((DEBUG, SIMULATE, Flag("-v --version", "print the version"))),
        **commands,
        "EXIT STATUS": [line for number, text in enumerate(statuses) for line in item(str(number), text)],
        "FILES": [line for pair in files.items() for line in item(*pair)],
        "SEE ALSO": [".BR migd.conf (5).", roff(DOCS)],
    }
    return page("migd", 8, "keep NVIDIA GPUs partitioned (MIG)", parts)


def conf_page() -> str:
    settings = []
    for paragraph in Path(__file__).with_name("migd.conf").read_text().strip().split("\n\n")[1:]:
        *about, setting = paragraph.split("\n")
        key, _, default = setting[1:].partition("=")
        settings += item(key, f"{' '.join(line[2:] for line in about)} Default: {default or 'none'}.")
    about = (
        "/etc/migd.conf holds KEY=value lines, all optional. Values may be quoted, and # starts a comment. "
        "Nothing is expanded. An unknown or repeated key is an error. A flag outranks the environment, and "
        "the environment outranks this file. The daemon applies the file once it has been unchanged for a second. "
        "A number of seconds may also be written as a time, such as 30s, 5m or 1h30m."
    )
    parts = {"DESCRIPTION": [roff(about)], "SETTINGS": settings, "SEE ALSO": [".BR migd (8).", roff(DOCS)]}
    return page("migd.conf", 5, "the selection and settings of migd", parts)


def all_flags(command: Command) -> tuple[Flag, ...]:
    return *command.flags, DEBUG, SIMULATE, Flag("-h --help", "show help")


def bash() -> str:
    cases = "".join(
        f'        {name}) flags="{" ".join(flag.names for flag in all_flags(command))}" ;;\n'
        for name, command in COMMANDS.items()
    )
    return f"""# bash completion for migd

_migd() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} command= each flags="--debug --simulate --version --help"
    for each in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
        case $each in {"|".join(COMMANDS)}) command=$each; break ;; esac
    done
    case $command in
{cases}    esac
    COMPREPLY=()
    [[ $command == run && " ${{COMP_WORDS[*]:0:COMP_CWORD}} " == *" -- "* ]] && return 0
    case ${{COMP_WORDS[COMP_CWORD-1]}}:$command:$word in
        --gpus:*|--simulate:*) each="{MODELS}" ;;
        -o:*|--output-format:*) each="yaml json gres" ;;
        *:-*) each=$flags ;;
        --time:*) return 0 ;;
        -c:*|--selected-config:*|*:switch:*)
            # Labels are users' text: compgen -W would expand them.
            while IFS= read -r each; do
                [[ $each == "$word"* ]] && COMPREPLY+=("$(printf %q "$each")")
            done < <({LABELS})
            return 0 ;;
        set:set:*) each="all" ;;
        *:set:*) each="on off" ;;
        *:run:*) each="gpu $({NAMES})" ;;
        list:*) each="labels profiles layouts" ;;
        *::*) each="{" ".join(COMMANDS)}" ;;
        *) return 0 ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$each" -- "$word")
}}
complete -o default -F _migd migd
"""


def zsh() -> str:
    values = {"FILE": "_files", "LABEL": "_migd_labels", "GPUS": f"({MODELS})", "FORMAT": "(yaml json gres)"}
    operands = {
        "switch": "':label:_migd_labels'",
        "set": "':gpus:(all)' '*:profiles:(on off)'",
        "selftest": "'::gpu:'",
        "list": "':what:(labels profiles layouts)'",
        "check": "'*:file:_files'",
        "run": "':slice:_migd_names' '*:file:_files'",
    }

    def plain(text: str) -> str:
        return re.sub(r"[][:']", "", text)

    def specs(flags: tuple[Flag, ...]) -> str:
        def value(flag: Flag) -> str:
            if flag.dest == "time":
                return ":time:"
            return f":{flag.value.lower()}:{values[flag.value]}" if flag.value in values else ""

        return " ".join(f"'{name}[{plain(flag.help)}]{value(flag)}'" for flag in flags for name in flag.names.split())

    commands = " ".join(f"'{name}:{plain(command.help)}'" for name, command in COMMANDS.items())
    cases = "".join(
        f"        {name}) _arguments {specs(all_flags(command))} {operands.get(name, '')} ;;\n"
        for name, command in COMMANDS.items()
    )
    return f"""#compdef migd

_migd_labels() {{
    local -a labels=(${{(f)"$({LABELS})"}})
    compadd -a labels
}}

_migd_names() {{
    compadd -- gpu $({NAMES})
}}

local state line curcontext=$curcontext
local -a commands=({commands})
_arguments -C {specs((DEBUG, SIMULATE))} ':command:->command' '*::argument:->argument'
case $state in
    command) _describe command commands ;;
    argument) case $words[1] in
{cases}    esac ;;
esac
"""


if __name__ == "__main__":
    for name, text in {
        "man/man8/migd.8": command_page(),
        "man/man5/migd.conf.5": conf_page(),
        "bash-completion/completions/migd": bash(),
        "zsh/vendor-completions/_migd": zsh(),
    }.items():
        path = Path(sys.argv[1], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
