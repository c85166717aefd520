"""A clean config, and what the planner makes of a config."""

import textwrap

from migd.core import catalogue, labels
from migd.core.model import devices
from migd.core.planner import plan_node
from migd.formats import config

CLEAN = """\
version: v1
mig-configs:
  small:
  - devices: [0]
    mig-enabled: true
    mig-devices:
      1g.5gb: 7
"""
SEVEN = {"1g.5gb": 7}


def planned(text, label="small", gpus="2xa100-40gb"):
    node = catalogue.imagine(gpus)
    known = config.parse([("c.yaml", text if isinstance(text, bytes) else text.encode())])
    plan = plan_node(node, labels.find(label, known).select(node))
    return {c.gpu.index: devices(c.after) if c.target.enabled else None for c in plan.selected}, " ".join(plan.warnings)


def block(text, depth):
    return textwrap.indent(text, " " * depth)
