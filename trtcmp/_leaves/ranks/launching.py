"""A command under torchrun: rank 0 runs it, and the other ranks lend their engines.

In a single process this module imports no torch.
"""

import os
from collections.abc import Callable
from typing import TypeVar

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._config.commands import RankOptions, RunOptions
from trtcmp._runtime.config import rank_driver
from trtcmp._util import hardware, torchrun
from trtcmp._util.errors import InputError, StageError, TrtcmpError
from trtcmp._util.files import digest, versions

Result = TypeVar("Result")
_Config = TypeVar("_Config", bound=RunOptions)


def on_ranks(command: Callable[[_Config], Result], config: _Config, *, quiet: bool = False) -> Result:
    """Run a command on rank 0, and give every rank its result or error. If `quiet`, the others exit with 0.

    Ranks that have nothing to split each run the command alone.
    """
    if torchrun.world_size() == 1 or rank_driver.get():
        return command(config)
    cfg_parallel = isinstance(config, RankOptions) and config.cfg_parallel
    bundles = [open_bundle(folder) for folder in config.bundles()]
    variants = [variant for bundle in bundles for variant in bundle.manifest.variants.values()]
    if not cfg_parallel and all(variant.ranks == 1 for variant in variants):
        return command(config)
    torchrun.take_own_gpu()
    from trtcmp._leaves.ranks.engine import END, Driver, follow
    from trtcmp._leaves.ranks.process_group import joined

    with joined() as group:
        with group.watch.together():
            identities = group.everyones(_identity(bundles, cfg_parallel))
        if group.rank:
            result, error = follow(group, bundles)
        else:
            result = error = None
            token = rank_driver.set(Driver(group, bundles))
            try:
                _check_alike(identities)
                result = command(config)
            except BaseException as failure:
                error = failure
            rank_driver.reset(token)
            sent = error if isinstance(error, TrtcmpError | None) else StageError(f"Rank 0 failed: {error!r}")
            with group.watch.together():
                for rank in range(1, group.size):
                    group.send(rank, (END, None, (None, None) if quiet else (result, sent)))
    if quiet and group.rank:
        raise SystemExit(0)
    if error:
        raise error
    return result


def _identity(bundles: list[Bundle], cfg_parallel: bool) -> dict[str, object]:
    """Describe this rank. All ranks must agree on everything but the device, on which all must differ."""
    gpu = hardware.find_gpu()
    return {
        "bundle": ", ".join(digest(bundle.manifest.files) for bundle in bundles),
        "--cfg-parallel": cfg_parallel,
        "software": versions("torch", "onnxruntime") | hardware.installed_compilers(),
        "GPU": gpu.name if gpu else "none",
        "device": gpu.uuid if gpu and gpu.uuid else (os.environ["RANK"],),
    }


def _check_alike(identities: list[dict[str, object]]) -> None:
    devices = [identity.pop("device") for identity in identities]
    for rank, identity in enumerate(identities):
        for name, value in identity.items():
            if value != identities[0][name]:
                raise InputError(
                    f"Rank {rank}'s {name} is {value}, but rank 0's is {identities[0][name]}. Every rank "
                    "needs the same command, a copy of the same bundle, and a GPU of the same model."
                )
        if (first := devices.index(devices[rank])) < rank:
            raise InputError(f"Ranks {first} and {rank} have the same GPU. Check CUDA_VISIBLE_DEVICES.")
