"""Ansible module: check a staged copy of the layouts, put it in place, switch the label and wait."""

from __future__ import annotations

import base64
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: migd_switch
short_description: Switch a node's MIG layout with migd
description: Check mode changes nothing, and the diff is the output of C(migd plan).
author: The migd project
options:
  label: {description: The label to switch to., type: str, required: true}
  layouts_base64:
    description: The new content of /etc/migd/config.yaml, or of the file that C(MIGD_CONFIG_FILE) names.
    type: str
  wait: {description: Seconds to wait for busy GPUs., type: int, default: 3600}
  rolling:
    description: Change each GPU as it becomes free, and put C(MIGD_ROLLING=yes) in a drop-in in /etc/migd.conf.d.
    type: bool
    default: false
  trial:
    description: How long the services must stay up on the new layout, such as C(5m). Otherwise the node goes back.
    type: str
"""

RETURN = """
plan: {description: The output of C(migd plan)., type: str, returned: success}
rolling: {description: Whether busy GPUs remain for the daemon to change., type: bool, returned: success}
"""

CONFIG = Path("/etc/migd/config.yaml")
CONF = Path("/etc/migd.conf")
ROLLING = Path("/etc/migd.conf.d/60-ansible-rolling.conf")
ROLLING_TEXT = b"# From the Ansible variable migd_rolling.\nMIGD_ROLLING=yes\n"
BUSY, REBOOT_NEEDED = 3, 4


def migd(module: AnsibleModule, *args: str, check: bool = True) -> tuple[int, str, str]:
    status, output, errors = module.run_command(["/usr/bin/migd", *args], expand_user_and_vars=False)
    if status and check:
        module.fail_json(msg=f"migd {args[0]} failed: {output}{errors}", rc=status)
    return status, output, errors


def layouts_files(configured: Path) -> tuple[Path, set[Path]]:
    """The file that is to take the new layouts, and the others that the daemon reads."""
    target = configured / CONFIG.name if configured.is_dir() else configured
    found = {*configured.glob("[!.]*"), *CONFIG.with_name("config.d").glob("[!.]*")}
    return target, {path for path in found if path.suffix in (".yaml", ".yml")} - {target}


def preview(module: AnsibleModule, label: str, layouts: bytes | None, others: set[Path]) -> tuple[bool, str]:
    """Whether GPUs would change, and the plan."""
    with staged(layouts, others) as stage:
        asked = (f"--selected-config={label}", f"--config-file={stage}")
        migd(module, "check", stage, asked[0], "--gpus=here")
        return json.loads(migd(module, "plan", *asked, "--json")[1])["changes"], migd(module, "plan", *asked)[1]


def outcome_of(module: AnsibleModule, label: str, layouts: bytes | None, others: set[Path]) -> object:
    """What this label would make of the GPUs, or None if it cannot be used."""
    with staged(layouts, others) as stage:
        output = migd(module, "plan", f"--selected-config={label}", f"--config-file={stage}", "--json", check=False)[1]
    plan = json.loads(output or "{}")
    if "gpus" not in plan:
        return None
    return [(gpu["index"], gpu["changes"] and gpu["after"]["devices"]) for gpu in plan["gpus"]], plan["renamings"]


@contextmanager
def staged(layouts: bytes | None, others: set[Path]) -> Iterator[str]:
    """The daemon applies what it sees, so a preview uses a copy."""
    with tempfile.TemporaryDirectory() as stage:
        for other in others:
            shutil.copy(other, Path(stage, f"{other.parent.name}-{other.name}"))
        if layouts is not None:
            Path(stage, CONFIG.name).write_bytes(layouts)
        yield stage


def read(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def put(module: AnsibleModule, path: Path, content: bytes | None) -> None:
    if content == read(path):
        return
    if content is None:
        path.unlink()
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content)
    module.atomic_move(str(draft), str(path))


def file_diff(path: Path, new: bytes | None) -> dict[str, str]:
    before, after = ((content or b"").decode(errors="replace") for content in (read(path), new))
    return {"before": before, "after": after, "before_header": str(path), "after_header": str(path)}


def main() -> None:
    options = {
        "label": {"type": "str", "required": True},
        "layouts_base64": {"type": "str"},
        "wait": {"type": "int", "default": 3600},
        "rolling": {"type": "bool", "default": False},
        "trial": {"type": "str"},
    }
    module = AnsibleModule(options, supports_check_mode=True)
    label, given, wait, rolling, trial = (module.params[name] for name in options)
    if trial and rolling:
        module.fail_json(msg="migd_trial cannot go with migd_rolling, since a roll saves its label before it has ended")
    os.umask(0o022)  # every user's `migd status` reads these files, and only root may write them

    node = json.loads(migd(module, "status", "--json", check=False)[1])
    selected = node.get("label", "")
    # The switch would refuse too, but by then the daemon could have applied the new layouts to that other label.
    if selected and selected.lower() != label.lower() and not node["source"].startswith(f"{CONF}:"):
        module.fail_json(msg=f"{node['source']} selects {selected} and outranks {CONF}, so {label} cannot be selected")
    config, others = layouts_files(Path(node.get("config_file", CONFIG)))  # 0.2.0 does not tell
    old = read(config)
    new = old if given is None else base64.b64decode(given)
    drop_in = ROLLING_TEXT if rolling else None

    changes, plan = preview(module, label, new, others)
    if trial and selected:
        is_edited = new != old and outcome_of(module, selected, new, others) != outcome_of(
            module, selected, old, others
        )
        # The daemon would follow that at once, with no trial, and nothing would be left to go back to.
        if is_edited or (changes and selected.lower() == label.lower()):
            module.fail_json(msg=f"a trial cannot change {selected}, which is selected; give the layout a new label")
    edits = [file_diff(path, content) for path, content in ((config, new), (ROLLING, drop_in)) if content != read(path)]
    edited = bool(edits) or selected != label
    result = {"changed": changes or edited, "plan": plan, "rolling": False}
    if result["changed"]:
        result["diff"] = [*edits, {"prepared": plan}]
    if module.check_mode:
        module.exit_json(**result)

    put(module, config, new)
    flags = (f"--wait={wait}", "--json", *(["--rolling"] if rolling else []), *([f"--trial={trial}"] if trial else []))
    status, output, errors = migd(module, "switch", *flags, "--", label, check=False)
    answer = json.loads(output or "{}")
    gpus_changed = bool(answer.get("changed"))
    # The selection is saved and the free GPUs are changed. The daemon changes the others as their jobs end.
    result["rolling"] = status == BUSY and answer.get("state") == "waiting" and bool(answer.get("saved"))
    if status not in (0, REBOOT_NEEDED) and not result["rolling"]:
        put(module, config, old)  # or the daemon would go on trying, outside the batch
        module.fail_json(msg=f"migd switch failed: {errors}", rc=status, changed=gpus_changed)
    put(module, ROLLING, drop_in)  # only now, so that a failed switch leaves the settings alone
    if result["rolling"]:
        # A plan that still waits for the same busy GPUs is no change.
        result["changed"] = gpus_changed or edited
        module.exit_json(msg=errors, **result)
    result["changed"] |= gpus_changed
    status, output, errors = migd(module, "status", f"--wait={wait}", check=False)
    if status:
        module.fail_json(msg=f"{label} is saved, but all is not well: {output}{errors}", rc=status, **result)
    module.exit_json(**result)


if __name__ == "__main__":
    main()
