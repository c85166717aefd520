"""Ansible module: check a staged copy of the layouts, put it in place, switch the label and wait."""

from __future__ import annotations

import base64
import json
import re
import shutil
import tempfile
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: migd_switch
short_description: Switch a node's MIG layout with migd
description: Check mode changes nothing, and the diff is the output of C(migd plan).
author: The migd project
options:
  label: {description: The label to switch to., type: str, required: true}
  layouts_base64: {description: The new content of /etc/migd/config.yaml., type: str}
  wait: {description: Seconds to wait for busy GPUs., type: int, default: 3600}
  rolling:
    description: Change each GPU as it becomes free, and put C(MIGD_ROLLING=yes) in /etc/migd.conf.
    type: bool
    default: false
"""

RETURN = """
plan: {description: The output of C(migd plan)., type: str, returned: success}
rolling: {description: Whether busy GPUs remain for the daemon to change., type: bool, returned: success}
"""

CONFIG = Path("/etc/migd/config.yaml")
CONF = Path("/etc/migd.conf")
BUSY, REBOOT_NEEDED = 3, 4
ROLLING_LINE = "MIGD_ROLLING=yes  # from the Ansible variable migd_rolling"


def migd(module: AnsibleModule, *args: str, check: bool = True) -> tuple[int, str, str]:
    status, output, errors = module.run_command(["/usr/bin/migd", *args], expand_user_and_vars=False)
    if status and check:
        module.fail_json(msg=f"migd {args[0]} failed: {output}{errors}", rc=status)
    return status, output, errors


def preview(module: AnsibleModule, label: str, layouts: bytes | None) -> tuple[bool, str]:
    """Whether GPUs would change, and the plan. The daemon applies what it sees, so this uses a copy."""
    with tempfile.TemporaryDirectory() as stage:
        for extra in CONFIG.with_name("config.d").glob("[!.]*.y*ml"):
            shutil.copy(extra, Path(stage, f"config.d-{extra.name}"))
        if layouts is not None:
            Path(stage, CONFIG.name).write_bytes(layouts)
        asked = (f"--selected-config={label}", f"--config-file={stage}")
        migd(module, "check", stage, asked[0], "--gpus=here")
        return json.loads(migd(module, "plan", *asked, "--json")[1])["changes"], migd(module, "plan", *asked)[1]


def put(module: AnsibleModule, path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink()
        return
    draft = path.with_name(f".{path.name}.new")
    draft.write_bytes(content)
    module.atomic_move(str(draft), str(path))


def conf_with(rolling: bool) -> bytes | None:
    """The conf as it should be, or None if it is so already. It keeps its encoding and its kind of line end.

    Without `rolling`, only the role's own line goes, since a site may set MIGD_ROLLING by other means.
    """
    data = CONF.read_bytes() if CONF.exists() else b""
    codec = json.detect_encoding(data)
    text = data.decode(codec, "surrogateescape")
    lines = re.findall(r"[^\r\n]+(?:\r\n|\r|\n)?|\r\n|\r|\n", text)
    if rolling == any(line.strip() == ROLLING_LINE for line in lines):
        return None
    kept = "".join(line for line in lines if not re.match(r"(?i)\s*(export\s+)?MIGD_ROLLING\s*=", line))
    if rolling:
        end = first[0] if (first := re.search(r"\r\n|\r|\n", text)) else "\n"
        kept += ("" if not kept or kept.endswith(("\r", "\n")) else end) + ROLLING_LINE + end
    return kept.encode(codec, "surrogateescape")


def file_diff(path: Path, old: bytes | None, new: bytes | None) -> dict[str, str]:
    before, after = ((each or b"").decode(errors="replace") for each in (old, new))
    return {"before": before, "after": after, "before_header": str(path), "after_header": str(path)}


def main() -> None:
    options = {
        "label": {"type": "str", "required": True},
        "layouts_base64": {"type": "str"},
        "wait": {"type": "int", "default": 3600},
        "rolling": {"type": "bool", "default": False},
    }
    module = AnsibleModule(options, supports_check_mode=True)
    label, given, wait, rolling = (module.params[name] for name in options)
    old = CONFIG.read_bytes() if CONFIG.exists() else None
    new = old if given is None else base64.b64decode(given)

    changes, plan = preview(module, label, new)
    selected = json.loads(migd(module, "status", "--json", check=False)[1]).get("label", "")
    conf = conf_with(rolling)
    changed = changes or new != old or selected != label or conf is not None
    result = {"changed": changed, "plan": plan, "rolling": False}
    if changed:
        result["diff"] = [file_diff(CONFIG, old, new), {"prepared": plan}]
    if conf is not None:
        result["diff"].append(file_diff(CONF, CONF.read_bytes() if CONF.exists() else None, conf))
    if module.check_mode:
        module.exit_json(**result)

    if new != old:
        put(module, CONFIG, new)
    flags = (f"--wait={wait}", "--json", *(["--rolling"] if rolling else []))
    status, output, errors = migd(module, "switch", *flags, "--", label, check=False)
    answer = json.loads(output or "{}")
    gpus_changed = bool(answer.get("changed"))
    # The selection is saved and the free GPUs are changed. The daemon changes the others as their jobs end.
    result["rolling"] = status == BUSY and answer.get("state") == "waiting" and bool(answer.get("saved"))
    if status not in (0, REBOOT_NEEDED) and not result["rolling"]:
        if new != old:
            put(module, CONFIG, old)  # or the daemon would go on trying, outside the batch
        module.fail_json(msg=f"migd switch failed: {errors}", rc=status, changed=gpus_changed)
    # Only now, so that a failed switch leaves the conf alone. It is read again, as the switch has written to it.
    if (conf := conf_with(rolling)) is not None:
        put(module, CONF.resolve(), conf)  # a link to the conf stays a link, as with `migd switch`
    if result["rolling"]:
        # A plan that still waits for the same busy GPUs is no change.
        result["changed"] = gpus_changed or new != old or selected != label or conf is not None
        module.exit_json(msg=errors, **result)
    result["changed"] |= gpus_changed
    status, output, errors = migd(module, "status", f"--wait={wait}", check=False)
    if status:
        module.fail_json(msg=f"{label} is saved, but all is not well: {output}{errors}", rc=status, **result)
    module.exit_json(**result)


if __name__ == "__main__":
    main()
