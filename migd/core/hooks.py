"""A site's hooks, and the points in a run at which they are called."""

from enum import Enum
from typing import NamedTuple


class HookPoint(Enum):
    """In the order in which they run. mig-parted lacks drain, inspect, post-apply and undrain."""

    APPLY_START = "apply-start"
    DRAIN = "drain"
    INSPECT = "inspect"
    PRE_APPLY_MODE = "pre-apply-mode"
    PRE_APPLY_CONFIG = "pre-apply-config"
    POST_APPLY = "post-apply"
    APPLY_EXIT = "apply-exit"
    UNDRAIN = "undrain"


class Hook(NamedTuple):
    command: str
    args: tuple[str, ...] = ()
    envs: tuple[tuple[str, str], ...] = ()
    workdir: str = ""


Hooks = dict[HookPoint, list[Hook]]
