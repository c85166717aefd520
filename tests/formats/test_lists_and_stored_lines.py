"""`KEY+=`, patterns of units, and what the stored lines make of a conf with a mistake."""

import pytest

from migd.core.ranking import Line, Source, combine
from migd.core.settings import Settings, is_pattern, unit_names
from migd.formats import conf

HOUR = 3600


def sources(*texts):
    """The conf and its drop-ins. None is a file that cannot be read."""
    return [
        Source(f"f{rank}", problems=("lost",), is_lost=True)
        if text is None
        else conf.read_file(f"f{rank}", text.encode(), is_drop_in=rank > 0)
        for rank, text in enumerate(texts)
    ]


def after(good, bad):
    stored = None if good is None else [line for source in sources(*good) for line in source.lines]
    found = combine(sources(*bad), stored)
    assert found.problems
    return found


def services(names):
    return tuple(f"{name}.service" for name in names)


@pytest.mark.parametrize(
    ("texts", "wanted"),
    [
        (["MIGD_STOP_UNITS+=a"], (*Settings.stop_units, "a.service")),
        (["MIGD_STOP_UNITS=a\nMIGD_STOP_UNITS+=b\nexport migd_stop_units += 'c, a' # why"], services("abc")),
        (["MIGD_STOP_UNITS=a", "MIGD_STOP_UNITS+=b", "MIGD_STOP_UNITS+=c"], services("abc")),
        (["MIGD_STOP_UNITS+=a", "MIGD_STOP_UNITS=b"], services("b")),
        (["MIGD_STOP_UNITS=", "MIGD_STOP_UNITS+=b"], services("b")),
        (["MIGD_STOP_UNITS+="], Settings.stop_units),
    ],
)
def test_plus_adds_to_the_default_or_to_earlier_lines(texts, wanted):
    found = combine(sources(*texts))
    assert found.problems == ()
    assert found.stop_units == wanted


def test_plus_adds_to_the_ignored_gpus():
    assert combine(sources("MIGD_IGNORE_GPUS=0", "MIGD_IGNORE_GPUS+=2")).ignore_gpus == (range(1), range(2, 3))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("MIGD_POOL_MAX_TIME+=1h", "f0:1: MIGD_POOL_MAX_TIME is not a list"),
        ("MIGD_STOP_UNITS+=a\nMIGD_STOP_UNITS=b", "f0:2: MIGD_STOP_UNITS is given twice"),
        ("MIGD_STOP_UNITS+=a/*", "f0:1: MIGD_STOP_UNITS must be unit names or patterns"),
    ],
)
def test_a_bad_addition_is_named(text, said):
    assert said in combine(sources(text)).problems[0]


def test_a_pattern_is_kept_as_it_is_written_and_a_name_gets_its_suffix():
    names = unit_names("vllm@*, gpu-[!0-3].service job? *.timer plain")
    assert names == ("vllm@*", "gpu-[!0-3].service", "job?", "*.timer", "plain.service")
    assert [*map(is_pattern, names)] == [True, True, True, True, False]


LIMIT = "MIGD_POOL_MAX_TIME"
RANKED = [f"{LIMIT}=9h", f"{LIMIT}=2h"]


@pytest.mark.parametrize(
    ("good", "bad", "hours"),
    [
        pytest.param([f"{LIMIT}=2h"], [f"{LIMIT}=3hours"], 2, id="a bad value"),
        pytest.param([f"{LIMIT}=2h"], ["MIGD_CDI=perhaps"], 2, id="its line is gone"),
        pytest.param([f"{LIMIT}=2h"], [f"{LIMIT}=3h\nnonsense"], 3, id="its new line counts"),
        pytest.param([f"{LIMIT}=2h"], ["nonsense\n" * 99 + f"{LIMIT}=3h"], 3, id="after many mistakes too"),
        pytest.param([f"{LIMIT}=2h"], [f"{LIMIT}=\nnonsense"], 0, id="an empty value counts"),
        pytest.param([f"{LIMIT}=2h"], [f"{LIMIT}=0\n{LIMIT}=2h"], 2, id="given twice"),
        pytest.param(RANKED, [RANKED[0], f"{LIMIT}='3h"], 2, id="a bad line over a good one"),
        pytest.param(RANKED, [RANKED[0], "\0\0\0"], 2, id="a garbled file over a good one"),
        pytest.param(RANKED, [RANKED[0], None], 2, id="a lost file over a good one"),
        pytest.param(RANKED, [RANKED[0], "", f"{LIMIT}=3hours"], 2, id="renamed and mistyped"),
        pytest.param(RANKED, [None, f"{LIMIT}=3h"], 3, id="a good file over a lost one"),
        pytest.param(RANKED[:1], [f"{LIMIT}=3h", None], 3, id="a lost file that never had it"),
    ],
)
def test_each_line_that_can_be_read_counts_and_every_other_setting_is_kept(good, bad, hours):
    found = after(good, bad)
    assert found.pool_max_time == hours * HOUR
    assert "pool_max_time" not in found.unknown


@pytest.mark.parametrize(
    ("bad", "wanted"),
    [
        (["MIGD_STOP_UNITS=x", None], "xb"),
        (["MIGD_STOP_UNITS=x", "MIGD_STOP_UNITS+=b/"], "xb"),
        (["MIGD_STOP_UNITS=x", "MIGD_STOP_UNITS+=b", "MIGD_STOP_UNITS+=c/"], "xb"),
        (["MIGD_STOP_UNITS=x/", "MIGD_STOP_UNITS+=b c"], "abc"),
    ],
)
def test_a_list_keeps_the_part_that_cannot_be_read(bad, wanted):
    assert after(["MIGD_STOP_UNITS=a", "MIGD_STOP_UNITS+=b"], bad).stop_units == services(wanted)


@pytest.mark.parametrize(
    ("good", "bad", "is_unknown"),
    [
        (None, [f"{LIMIT}=3hours"], True),
        (None, ["MIGD_POOL_MAXTIME=3h"], True),
        (None, [f"{LIMIT} 3h"], True),
        (None, [f"{LIMIT}=3h", None], True),
        (None, [None, f"{LIMIT}=3h"], False),
        (None, ["MIGD_SLRUM=yes"], False),
        ([""], [f"{LIMIT}=3hours"], True),
        ([""], ["", None], False),
    ],
)
def test_a_setting_is_unknown_if_it_cannot_be_read_and_is_not_stored(good, bad, is_unknown):
    assert ("pool_max_time" in after(good, bad).unknown) == is_unknown


def test_a_mistyped_variable_keeps_its_stored_value_and_one_that_is_gone_does_not():
    stored = conf.read_environment({LIMIT: "2h", "MIGD_CDI": "no"}).lines
    found = combine([*sources(f"{LIMIT}=9h"), conf.read_environment({LIMIT: "3hours"})], stored)
    assert found.pool_max_time == 2 * HOUR
    assert found.cdi


def test_stored_lines_that_this_release_cannot_read_are_passed_over():
    stored = [Line("MIGD_LATER", "1", "f0:1", "f0"), Line(LIMIT, "a while", "f0:2", "f0")]
    assert combine(sources(None), stored).pool_max_time == 0


def test_an_empty_key_does_not_undo_mig_parteds_in_the_same_file():
    assert combine(sources("MIG_PARTED_SELECTED_CONFIG=a\nMIGD_SELECTED_CONFIG=")).selected_config == "a"


@pytest.mark.parametrize(("value", "warns"), [("30", True), ("30s", False), ("600", False), ("0", False)])
def test_a_sites_limit_under_a_minute_with_no_unit_gets_a_warning(value, warns):
    assert bool(conf.parse(f"MIGD_POOL_MAX_TIME={value}".encode(), "f").warnings) == warns
