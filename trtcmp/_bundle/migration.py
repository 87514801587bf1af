"""Converts manifests of earlier formats. No other module knows what those looked like."""

from typing import Any

from trtcmp._bundle.manifest import REFERENCE, variant_key
from trtcmp._bundle.model_ref import controlnet_name
from trtcmp._util.files import digest


def _to_format_2(manifest: dict[str, Any]) -> None:
    """Gather the model's identity in `source`, and give every variant a parent."""
    source, variants = manifest["source"], manifest["variants"]
    controlnets = filter(None, [source.pop("controlnet", None), *source.pop("more_controlnets", ())])
    source["controlnets"] = {controlnet_name(index): net for index, net in enumerate(controlnets)}
    source["files"] = manifest.pop("origins", {})
    source["lora_matches"] = manifest.pop("lora_fits", ())
    fingerprint = manifest.pop("fingerprint", None)
    if not fingerprint or fingerprint["form"] == "pack":
        # The model's fingerprint cannot be recovered. A pack's copy of it must still be told from another's.
        copy = [manifest["files"][path] for path in manifest.get("packed", {}).get("pipeline", ())]
        fingerprint = {"form": "unknown", "parts": {"copy": digest(copy)}}
    source["fingerprint"] = fingerprint

    def key_of(name: str) -> str:
        graphs = variants[name]["components"]
        return variant_key({component: graph["key"] for component, graph in graphs.items()})

    for name, variant in variants.items():
        for component in variant["components"].values():
            del component["basis"]
            if "rope_interpolation_scale" in (constants := component["signature"]["constants"]):
                constants.pop("num_frames", None)  # LTX-Video's calls no longer have it
            if split := component.get("split"):
                component["macs"] = split.pop("macs")
        if skipping := variant.get("skipping"):
            variant |= {"parent": skipping.pop("source"), "parent_key": key_of(name)}
            skipping["tuned_with"] = {"computed_steps": skipping["computed_steps"]}
        elif name != REFERENCE:
            variant |= {"parent": REFERENCE, "parent_key": key_of(REFERENCE)}


MIGRATIONS = (_to_format_2,)
