"""What NVIDIA's device plugin makes of the simulator's cards, for both of its stand-ins.

No package has that program. This follows internal/rm/device_map.go and rm.go of NVIDIA/k8s-device-plugin at 1b826acc.
Its version 0.20.0 was seen to exit in each of these cases.
"""

from collections import defaultdict

from migd.sim.rules import profile_of


class PluginExits(Exception):
    pass


def resources(cards, strategy):
    """The UUIDs of each resource."""
    found, kinds = defaultdict(list), set()
    for card in cards:
        if card["lost"]:
            raise PluginExits("error building GPU device map: GPU is lost")
        if not card["mode"] or strategy == "none":
            found["nvidia.com/gpu"].append(card["uuid"])
            continue
        slices = [(profile_of(card, it["profile"]), compute) for it in card["instances"] for compute in it["computes"]]
        if strategy == "single" and not slices:
            raise PluginExits("invalid MIG configuration: device has no MIG devices configured")
        for profile, compute in slices:
            size = next(kind.slices for kind in profile.computes if kind.enum == compute["enum"])
            if strategy == "mixed" and size != profile.slices:
                raise PluginExits(f"MIG profile '{size}c.{profile.name}' does not match any resource patterns")
            kinds.add((size, profile.sm, profile.memory_mib, profile.engines))
            name = f"mig-{profile.name.replace('+', '.')}" if strategy == "mixed" else "gpu"
            found[f"nvidia.com/{name}"].append(compute["uuid"])
    if strategy == "single" and len(kinds) > 1:
        raise PluginExits("invalid MIG configuration: more than one MIG device type present on node")
    if strategy == "single" and kinds and not all(card["mode"] for card in cards):
        raise PluginExits("all devices on the node must be configured with the same migEnabled value")
    return dict(found)


def last_log_line(error):
    return f"E0101 00:00:00.000000       1 main.go:187] error starting plugins: {error}"
