"""The tutorial works when it is typed into a shell from top to bottom."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/guides/tutorial.md").read_text()


@pytest.mark.exhaustive
def test_each_command_prints_what_the_page_shows(tmp_path):
    script, shown = ["set -e", "trap 'kill $DAEMON 2>/dev/null || true; wait' EXIT"], ""
    # The first block installs migd, which is done.
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE)[1:]:
        if language == "sh":
            script.append(block)
        elif language == "console":
            script += re.findall(r"(?m)^\$ (.*)", block)
            shown += re.sub(r"(?m)^\$ .*\n", "", block)
        else:
            script.append("if migd plan lab 2>$TMPDIR/refusal; then false; fi")
            refusal = " ".join(block.split())
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "TMPDIR": str(tmp_path)}
    result = subprocess.run(
        ["bash", "-c", "\n".join(script)], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (0, shown), result.stderr
    assert refusal in " ".join((tmp_path / "refusal").read_text().split())
