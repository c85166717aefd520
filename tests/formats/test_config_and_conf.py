"""Configs, hooks files and the conf, as people write them and as they get them wrong."""

import json
import random
import subprocess
import sys

import pytest
import yaml

from migd.core import catalogue, labels, suggest
from migd.core import saved as saved_layouts
from migd.core.errors import BadInput
from migd.formats import checkpoint, conf, config
from migd.formats import hooks as hooks_format
from tests.support.configs import CLEAN, SEVEN, block, planned
from tests.support.sweeps import sampled

SPELLINGS = {
    "configmap": "kind: ConfigMap\nmetadata: {name: x}\ndata:\n  config.yaml: |\n" + block(CLEAN, 4),
    "configmap-in-a-list": json.dumps({"items": [{"data": {"config.yaml": CLEAN}}]}),
    "helm": "migManager:\n  config:\n    data:\n      config.yaml: |-\n" + block(CLEAN, 8),
    "helm-with-a-strategy": "mig: {strategy: mixed}\nmigManager: {config: {data: {c: " + json.dumps(CLEAN) + "}}}",
    "helm-unquoted": "migManager:\n  config:\n    data:\n      config.yaml:\n" + block(CLEAN, 8),
    "json-with-tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "anchors": "x: &s {1g.5gb: 7}\nbase: &b {devices: all, mig-enabled: true}\n"
    "mig-configs:\n  small:\n  - {<<: *b, devices: 0, mig-devices: *s}\n",
    "nested-anchors": "templates: {s: &s {1g.5gb: 7}}\n" + CLEAN.replace("\n      1g.5gb: 7", " *s"),
    "two-boms": f"\ufeff{CLEAN.replace('small', 'other')}\ufeff---\n{CLEAN}# \xe2\x80\x93\n",
    "documents": f"---\nkind: Namespace\n---\n{CLEAN.replace('small', 'other')}---\n{CLEAN}---\n",
    "label-twice-in-one-file": CLEAN + "  small: [{mig-enabled: yes, devices: 0, mig-devices: {1G.5gb: 7}}]\n",
    "label-twice-across-documents": f"{CLEAN}---\n{CLEAN}",
    "profile-id": CLEAN.replace("1g.5gb", "19"),
    "id-beside-a-name": CLEAN.replace(": 7", ": 3\n      '19': 3\n      19@6: 1"),
    "id-with-names": CLEAN.replace("1g.5gb", "19") + "    names: {chat: 1g.5gb}\n",
    "no-version": CLEAN.replace("version: v1\n", ""),
    "bom-crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n")).encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be-no-bom": CLEAN.encode("utf-16-be"),
    "latin-1": f"# d\xe9j\xe0 \x96 vu\n{CLEAN}".encode("latin-1"),
    "case": CLEAN.upper(),
    "spaces": CLEAN.replace("1g.5gb", '" 1g. 5gb "').replace("small", '" small "').replace("[0]", '" 0 "'),
    "pasted-spaces": CLEAN.replace(" ", "\u00a0"),
    "quoted": CLEAN.replace("7", '"7"').replace("true", "'True'"),
    "count-with-a-point": CLEAN.replace("7", "7.0"),
    "yes": CLEAN.replace("true", "yes"),
    "hex-filter": CLEAN + "    device-filter: 0x20B010DE\n",
    "hex-filter-as-a-number": CLEAN + f"    device-filter: [{0x20B010DE}]\n",
    "smi-name": CLEAN.replace("1g", "MIG 1g"),
    "zero-count": CLEAN + "      2g.20gb: 0\n",
    "one-index": CLEAN.replace("[0]", "0"),
    "range": CLEAN.replace("[0]", "0-0"),
    "address": CLEAN.replace("[0]", "00000000:07:00.0"),
    "size-free": CLEAN.replace("1g.5gb", "1g"),
    "two-names-for-one": CLEAN.replace(": 7", ": 3\n      1c.1g.5gb: 4"),
    "other-label-for-other-gpus": CLEAN + "  big:\n  - {devices: all, mig-enabled: true, mig-devices: {7g.141gb: 1}}\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_gives_the_clean_result(name):
    assert planned(SPELLINGS[name]) == ({0: SEVEN}, "")


@pytest.mark.parametrize("label", ["010", "1.10", "no", "null", "0x10", "1e3", "2026-01-01"])
def test_a_label_stays_text(label):
    assert planned(CLEAN.replace("small", label), label)[0] == {0: SEVEN}


@pytest.mark.parametrize(
    ("text", "gpus", "layout", "warning"),
    [
        (CLEAN.replace("[0]", "0-3"), "2xa100-40gb", {0: SEVEN, 1: SEVEN}, "c.yaml:4: this node has no GPUs 2-3"),
        (
            CLEAN + "  - {devices: all, mig-enabled: false}\n",
            "a100-40gb",
            {0: None},
            "overridden by the entry at c.yaml:8",
        ),
        (CLEAN + "    device-filter: 0x233010DE\n", "a100-40gb", {}, "selects no GPU"),
        (CLEAN.replace("1g.5gb: 7", "7g.79gb: 1"), "h100-80gb", {0: {"7g.80gb": 1}}, "taking 7g.79gb to mean 7g.80gb"),
    ],
    ids=["absent", "overridden", "none", "near-size"],
)
def test_what_may_be_a_slip_gets_a_warning(text, gpus, layout, warning):
    found, warnings = planned(text, gpus=gpus)
    assert found == layout
    assert warning in warnings


def test_size_free_profiles_serve_a_mixed_node():
    text = CLEAN.replace("[0]", "all").replace("1g.5gb: 7", "1g: 2")
    assert planned(text, gpus="a30,t4,h200")[0] == {0: {"1g.6gb": 2}, 2: {"1g.18gb": 2}}


@pytest.mark.parametrize(
    ("label", "gpus", "layout"),
    [
        ("all-balanced", "a30,t4", {0: {"1g.6gb": 2, "2g.12gb": 1}}),
        ("all-1g.10gb", "a100-40gb,h100-80gb,a30", {0: {"1g.10gb": 4}, 1: {"1g.10gb": 7}}),
        ("all-1g.5gb.me", "a100-40gb", {0: {"1g.5gb+me": 1}}),
        ("all-1g.24gb-me", "rtx-pro-6000", {0: {"1g.24gb-me": 4}}),
        ("all-2g.48gb.me.all", "rtx-pro-6000", {0: {"2g.48gb+me.all": 1}}),
        ("all-enabled", "b200", {0: {}}),
        ("all-disabled", "b200,l40s", {0: None}),
    ],
)
def test_built_in_labels_follow_the_gpus(label, gpus, layout):
    assert planned("", label, gpus)[0] == layout


def test_a_label_in_the_file_overrides_a_built_in_one():
    assert planned(CLEAN.replace("small", "all-balanced"), "all-balanced")[0] == {0: SEVEN}


MISTAKES = {
    "key": (
        CLEAN.replace("mig-enabled", "mig_enabled"),
        "c.yaml:5: unknown key 'mig_enabled'; did you mean 'mig-enabled'?",
    ),
    "top-key": (CLEAN.replace("mig-configs", "mig-config"), "c.yaml:2: unknown key 'mig-config'; did you mean"),
    "key-twice": (CLEAN + "    devices: all\n", "c.yaml:8: 'devices' is given twice"),
    "profile-twice": (CLEAN + "      1G.5GB: 1\n", "c.yaml:8: '1G.5GB' is given twice"),
    "label-twice": (
        f"{CLEAN}---\n{CLEAN.replace('7', '6')}",
        "c.yaml:11: label 'small' is given twice, with different entries; first at c.yaml:3",
    ),
    "label-twice-with-other-names": (f"{CLEAN}---\n{CLEAN}    names: {{a: 1g}}\n", "c.yaml:11: label 'small' is"),
    "label-twice-with-a-bad-filter": (f"{CLEAN}---\n{CLEAN}    device-filter: A100\n", "c.yaml:11: label 'small' is"),
    "filter-without-vendor": (CLEAN + "    device-filter: '0x20b0'\n", "did you mean '0x20B010DE'?"),
    "filter-of-another-vendor": (CLEAN + "    device-filter: 0x20B010ED\n", "c.yaml:8: '0x20B010ED' is not a device f"),
    "unknown-id": (CLEAN.replace("1g.5gb: 7", "1: 7"), "no profile with the id 1; it has 19 (1g.5gb), 20 (1g.5gb+me)"),
    "id-outside-mig-devices": (CLEAN.replace("      1g.5gb", "    19"), "c.yaml:7: a level is missing"),
    "id-pinned-twice-over": (CLEAN.replace("1g.5gb: 7", "19@4: 2"), "c.yaml:7: '19@4' is one placement"),
    "id-in-names": (CLEAN + "    names: {a: 19}\n", "c.yaml:8: '19' is a profile id; 'names' takes"),
    "more-names-than-ids": (CLEAN.replace("1g.5gb: 7", "19: 1") + "    names: {a: 1g, b: 1g}\n", "c.yaml:8: GPU 0"),
    "pin-twice-over": (CLEAN.replace("1g.5gb", "1g.5gb@4"), "c.yaml:7: '1g.5gb@4' is one placement"),
    "pin-without-a-slice": (CLEAN.replace("1g.5gb", "1g.5gb@x"), "c.yaml:7: '1g.5gb@x' is not a profile; after '@'"),
    "pin-out-of-line": (CLEAN.replace("1g.5gb: 7", "3g.20gb@2: 1"), "c.yaml:4: GPU 0"),
    "bad-name": (CLEAN + "    names: {a/b: 1g}\n", "c.yaml:8: 'a/b' is not a valid name"),
    "name-twice": (CLEAN + "    names:\n      a: 1g\n      A: 1g\n", "c.yaml:10: the name 'A' is given twice"),
    "name-on-two-gpus": (CLEAN.replace("[0]", "all") + "    names: {a: 1g}\n", "c.yaml:8: the name 'a' would be on"),
    "more-names-than-slices": (CLEAN + "    names: {a: 2g}\n", "c.yaml:8: more names than slices"),
    "name-with-mig-off": (
        CLEAN.split("    mig-e")[0] + "    mig-enabled: no\n    names: {a: 1g}\n",
        "c.yaml:6: more na",
    ),
    "label": (CLEAN.replace("small", "smal"), "unknown label 'small'; did you mean 'smal'?"),
    "fraction": (CLEAN.replace("7", "6.5"), "c.yaml:7: a count must be"),
    "negative": (CLEAN.replace("7", "-1"), "c.yaml:7: a count must be"),
    "huge": (CLEAN.replace("7", "9" * 5000), "c.yaml:7: a count must be"),
    "filter": (CLEAN + "    device-filter: A100\n", "c.yaml:8: 'A100' is not a device filter"),
    "device": (CLEAN.replace("[0]", "al"), "c.yaml:4: 'al' is not a device; did you mean 'all'?"),
    "backwards": (CLEAN.replace("[0]", "3-1"), "c.yaml:4: '3-1' is not a device"),
    "profile": (CLEAN.replace("1g.5gb", "1g5gb"), "c.yaml:7: '1g5gb' is not a profile; did you mean '1g.5gb'?"),
    "tab": (CLEAN.replace("    mig-enabled", "\tmig-enabled"), "c.yaml:5: a tab"),
    "no-label-level": (CLEAN.replace("  small:\n", ""), "c.yaml:3: a level is missing"),
    "no-devices-level": (CLEAN.replace("      1g", "    1g"), "c.yaml:7: a level is missing"),
    "no-layout": (CLEAN.split("    mig-devices")[0], "c.yaml:4: 'mig-devices' is required"),
    "off-with-layout": (CLEAN.replace("true", "false"), "c.yaml:7: 'mig-devices' lists instances"),
    "version": (CLEAN.replace("v1", "v2"), "c.yaml:1: unknown version 'v2'"),
    "in-a-configmap": (SPELLINGS["configmap"].replace("true", "ture"), "c.yaml:9: 'mig-enabled' must be true or false"),
    "other-model": (CLEAN.replace("1g.5gb: 7", "2g.20gb: 1"), "there is no profile 2g.20gb; use 2g.10gb"),
    "deep": ("a: " + "[" * 40 + "]" * 40, "c.yaml:1: nested more than 32 deep"),
    "second-document": (CLEAN + "---\nmig-config: {b: []}\n", "c.yaml:9: unknown key 'mig-config'"),
    "key-in-a-configmap": (SPELLINGS["configmap"].replace("mig-configs", "mig-config"), "c.yaml:6: unknown key"),
    "anchored-label-outside": (CLEAN + "big: &big []\n", "c.yaml:8: unknown key 'big'"),
    "vendor-first": (CLEAN + "    device-filter: 0x10DE20B0\n", "did you mean '0x20B010DE'?"),
    "label-spelling": (CLEAN.replace("1g.5gb", "1g.5gb_me"), "did you mean '1g.5gb+me'?"),
    "self-reference": ("a: &a [*a]", "c.yaml:1: no anchor 'a'"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake_is_refused_with_file_line_and_cause(name):
    text, message = MISTAKES[name]
    with pytest.raises(BadInput) as caught:
        planned(text)
    assert message in str(caught.value)


def test_all_mistakes_come_at_once():
    with pytest.raises(BadInput) as caught:
        planned(CLEAN.replace("[0]", "[x]").replace("true", "2").replace("7", "-7"))
    assert [line.split(": ")[0] for line in str(caught.value).split("\n")] == ["c.yaml:4", "c.yaml:5", "c.yaml:7"]


def test_a_label_may_be_repeated_in_another_file():
    known = config.parse([("a.yaml", CLEAN.encode()), ("b.yaml", CLEAN.encode())])
    assert known["small"][0].origin == "a.yaml:4"


def test_an_id_means_what_each_card_says(node):
    bench = node("a100-40gb,h200,a30")
    text = CLEAN.replace("[0]", "all").replace("1g.5gb: 7", "14@2: 1")
    bench.ok("apply", "-f", "-", stdin=text)
    assert [*map(bench.placements, range(3))] == [{2: "2g.10gb"}, {2: "2g.35gb"}, {2: "1g.6gb"}]
    rows = [line.split()[:2] for line in bench.ok("list", "profiles").out.split("\n")]
    assert all(row in rows for row in (["profile", "id"], ["2g.10gb", "14"], ["1g.6gb", "14"]))


def test_ids_have_fingerprints_of_their_own():
    texts = [CLEAN.replace("1g.5gb: 7", each) for each in ("19: 1", "14: 1", "19@0: 1", "1g.5gb: 1")]
    assert len({labels.find("small", config.parse([("c", text.encode())])).fingerprint for text in texts}) == 4


def test_a_filter_that_can_never_match_spoils_only_its_own_label(node):
    bench = node()
    spoilt = "  old:\n  - {device-filter: [A100-SXM4-40GB], devices: all, mig-enabled: false}\n"
    file = bench.write("/etc/migd/config.yaml", CLEAN + spoilt)
    fault = "config.yaml:9: 'A100-SXM4-40GB' is not a device filter"
    for command in (["apply", "-c", "small"], ["plan", "-c", "all-1g"], ["assert", "-a", "-c", "small"]):
        assert fault in bench.ok(*command).err
    bench.changes()
    for command in (
        ["apply", "-c", "old"],
        ["switch", "old"],
        ["assert", "-a", "-c", "old"],
        ["check", file, "-c", "old"],
    ):
        refused = bench.migd(*command)
        assert (refused.code, fault in refused.err, bench.changes()) == (2, True, [])
    fits = {each["label"]: each["fits"] for each in bench.ok("list", "--json").json["labels"]}
    assert (fits["small"], fits["old"]) == (True, False)
    assert not config.parse([("c", file.read_bytes())])["old"][0].selects(catalogue.imagine("a100-40gb")[0])


def test_check_warns_of_such_a_filter_unless_its_label_is_the_only_one():
    def check(text):
        return subprocess.run([sys.executable, "-m", "migd", "check", "-"], input=text, capture_output=True, text=True)

    only = CLEAN + "    device-filter: A100\n"
    among_others = check(only + "  other: [{devices: all, mig-enabled: false}]\n")
    assert (check(only).returncode, among_others.returncode) == (2, 0)
    assert "warning: <stdin>:8: 'A100' is not a device filter" in among_others.stderr


def bomb(first, later):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {later.replace('*', f'*a{n}')}\n" for n in range(25))


HOSTILE = {
    "large": (lambda: "#" * (4 * 2**20 + 1), "larger than 4 MiB"),
    "aliases": (lambda: bomb("[x, x]", "[*, *, *, *, *]"), "too large"),
    "merges": (lambda: bomb("{x: y}", "{<<: [*, *, *, *, *]}"), "too large"),
    "long-aliases": (lambda: f"a: &a {'x' * 2**20}\nb: [{'*a,' * 1000}]", "too large"),
    "deep": (lambda: "[" * 2**21, "nested more than"),
    "wide": (lambda: "[" + "[]," * 1_300_000 + "]", "too large"),
    "many-words": (lambda: "[" + "xy," * 1_300_000 + "]", "too large"),
}


@pytest.mark.parametrize("name", sampled(HOSTILE, "large", "aliases", "deep"))
def test_hostile_file_is_refused_within_256_mb(name, tmp_path):
    make, message = HOSTILE[name]
    (tmp_path / "c.yaml").write_text(make())
    command = [
        "sh",
        "-c",
        'ulimit -v 262144; exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "migd",
        "check",
        tmp_path / "c.yaml",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    "line",
    [
        b"MIGD_SELECTED_CONFIG=a#b",
        b'MIGD_SELECTED_CONFIG="a#b"  # why\r\n',
        b"\xef\xbb\xbf  export migd_selected_config = 'a#b'\n\n",
        b"# caf\xe9\nMIGD_SELECTED_CONFIG=a#b # why",
        b"MIG_PARTED_SELECTED_CONFIG=a#b",
        "MIGD_SELECTED_CONFIG=a#b\r\n".encode("utf-16"),
    ],
)
def test_conf_as_people_type_it(line):
    found = conf.parse(line, "f", {})
    assert (found.selected_config, found.problems) == ("a#b", ())


SAVED_AS = {
    "windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "old-mac": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "latin-1": lambda text: f"# caf\xe9\n{text}".replace(" ", "\xa0").encode("latin-1"),
    "pasted": lambda text: text.replace(" ", "\xa0").replace("\n", "\n\u200b").encode(),
    "ragged": lambda text: text.replace("\n", "  \n\n").rstrip().encode(),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_file_reads_the_same_however_it_was_saved(name):
    save, hooks = SAVED_AS[name], PARSERS["hooks"][0]
    assert planned(save(CLEAN)) == ({0: SEVEN}, "")
    assert hooks_format.parse("h", save(hooks)) == hooks_format.parse("h", hooks.encode())
    data = save('MIGD_STOP_UNITS="a b"\nMIGD_SELECTED_CONFIG=old\n')
    for label, each in {"old": data, "new": conf.assign(data, "f", "selected_config", "new")}.items():
        found = conf.parse(each, "f", {})
        assert (found.selected_config, found.stop_units, found.problems) == (label, ("a.service", "b.service"), ())


def test_conf_mistakes_all_come_with_their_lines():
    text = b"MIGD_SELECTD_CONFIG=a\nhello\nMIGD_SLURM=perhaps\nMIGD_CDI=no\nMIGD_CDI=no\nMIGD_HOOKS_FILE='x\n"
    problems = conf.parse(text, "f", {}).problems
    assert sorted(each.split(":")[1] for each in problems) == ["1", "2", "3", "5", "6"]
    assert "did you mean 'MIGD_SELECTED_CONFIG'?" in problems[0]


def test_rank_of_file_alias_and_environment():
    text = b"MIGD_SELECTED_CONFIG=file\nMIG_PARTED_SELECTED_CONFIG=file-alias\n"
    alias = {"MIG_PARTED_SELECTED_CONFIG": "alias"}
    environments = [{}, alias, alias | {"MIGD_SELECTED_CONFIG": "own"}]
    assert [conf.parse(text, "f", each).selected_config for each in environments] == ["file", "alias", "own"]


@pytest.mark.parametrize("label", ["plain", "two words", "it's", 'say "x"', "$(touch x)", "a #b", "a\\b", "größe"])
def test_a_saved_label_reads_back_the_same(label):
    text = conf.assign(b"# kept\nexport MIGD_SELECTED_CONFIG=old # why\nMIGD_CDI=no\n", "f", "selected_config", label)
    assert conf.parse(text, "f", {}).selected_config == label
    assert text.startswith(b"# kept\nexport ") and text.endswith(b"  # why\nMIGD_CDI=no\n")


PARSERS = {
    "config": (SPELLINGS["anchors"] + SPELLINGS["configmap"].join(["---\n", ""]).replace("small", "b"), planned),
    "hooks": (
        "version: v1\nhooks:\n  apply-start:\n  - {command: /bin/x, args: [a, 1], envs: {A: b}, workdir: /}\n",
        lambda data: hooks_format.parse("h", data),
    ),
    "checkpoint": (
        '{"Version": "v1", "MigState": {"Devices": [{"UUID": "", "MigMode": 1, "GpuInstances": [{"ProfileID": 1, '
        '"Placement": {"Start": 4, "Size": 2}, "ComputeInstances": [{"ProfileID": 1, "EngProfileID": 0}]}]}]}}',
        lambda data: saved_layouts.select(checkpoint.parse("c", data), catalogue.imagine("a100-40gb"), "c", True),
    ),
    "conf": (
        'export MIGD_SELECTED_CONFIG="a b" # c\nMIGD_STOP_UNITS=a b\n',
        lambda data: conf.parse(data, "f", {}),
    ),
    "needs": ("a=10gb*3 b=50%", lambda data: suggest.parse(data.decode("latin-1").split())),
}
PIECES = [
    *(bytes([byte]) for byte in b"[]{}:,-*&!|>'\"#%\\\t\n 019\0\xff\x85"),
    *b"<<: null ~ --- !!set !!python/object: \\ud800 \\U99999999 1e999 -1 [] {} true \xc2\xb2 \xef\xbf\xbe".split(),
]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", PARSERS)
def test_parsers_raise_only_their_own_errors(kind):
    sample, parse = PARSERS[kind]
    rng, accepted = random.Random(kind), 0
    for _ in range(3000):
        data = bytearray(sample.encode())
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 6])] = rng.choice(PIECES)
        try:
            parse(bytes(data))
            accepted += 1
        except BadInput as error:
            assert str(error)  # noqa: PT017
    assert accepted
