"""What a report says of a variant that ran on several ranks."""

from trtcmp._engines.ranks.shared import SharedEngine
from trtcmp._judge.schema import RankMemory, Ranks
from trtcmp._runner.runner import Runner
from trtcmp._runner.spec import Spec


def ranks_of(side: Spec, closed: Runner) -> Ranks | None:
    if not (shared := [engine for engine in closed.engines.values() if isinstance(engine, SharedEngine)]):
        return None
    sizes, steps = [engine.exchanged_bytes for engine in shared], sum(engine.steps for engine in shared)
    known = steps and None not in sizes
    memory = [
        RankMemory(
            engine_memory_bytes=sum(each.engine_bytes or 0 for each in own) or None,
            peak_device_bytes=max(each.peak_device_bytes or 0 for each in own) or None,
            peak_host_bytes=max(each.peak_host_bytes for each in own),
        )
        for own in zip(*(engine.memory for engine in shared), strict=True)
    ]
    return Ranks(
        count=side.ranks,
        context_parallel=side.variant.ranks,
        cfg_parallel=side.cfg_parallel,
        exchanged_bytes_per_step=sum(filter(None, sizes)) // steps if known else None,
        exchanged_reason=None if known else "the collectives are counted only at the bundle's own size",
        memory=tuple(memory),
    )
