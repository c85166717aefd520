"""A site's hooks in mig-parted's v1 format, and the points in a run at which they are called."""

from enum import Enum
from typing import NamedTuple

from migd.core.errors import quote, refuse
from migd.formats.text import decode, plain_spaces
from migd.formats.yamltree import Items, Map, Null, Reader, Scalar, YamlNode, show


class HookPoint(Enum):
    """In the order in which they run. mig-parted lacks drain, inspect, post-apply, verify and undrain."""

    APPLY_START = "apply-start"
    DRAIN = "drain"
    INSPECT = "inspect"
    PRE_APPLY_MODE = "pre-apply-mode"
    PRE_APPLY_CONFIG = "pre-apply-config"
    POST_APPLY = "post-apply"
    APPLY_EXIT = "apply-exit"
    VERIFY = "verify"
    UNDRAIN = "undrain"


class Hook(NamedTuple):
    command: str
    args: tuple[str, ...] = ()
    envs: tuple[tuple[str, str], ...] = ()
    workdir: str = ""


Hooks = dict[HookPoint, list[Hook]]

NAMES = tuple(point.value for point in HookPoint)


def parse(file: str, data: bytes) -> Hooks:
    reader = _HooksReader(file)
    hooks: Hooks = {}
    for document in reader.documents(plain_spaces(decode(file, data))):
        top = reader.fields(reader.mapping(document), ("version", "hooks"))
        reader.check_version(top.get("version"))
        for name, node in reader.fields(reader.mapping(top.get("hooks")), NAMES).items():
            hooks.setdefault(HookPoint(name), []).extend(map(reader.hook, reader.listed(node)))
    refuse(reader.problems)
    return hooks


def document(hooks: Hooks) -> dict[str, object]:
    """What `parse` reads."""

    def fields(hook: Hook) -> dict[str, object]:
        every = {"command": hook.command, "args": [*hook.args], "envs": dict(hook.envs), "workdir": hook.workdir}
        return {key: value for key, value in every.items() if value}

    return {"version": "v1", "hooks": {point.value: [*map(fields, listed)] for point, listed in hooks.items()}}


class _HooksReader(Reader):
    def mapping(self, node: YamlNode | None) -> Map:
        if node and not isinstance(node, Map | Null):
            self.problem(node, f"expected a mapping, not {show(node)}")
        return node if isinstance(node, Map) else Map(node.line if node else 1, [])

    def listed(self, node: YamlNode | None) -> list[YamlNode]:
        if node and not isinstance(node, Items | Null):
            self.problem(node, f"expected a list, not {show(node)}")
        return node.items if isinstance(node, Items) else []

    def text(self, node: YamlNode | None) -> str:
        if node and (not isinstance(node, Scalar) or "\0" in node.text):
            self.problem(node, f"expected text, not {show(node)}")
        elif isinstance(node, Scalar):
            self.check_encoding(node)
        return node.text if isinstance(node, Scalar) and not isinstance(node, Null) else ""

    def hook(self, node: YamlNode) -> Hook:
        fields = self.fields(self.mapping(node), ("command", "args", "envs", "workdir"), required=("command",))
        envs: dict[str, str] = {}
        for key, value in self.mapping(fields.get("envs")).pairs:
            if not self.text(key) or "=" in key.text:
                self.problem(key, f"{quote(key.text)} cannot name a variable")
            elif key.text in envs:
                self.problem(key, f"{quote(key.text)} is given twice")
            envs[key.text] = self.text(value)
        command = self.text(fields.get("command"))
        if "command" in fields and not command:
            self.problem(node, "'command' is empty")
        args = tuple(map(self.text, self.listed(fields.get("args"))))
        return Hook(command, args, tuple(envs.items()), self.text(fields.get("workdir")))
