"""Named layouts, read from mig-parted's v1 format."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

from migd.core.entries import BadFilter, Device, Entry, Labels, Pin, parse_devices, spell_out
from migd.core.errors import BadInput, nearest, quote, refuse
from migd.core.profiles import Name, ProfileId, ProfileKind, most_at_one_pin, name_advice, parse_kind, parse_pinned
from migd.core.sizes import plain, split_count
from migd.core.slices import SliceName, name_fault, repeated_names
from migd.formats import unwrap
from migd.formats.text import decode, leftover_in_value, plain_spaces
from migd.formats.yamltree import Items, Map, Null, Reader, Scalar, YamlNode, show, word

MOST_COUNT = 64  # far beyond any GPU, so that a layout which merely does not fit is told why
BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)

_TOP_KEYS = ("version", "mig-configs")
_ENTRY_KEYS = ("devices", "device-filter", "mig-enabled", "mig-devices", "names", "pool")
_COUNT = re.compile(r"\+?([0-9]{1,4})(?:\.0+)?")  # tools that have only one kind of number write 7.0
_FILTER = re.compile(r"(?:0x)?([0-9a-f]{8})(?:\s*:\s*(?:0x)?([0-9a-f]{8}))?")

_NVIDIA = 0x10DE
_MOST_BAD_FILTERS = 8  # of one entry; more would only be noise

ProfileCounts = tuple[tuple[ProfileKind, int], ...]
Filters = tuple[tuple[int, int | None], ...]


def parse(files: Sequence[tuple[str, bytes]]) -> Labels:
    """The labels of all these files, or every mistake in them."""
    labels: Labels = {}
    origins: dict[str, str] = {}
    meaning_of_first = cache(lambda label: _meaning(labels[label]))  # a long label may be repeated many times
    problems: list[str] = []
    for name, data in files:
        reader = _ConfigReader(name)
        try:
            for key, entries in reader.labels(decode(name, data)):
                label = key.text.strip()
                if label not in labels:
                    labels[label], origins[label] = entries, reader.at(key)
                elif _meaning(entries) != meaning_of_first(label):
                    twice = f"label {quote(label)} is given twice, with different entries; first at {origins[label]}"
                    reader.problem(key, twice)
            problems += sorted(reader.problems, key=lambda text: int(text[len(name) + 1 :].split(":")[0]))
        except BadInput as error:
            problems += str(error).split("\n")
    refuse(problems)
    return labels


def _meaning(entries: Sequence[Entry]) -> list[str]:
    return [*map(spell_out, entries)]


def _certain_names(entries: Sequence[Entry]) -> Iterator[tuple[int, SliceName]]:
    """The names on each GPU, as far as the file alone tells them. The rest is checked once the GPUs are known."""
    winners: dict[int, Entry] = {}
    for entry in entries if any(entry.slice_names for entry in entries) else ():
        spans = [device for device in entry.devices or () if isinstance(device, range)]
        if entry.filters or entry.bad_filters or len(spans) != len(entry.devices or [None]):
            winners.clear()  # it may override any entry before it
        else:
            winners |= {index: entry for span in spans for index in span[:MOST_COUNT] if index < MOST_COUNT}
    for index, entry in winners.items():
        yield from ((index, named.on_gpu(index)) for named in entry.slice_names[:MOST_COUNT])


def _leftover(node: YamlNode) -> str:
    return leftover_in_value(node.text) if isinstance(node, Scalar) else ""


class _ConfigReader(Reader):
    def problem(self, node: YamlNode, text: str) -> None:
        """That `${COUNT}` is no number is true, but what its author needs to hear is that it was never rendered."""
        super().problem(node, _leftover(node) or text)

    def labels(self, text: str) -> Iterator[tuple[Scalar, tuple[Entry, ...]]]:
        for config in unwrap.configs(self, plain_spaces(text)):
            # A key that only holds anchors that are used later is not a mistake.
            own = [p for p in config.pairs if word(p[0]) in _TOP_KEYS or not self._is_template(*p)]
            fields = self.fields(Map(config.line, own), _TOP_KEYS)
            self.check_version(fields.get("version"))
            body = fields["mig-configs"]
            if isinstance(body, Map) and not self._is_entry(body):
                yield from ((key, self._entries(key, value)) for key, value in body.pairs)
            elif not isinstance(body, Null):
                self.problem(body, "a level is missing: 'mig-configs' holds labels, and each label a list of entries")

    def _is_template(self, key: Scalar, value: YamlNode) -> bool:
        inside = [node for _, node in value.pairs] if isinstance(value, Map) else []
        inside += value.items if isinstance(value, Items) else []
        return not self.aliased.isdisjoint([value, *inside]) or word(key).startswith(("x-", "."))

    @staticmethod
    def _is_entry(node: Map) -> bool:
        return isinstance(node.get("mig-enabled"), Scalar)

    def _entries(self, label: Scalar, node: YamlNode) -> tuple[Entry, ...]:
        self.check_encoding(label)
        if not label.text.strip() or not label.text.strip().isprintable():
            self.problem(label, f"label {quote(label.text)} must be one line of printable text")
        if not isinstance(node, Items) or not node.items:
            wanted = f"label {quote(label.text)} must hold a list of entries, each starting '- devices:'"
            self.problem(node if _leftover(node) else label, wanted)
            return ()
        for item in node.items:
            if not isinstance(item, Map):
                self.problem(item, f"an entry must be a mapping with 'devices' and 'mig-enabled', not {show(item)}")
        entries = tuple(self._entry(item) for item in node.items if isinstance(item, Map))
        self.problems += repeated_names(_certain_names(entries))
        return entries

    def _entry(self, node: Map) -> Entry:
        before = len(self.problems)
        stray = [key for key, _ in node.pairs if parse_kind(key.text)]
        for key in stray:
            self.problem(key, f"a level is missing: indent {quote(key.text)} under 'mig-devices'")
        own = Map(node.line, [pair for pair in node.pairs if not parse_kind(pair[0].text)])
        fields = self.fields(own, _ENTRY_KEYS, required=("devices", "mig-enabled"))
        well_keyed = len(self.problems) == before

        enabled = None
        if (mode := fields.get("mig-enabled")) and (enabled := BOOLEANS.get(word(mode))) is None:
            guess = nearest(word(mode), ["true", "false"])
            self.problem(mode, f"'mig-enabled' must be true or false, not {show(mode)}{guess}")
        pool: bool | None = False
        if (pooling := fields.get("pool")) and (pool := BOOLEANS.get(word(pooling))) is None:
            self.problem(pooling, f"'pool' must be true or false, not {show(pooling)}")
        if pooling and pool and enabled is False:
            self.problem(pooling, "a pool needs 'mig-enabled: true'")
        layout = fields.get("mig-devices")
        counts, pins = self._counts(layout) if layout and not isinstance(layout, Null) else (None, ())
        if enabled and counts is None and well_keyed and pool is False:
            self.problem(layout or node, "'mig-devices' is required when MIG is on; {} means no instances")
        if enabled is False and layout and counts:
            self.problem(layout, "'mig-devices' lists instances, but 'mig-enabled' is false")
        devices = self._devices(fields["devices"]) if "devices" in fields else ()
        filters, bad_filters = self._filters(fields["device-filter"]) if "device-filter" in fields else ((), ())
        sound = len(self.problems) == before
        named = self._names(fields["names"]) if "names" in fields else ()
        if sound:
            self._check_enough_slices(named, counts or ())
        return Entry(devices, filters, bool(enabled), counts or (), self.at(node), pins, named, bad_filters, bool(pool))

    def _counts(self, node: YamlNode) -> tuple[ProfileCounts, tuple[Pin, ...]]:
        node = _printed_counts(node) or node
        if not isinstance(node, Map):
            self.problem(node, f"'mig-devices' must map profiles to counts, as in {{1g.10gb: 7}}, not {show(node)}")
            return (), ()
        counts: dict[ProfileKind, int] = {}
        pins = []
        spellings = set()
        for key, value in node.pairs:
            name, start = parse_kind(key.text) or (None, None)
            spelling = "".join(word(key).split()).removeprefix("mig")
            if name is None:
                self.problem(key, f"{quote(key.text)} is not a profile{name_advice(key.text)}")
            elif spelling in spellings:
                self.problem(key, f"{quote(key.text)} is given twice")
            spellings.add(spelling)
            number = _COUNT.fullmatch(word(value))
            if not number or int(number[1]) > MOST_COUNT:
                self.problem(value, f"a count must be a whole number from 0 to {MOST_COUNT}, not {show(value)}")
            elif name and (count := int(number[1])):
                counts[name] = counts.get(name, 0) + count
                if start is None:
                    continue
                pins.append(Pin(name, start, count))
                if count > (most := most_at_one_pin(name)):
                    self.problem(value, f"{quote(key.text)} is one placement, so its count can be at most {most}")
        return tuple(sorted(counts.items(), key=lambda pair: str(pair[0]))), tuple(pins)

    def _names(self, node: YamlNode) -> tuple[SliceName, ...]:
        if isinstance(node, Null):
            return ()
        if not isinstance(node, Map):
            self.problem(node, f"'names' must map names to profiles, as in {{chat: 1g.10gb}}, not {show(node)}")
            return ()
        found: dict[str, SliceName] = {}
        for key, value in node.pairs:
            profile = parse_pinned(word(value))
            if fault := name_fault(key.text.strip()):
                self.problem(key, fault)
            elif word(key) in found:
                self.problem(key, f"the name {quote(key.text)} is given twice; first at {found[word(key)].origin}")
            elif not profile and parse_kind(word(value)):
                self.problem(value, f"{show(value)} is a profile id; 'names' takes a profile's name, such as 1g.10gb")
            elif not profile:
                self.problem(value, f"{show(value)} is not a profile{name_advice(word(value))}")
            else:
                found[word(key)] = SliceName(key.text.strip(), *profile, self.at(key))
        return tuple(found.values())

    def _check_enough_slices(self, named: Sequence[SliceName], counts: ProfileCounts) -> None:
        """Sizes are left out of it, since only a GPU can tell whether `3g` and `3g.40gb` are the same."""
        left: Counter[Name] = Counter()
        for profile, count in counts:
            if isinstance(profile, ProfileId):
                return  # likewise, only a GPU can tell what an id stands for
            left[profile._replace(gb=None)] += count
        for given in named:
            kind = given.profile._replace(gb=None)
            left[kind] -= 1
            if left[kind] < 0:
                lack = f"'mig-devices' has no {given.profile} left for {quote(given.name)}"
                self.problems.append(f"{given.origin}: more names than slices: {lack}")

    def _words(self, node: YamlNode) -> Iterator[tuple[YamlNode, str]]:
        """Each word of a list, or of text with commas, once."""
        seen = set()
        for item in node.items if isinstance(node, Items) else [node]:
            for part in re.finditer(r"(?:^|,)([^,]*)", word(item)):
                if (text := part[1].strip()) not in seen:
                    seen.add(text)
                    yield item, text

    def _devices(self, node: YamlNode) -> tuple[Device, ...] | None:
        devices: list[Device] = []
        everything = False
        for item, text in self._words(node):
            listed: tuple[Device, ...] = ()
            with suppress(ValueError):
                listed = parse_devices(text)
            devices += listed
            if text == "all":
                everything = True
            elif not listed:
                advice = "; use all, an index, a range such as 0-3, a PCI address or a GPU UUID"
                self.problem(item, f"{show(item)} is not a device{nearest(text, ['all']) or advice}")
        return None if everything else tuple(devices)

    def _filters(self, node: YamlNode) -> tuple[Filters, tuple[BadFilter, ...]]:
        """Those that can match a GPU, and those that never can. The second kind spoils only its own label."""
        if isinstance(node, Null) or (isinstance(node, Scalar) and not word(node)):
            return (), ()
        filters = []
        bad: list[BadFilter] = []
        for item, text in self._words(node):
            match = _FILTER.fullmatch(text)
            if match and int(match[1], 16) & 0xFFFF == _NVIDIA:
                filters.append((int(match[1], 16), int(match[2], 16) if match[2] else None))
            elif re.fullmatch(r"[0-9]{9}", text) and int(text) & 0xFFFF == _NVIDIA:
                filters.append((int(text), None))  # unquoted hex that has been through a YAML tool
            elif len(bad) == _MOST_BAD_FILTERS:
                break  # the label cannot be used, whatever follows
            else:
                bad.append(BadFilter(self.at(item), _leftover(item) or _filter_fault(show(item), text)))
        return tuple(filters), tuple(dict.fromkeys(bad))


def _filter_fault(shown: str, text: str) -> str:
    if (match := _FILTER.fullmatch(text)) and match[1].startswith("10de"):
        return f"{shown} has the vendor first; did you mean '0x{match[1][4:].upper()}10DE'?"
    if match := re.fullmatch(r"0x([0-9a-f]{4})", text):
        return f"{shown} is not a device filter, as it lacks the vendor; did you mean '0x{match[1].upper()}10DE'?"
    advice = "a PCI device id and NVIDIA's vendor id, such as 0x20B010DE or 0x20B010DE:0x134F10DE"
    return f"{shown} is not a device filter; use {advice}"


def _printed_counts(node: YamlNode) -> Map | None:
    """`2 x 1g.10gb + 1 x 3g.40gb`, as migd prints a layout. A profile alone is not taken, since it could mean "all"."""
    pairs: list[tuple[Scalar, YamlNode]] = []
    for part in plain(word(node)).split(" + ", MOST_COUNT):
        profile, count = split_count(part)
        if profile == part:
            return None
        pairs.append((Scalar(node.line, profile), Scalar(node.line, str(count))))
    return Map(node.line, pairs)
