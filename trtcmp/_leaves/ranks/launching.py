"""A command under torchrun: rank 0 does it, and the others lend their engines. Alone, it imports no torch."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._config.commands import RankOptions, RunOptions
from trtcmp._util import hardware, torchrun
from trtcmp._util.errors import InputError, StageError, TrtcmpError
from trtcmp._util.files import digest, versions

if TYPE_CHECKING:
    from trtcmp._leaves.ranks.process_group import ProcessGroup

Result = TypeVar("Result")
_Config = TypeVar("_Config", bound=RunOptions)


@dataclass(frozen=True)
class Driver:
    """Rank 0's view of a command."""

    group: "ProcessGroup"
    folders: list[Path]  # of its bundles


lead: ContextVar[Driver | None] = ContextVar("lead", default=None)


def on_ranks(command: Callable[[_Config], Result], config: _Config, *, quiet: bool = False) -> Result:
    """Every rank gets the result or the error of rank 0, or if `quiet` the others exit with 0.

    Ranks that have nothing to split each do the command alone.
    """
    if torchrun.world_size() == 1 or lead.get():
        return command(config)
    split_guidance = isinstance(config, RankOptions) and config.cfg_parallel
    bundles = [open_bundle(folder) for folder in config.bundles()]
    if not split_guidance and all(v.ranks == 1 for each in bundles for v in each.manifest.variants.values()):
        return command(config)
    torchrun.take_own_gpu()
    from trtcmp._leaves.ranks.engine import END, follow
    from trtcmp._leaves.ranks.process_group import joined

    with joined() as group:
        with group.watch.together():
            identities = group.everyones(_identity(bundles, split_guidance))
        if group.rank:
            result, error = follow(group, bundles)
        else:
            result = error = None
            token = lead.set(Driver(group, [bundle.root.resolve() for bundle in bundles]))
            try:
                _check_alike(identities)
                result = command(config)
            except BaseException as failure:
                error = failure
            lead.reset(token)
            told = error if isinstance(error, TrtcmpError | None) else StageError(f"Rank 0 failed: {error!r}")
            with group.watch.together():
                for rank in range(1, group.size):
                    group.send(rank, (END, None, (None, None) if quiet else (result, told)))
    if quiet and group.rank:
        raise SystemExit(0)
    if error:
        raise error
    return result


def _identity(bundles: list[Bundle], split_guidance: bool) -> dict[str, Any]:
    gpu = hardware.find_gpu()
    return {
        "bundle": ", ".join(digest(bundle.manifest.files) for bundle in bundles),
        "--cfg-parallel": split_guidance,
        "software": versions("torch", "onnxruntime") | hardware.installed_compilers(),
        "GPU": gpu.name if gpu else "none",
        "device": gpu.uuid if gpu and gpu.uuid else (os.environ["RANK"],),
    }


def _check_alike(identities: list[dict[str, Any]]) -> None:
    devices = [each.pop("device") for each in identities]
    for rank, identity in enumerate(identities):
        for name, own in identity.items():
            if own != identities[0][name]:
                raise InputError(
                    f"Rank {rank}'s {name} is {own}, but rank 0's is {identities[0][name]}. Every rank needs "
                    "the same command, a copy of the same bundle, and a GPU of the same model."
                )
        if (first := devices.index(devices[rank])) < rank:
            raise InputError(f"Ranks {first} and {rank} have the same GPU. Check CUDA_VISIBLE_DEVICES.")
