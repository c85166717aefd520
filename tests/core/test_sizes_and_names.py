"""One grammar for sizes, profiles, counts, GPUs and models: whatever migd prints can be typed back."""

import random
import shlex
import time
from collections import Counter
from contextlib import suppress

import pytest

from migd.cli import arguments, output
from migd.consumers.slurm.gres import type_of
from migd.core import catalogue, sizes, suggest
from migd.core.errors import BadInput
from migd.core.model import devices, name_gpus, summarise
from migd.core.placement import place
from migd.core.profiles import parse_name
from migd.core.slices import name_fault
from migd.edit.set import parse_set_request
from migd.formats import config as configs
from tests.support.harness import config, entry

MIG_MODELS = [model for model in catalogue.models().values() if model.profiles]


def wished(*words):
    options = arguments.parse(["set", *words])
    return parse_set_request(options.devices, options.profiles)


def counted(wish):
    return Counter(str(kind) if start is None else f"{kind}@{start}" for kind, start in wish.profiles)


def random_layout(rng, profiles):
    wanted = {}
    for profile in rng.choices(profiles, k=rng.randint(0, 8)):
        trial = wanted | {profile: (*wanted.get(profile, ()), rng.choice(profile.computes).slices)}
        wanted = trial if place(trial, profiles) else wanted
    return devices(place(wanted, profiles) or ())


@pytest.mark.parametrize("model", MIG_MODELS, ids=lambda model: model.key)
def test_each_layout_that_migd_prints_is_taken_back_as_the_same(model):
    rng = random.Random(f"layouts {model.key}")
    for _ in range(10):
        layout, indexes = random_layout(rng, model.profiles), rng.sample(range(8), rng.randint(1, 8))
        printed = summarise(layout)
        for words in ([printed], printed.split()):
            wish = wished(name_gpus(indexes), *words)
            assert counted(wish) == layout, printed
            assert [index for span in wish.devices for index in span] == sorted(indexes)
        as_slurm = [f"gpu:{type_of(model.name, name, short=False)}:{count}" for name, count in layout.items()]
        assert counted(wished("0", ",".join(as_slurm) or "on")) == layout, as_slurm


@pytest.mark.parametrize("model", MIG_MODELS, ids=lambda model: model.key)
def test_each_size_and_profile_that_migd_prints_is_taken_back_as_the_same(model):
    for profile in model.profiles:
        named = sizes.named_gb(profile.name)
        for printed in (output.gib(profile.memory_mib), sizes.real_size(profile.memory_mib), f"{named}gb"):
            (grant,), _ = suggest.best(suggest.parse([printed]), model.profiles)
            assert grant.gb == named, printed
        (grant,), _ = suggest.best(suggest.parse([f"1 x {profile.name}"]), model.profiles)
        assert grant.profile == profile


@pytest.mark.parametrize("seed", range(5))
def test_each_model_that_migd_prints_is_taken_back_as_the_same(seed):
    rng = random.Random(seed)
    for model in catalogue.models().values():
        name = rng.choice([model.key, model.name, model.name.replace(" ", "-"), type_of(model.name, None, False)])
        count = rng.randint(1, 8)
        assert catalogue.parse_models(model.name) == catalogue.parse_models(model.key) == [model]
        spec = rng.choice([f"{count}x{name}", f"{count} x {name}", f"{name}*{count}", f"gpu:{name}:{count}"])
        assert catalogue.parse_models(spec) == [model] * count, spec


@pytest.mark.parametrize(
    ("typed", "key"),
    [
        ("h200-nvl", "h200"),
        ("h100-sxm", "h100-80gb"),
        ("H100 PCIe 80 GB", "h100-pcie"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb"),
        ("A100-PCIE-40GB", "a100-40gb"),
        ("a100_80g", "a100-80gb"),
        ("NVIDIA A800-SXM4-80GB", "a100-80gb"),
        ("NVIDIA H800 PCIe", "h100-pcie"),
        ("NVIDIA GH200 120GB", "gh200-96gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000"),
        ("rtx6000d", "rtx-6000d"),
    ],
)
def test_a_model_may_be_named_as_people_name_it(typed, key):
    assert [model.key for model in catalogue.parse_models(typed)] == [key]


@pytest.mark.parametrize("typed", ["a10", "a40", "l40", "h2000", "b100", "rtx-6000", "rtx-pro-4000", "a100-20gb", ""])
def test_no_hint_names_a_different_card(typed):
    with pytest.raises(BadInput, match="unknown GPU model") as refusal:
        catalogue.parse_models(typed)
    assert "did you mean" not in str(refusal.value)


def test_a_name_of_several_models_is_refused_with_their_names():
    with pytest.raises(BadInput, match=r"did you mean 'a800-40gb' or 'a800-80gb'\?"):
        catalogue.parse_models("a800")


@pytest.mark.parametrize(
    "typed", ["10gb", "10GiB", "10G", "10Gi", "10240M", "10240MiB", "10 GB", "10.0g", "10485760Ki"]
)
def test_the_spellings_of_a_size(typed):
    assert sizes.parse_size(typed) == 10


@pytest.mark.parametrize("typed", ["10", "gb", "-1gb", "1g.10gb", "10gbs", "1e3gb", ""])
def test_what_is_no_size(typed):
    assert sizes.parse_size(typed) is None


def test_3g_keeps_each_of_its_meanings():
    assert sizes.parse_size_or_profile("3G") == 3
    assert sizes.parse_size_or_profile("mig-3g") == parse_name("3g")
    assert counted(wished("0", "3G")) == {"3g": 1}
    assert name_fault("3G") == ""


def test_a_shortfall_is_told_only_if_it_is_over_5_percent():
    assert sizes.shortfall(5, "1g.5gb", 4864) == ""
    assert sizes.shortfall(5, "1g.5gb", 4863) == "1g.5gb really has 4.7 GiB, less than the 5 GiB asked for"


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("mig-1g.10gb", "1g.10gb"),
        ("nvidia.com/mig-1g.24gb.gfx", "1g.24gb+gfx"),
        ("1g.24gb.me.all", "1g.24gb+me.all"),
        ("nvidia.com/mig-1g.24gb-me", "1g.24gb-me"),
        ("a100_1c.3g.20gb", "1c.3g.20gb"),
        ("NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "1g.5gb"),
    ],
)
def test_a_config_takes_a_profile_as_a_scheduler_shows_it(typed, name):
    def read(profile):
        return configs.parse([("c", config(a=[entry("all", {profile: 1}) | {"names": {"n": profile}}]).encode())])

    assert read(typed) == read(name)


def test_a_mistyped_name_of_a_slice_is_no_profile():
    assert parse_name("chta_1g") is None


@pytest.mark.parametrize(
    ("typed", "counts"),
    [
        ("'1g.10gb*7'", {"1g.10gb": 7}),
        ("7x1g.10gb", {"1g.10gb": 7}),
        ("1g.10gb x 7", {"1g.10gb": 7}),
        ("1g.10gb=7", {"1g.10gb": 7}),
        ("'19*3' 2x14", {"19": 3, "14": 2}),
        ("9 19, 19", {"9": 1, "19": 2}),
        ("MIG 3g.40gb MIG 3g.40gb", {"3g.40gb": 2}),
        ("1g.24gb+gfx x 2 + 1g.24gb+me", {"1g.24gb+gfx": 2, "1g.24gb+me": 1}),
        ("'1g.10gb + me'", {"1g.10gb+me": 1}),
        ("nvidia.com/mig-1g.10gb: 4", {"1g.10gb": 4}),
        ("9:4 1g.10gb : 0", {"9@4": 1, "1g.10gb@0": 1}),
        ("enabled", {}),
    ],
)
def test_set_takes_counts_and_separate_words(typed, counts):
    assert counted(wished("0", *shlex.split(typed))) == counts


@pytest.mark.parametrize("typed", ["off", "Disabled", "MIG off"])
def test_the_words_for_off(typed):
    assert wished("0", *typed.split()).profiles is None


@pytest.mark.parametrize(
    ("line", "wait", "gpus", "profiles"),
    [
        ("--wait 0 9,9", None, "0", "9,9"),
        ("--wait 1 off", None, "1", "off"),
        ("--wait 0 3g 3g", None, "0", "3g 3g"),
        ("--wait 0 2 x 3g", None, "0", "2 x 3g"),
        ("--wait 0,1 9 9", None, "0,1", "9 9"),
        ("--wait all 9", None, "all", "9"),
        ("0 --wait 19", None, "0", "19"),
        ("0, 5 19 --wait", None, "0, 5", "19"),
        ("--wait=0 1 9,9", 0, "1", "9,9"),
        ("--wait 5m 0 9 9", 300, "0", "9 9"),
        ("--wait 60 0 9 9", 60, "0", "9 9"),
        ("0 9 9 --wait 5", 5, "0", "9 9"),
    ],
)
def test_set_tells_a_time_from_a_gpu(line, wait, gpus, profiles):
    options = arguments.parse(["set", *line.split()])
    assert (options.devices, options.profiles) == (gpus, profiles)
    assert (options.wait, options.wait_is_default) == ((3600, True) if wait is None else (wait, False))


@pytest.mark.parametrize("rest", ["5 14 19", "1 9,9", "9 9"])
def test_set_does_not_guess_where_both_readings_would_change_a_gpu(capsys, rest):
    with pytest.raises(SystemExit):
        arguments.parse(["set", "--wait", "0", *rest.split()])
    assert f"`migd set --wait=0 {rest}` or `migd set 0 {rest} --wait`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "wait", "is_default", "limit"),
    [
        ("10G", None, False, None),
        ("--wait 10G", 3600, True, None),
        ("--wait=3 --wait --wait 10G", 3600, True, None),
        ("10G --wait", 3600, True, None),
        ("--wait 1h 10G", 3600, False, None),
        ("--wait 10G --time 2h", 3600, True, 7200),
        ("--time 90 --wait 5m 10G", 300, False, 90),
    ],
)
def test_run_tells_its_two_times_from_its_size(line, wait, is_default, limit):
    options = arguments.parse(["run", *line.split(), "--", "sleep", "--wait", "1"])
    assert (options.slice, options.program) == ("10G", ["sleep", "--wait", "1"])
    assert (options.wait, options.wait_is_default, options.time) == (wait, is_default, limit)


@pytest.mark.parametrize("piece", [" ", "1", "x", "1x", "nvidia_", "a100", "+", ",", ":", "=", "*max", "1g "])
def test_a_very_long_word_is_dealt_with_quickly(piece):
    text, began = piece * (130_000 // len(piece)) + "!", time.process_time()
    assert sizes.parse_size_or_profile(text) is None
    for read in (catalogue.parse_models, lambda text: suggest.parse([text]), lambda text: parse_set_request("0", text)):
        with suppress(BadInput):
            read(text)
    assert time.process_time() - began < 2


def test_a_gres_is_taken_as_scontrol_shows_it():
    assert counted(wished("0", "Gres=gpu:1g.10gb:4(S:0,1),gpu:3g.40gb:1(S:0-1)")) == {"1g.10gb": 4, "3g.40gb": 1}
    assert [model.key for model in catalogue.parse_models("Gres=gpu:h200:2(S:0-1)")] == ["h200"] * 2


def test_a_config_takes_gpus_and_a_layout_as_migd_prints_them(node):
    bench = node("2xa100-40gb")
    assert bench.apply(entry("GPUs 0, 1", "2 x 1g.5gb + 1 x 3g.20gb")).code == 0
    assert bench.layout() == [{"1g.5gb": 2, "3g.20gb": 1}] * 2


@pytest.mark.parametrize("typed", ["1g.5gb", "1g.5gb:7", "2 x 1g.5gb + 3g.20gb"])
def test_a_config_takes_no_profile_without_its_count(node, typed):
    done = node().apply(entry("all", typed))
    assert done.code == 2 and "must map profiles to counts" in done.said


def test_set_sends_a_label_to_switch():
    with pytest.raises(BadInput, match=r"migd switch all-1g\.10gb"):
        wished("0", "all-1g.10gb")
