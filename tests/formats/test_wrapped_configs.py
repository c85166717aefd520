"""Configs inside the files of deployment tools, and files that are not ready to be read."""

import json
import re

import pytest
import yaml

from migd.core.errors import BadInput
from migd.formats import hooks as hooks_format
from tests.support.configs import CLEAN, SEVEN, block, planned


def as_text(key, text):
    return f"{key}: |\n{block(text, 2)}"


def nested(text, levels):
    for _ in range(levels):
        text = as_text("inner", text)
    return text


def refusal(text):
    with pytest.raises(BadInput) as caught:
        planned(text)
    return str(caught.value)


VALUES = "mig: {strategy: mixed}\nmigManager:\n" + block(as_text("config.yaml", CLEAN), 2)
OTHER = CLEAN.replace(": 7", ": 1")
WRAPPED = {
    "deep": "{a: " * 25 + json.dumps(yaml.safe_load(CLEAN)) + "}" * 25,
    "values-as-text": "kind: Application\nspec:\n" + block(as_text("values", VALUES), 2),
    "patch": "patches:\n- target: {kind: ConfigMap}\n"
    + block(as_text("patch", "- op: add\n  path: /data/c\n" + block(as_text("value", CLEAN), 2)), 2),
    "literal": "configMapGenerator:\n- literals:\n  - |\n" + block(f"config.yaml={CLEAN}", 4),
    "json-in-json": json.dumps({"a": json.dumps({"b": json.dumps({"c": CLEAN})})}),
    "quoted-by-a-tool": yaml.safe_dump({"a": yaml.safe_dump({"b": CLEAN}, default_style='"')}),
    "only-quoted": json.dumps(CLEAN),
    "as-deep-as-text-may-go": nested(CLEAN, 8),
    "file-named-as-the-key": "data:\n" + block(as_text("mig-configs", CLEAN), 2),
    "under-metadata": "metadata:\n" + block(as_text("user-data", CLEAN), 2),
    "beside-kubectls-copy": json.dumps({"metadata": {"annotations": {"last": OTHER}}, "data": {"c": CLEAN}}),
    "beside-the-charts-keys": f"mig: {{strategy: mixed}}\nconfig: {{env: []}}\nmigConfig: x\n---\n{CLEAN}",
    "beside-prose": f"note: 'Edit this: under mig-configs: add a label'\nmore: see mig-configs:small\n---\n{CLEAN}",
    "beside-templates-and-fences": 'alert: "{{ $labels.node }}"\n' + as_text("readme", "```\nx\n```\n") + VALUES,
    "used-twice": f"a: &a {json.dumps(CLEAN)}\nb: *a\n",
    "at-the-end-of-many-aliases": "metadata:\n  annotations:\n    a0: &a0 "
    + json.dumps(CLEAN)
    + "".join(f"\n    a{n + 1}: &a{n + 1} {'[' * 20}*a{n}{']' * 20}" for n in range(100))
    + "\nb: *a100\n",
}


@pytest.mark.parametrize("name", WRAPPED)
def test_the_config_is_found(name):
    assert planned(WRAPPED[name]) == ({0: SEVEN}, "")


def test_a_mistake_deep_in_text_has_the_files_own_line():
    wrong = CLEAN.replace("true", "ture")
    assert refusal(nested(wrong, 3)).startswith("c.yaml:8: 'mig-enabled' must be")
    assert refusal(f"a: 1\nb: {json.dumps(nested(wrong, 2))}\n").startswith("c.yaml:2: 'mig-enabled' must be")


def test_a_broken_config_in_text_is_not_passed_over():
    broken = as_text("a", CLEAN.replace("[0]", "[0").replace("small", "all-balanced"))
    assert "not valid YAML" in refusal(broken + as_text("b", CLEAN))
    misspelt = "a:\n  b:\n" + block(CLEAN.replace("mig-configs", "mig-cofigs"), 4)
    assert "c.yaml:4: unknown key 'mig-cofigs'; did you mean 'mig-configs'?" in refusal(misspelt)


def test_text_within_text_has_a_limit_and_shares_the_others():
    assert "text within text is nested more than 8 deep" in refusal(nested(CLEAN, 9))
    assert "more than 1000 texts" in refusal(json.dumps(["see mig-configs: a: b"] * 1001))
    lists = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(16))
    large = f"# mig-configs:\na0: &a0 [x]\n{lists}"
    assert "no layouts" in refusal(as_text("a", large))
    assert "too large" in refusal(as_text("a", large) + as_text("b", large))


@pytest.mark.parametrize("text", ["mig: {strategy: single}\n", "migManager: {config: {name: ours}}\nconfig: {a: []}\n"])
def test_values_with_no_layouts_are_told_so(text):
    assert refusal(text).startswith("c.yaml:1: this file has no layouts")


def test_labels_without_their_key_are_told_so():
    assert refusal(CLEAN.split("mig-configs:\n")[1]).startswith("c.yaml:1: a level is missing")


TEMPLATES = {
    "jinja-value": (CLEAN.replace("7", "{{ count }}"), 7),
    "jinja-quoted": (CLEAN.replace("1g.5gb", '"{{ profile }}"'), 7),
    "jinja-label": (CLEAN.replace("small", "{{ label }}"), 3),
    "jinja-loop": (CLEAN.replace("  small:", "{% for each in layouts %}\n  small:"), 3),
    "jinja-comment": ("{# managed #}\n" + CLEAN, 1),
    "helm-condition": ("{{- if .Values.mig }}\n" + CLEAN + "{{- end }}\n", 1),
    "helm-in-text": (as_text("c", "mig-configs:\n  {{- toYaml .Values.layouts | nindent 2 }}\n"), 3),
    "helm-includes-it-all": (as_text("c", '{{ .Files.Get "c.yaml" }}\n'), 2),
    "erb": (CLEAN.replace("[0]", "<%= @gpus %>"), 4),
    "envsubst": (CLEAN.replace("7", "${COUNT}"), 7),
    "envsubst-in-a-list": (CLEAN.replace("[0]", "[${GPUS}]"), 4),
    "envsubst-entries": ("mig-configs:\n  small:\n    $ENTRIES\n", 3),
    "filter": (CLEAN + "    device-filter: $(FILTER)\n", 8),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_unrendered_template_is_named_as_the_cause(name):
    text, line = TEMPLATES[name]
    assert re.search(rf"(?m)^c.yaml:{line}: .* is an unrendered template", refusal(text))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (f"```yaml\n{CLEAN}```\n", 1),
        (f"{CLEAN}```", 8),
        (f"~~~\n{CLEAN}~~~\n", 1),
        (f"# Layouts\n\nHere: use this: it works.\n\n```\n{CLEAN}```\n", 5),
        (f"{CLEAN}        ```\n", 7),
    ],
)
def test_a_markdown_fence_is_named_as_the_cause(text, line):
    assert f"c.yaml:{line}: a Markdown code fence" in refusal(text)


def test_a_variable_in_a_script_or_a_template_in_a_comment_is_not_blamed():
    assert "template" not in refusal("# {{ managed }}\nscript: echo ${HOME}\nb: c: d\n")
    with pytest.raises(BadInput, match="expected a list"):
        hooks_format.parse("h", b"hooks: {apply-start: [{command: sh, args: 'echo $HOME'}]}")
    with pytest.raises(BadInput, match=r"h:2: .* unrendered template"):
        hooks_format.parse("h", b"hooks:\n  apply-start: [{command: {{ tool }}}]")
