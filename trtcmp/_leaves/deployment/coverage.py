"""What a passed comparison vouches for: its samples, sizes, adapters and gate, and what those leave out."""

from collections.abc import Iterator, Sequence

from trtcmp._bundle.manifest import REFERENCE, Manifest
from trtcmp._compare.gates import quality_gates
from trtcmp._compare.scenarios import describe_size, range_ends
from trtcmp._core.metrics.schema import Candidate, Reference, Report
from trtcmp._leaves.report.wording import counted
from trtcmp._util.records import Record


class JudgedRow(Record):
    """The samples that a run made at one size, with one adapter or none."""

    samples: int
    size: str | None  # WIDTHxHEIGHT. A run of an earlier release may not have recorded it.
    num_frames: int | None = None
    lora: str | None = None
    lora_digest: str | None = None


class Coverage(Record):
    """What one run judged of one variant that passed it."""

    run: str
    variant: str
    gate: str
    quality_checked: bool  # false under --gate none with no limit on quality
    rows: tuple[JudgedRow, ...]  # none if the variant was the run's reference
    loras: tuple[str, ...] = ()  # that every row had swapped in
    not_measured: tuple[str, ...] = ()  # the names of such gates

    def sentences(self) -> Iterator[str]:
        """Say what was judged, and say plainly if quality was not."""
        where = f"{self.variant} in {self.run}"
        if not self.rows:
            held = "PyTorch's stored outputs" if self.quality_checked else "no gate on quality"
            yield f"Vouches for {where} only as that run's reference, which was held to {held}."
            return
        rows = [
            counted(row.samples, "sample")
            + f" at {row.size or 'the default size'}"
            + (f" with {row.lora}" if row.lora else "")
            for row in self.rows
        ]
        adapters = ", ".join(dict.fromkeys(row.lora for row in self.rows if row.lora)) or "none"
        if self.loras:
            adapters = f"{', '.join(self.loras)} in every sample; from --lora-dir, {adapters}"
        yield f"Vouches for {where}: {', '.join(rows)}. Adapters: {adapters}. Gate: {self.gate}."
        if not self.quality_checked:
            yield (
                f"No quality was checked for {where}: under the gate {self.gate}, a pass shows only that "
                "the files ran and made images."
            )
        if self.not_measured:
            yield f"Not measured for {where}: {', '.join(self.not_measured)}."


def coverage_of(run: str, report: Report, result: Reference | Candidate) -> Coverage:
    """Describe what a run judged of one of its variants."""
    if isinstance(result, Reference):  # a quantized one has only a loose check against PyTorch
        checked = result.variant == REFERENCE and any(gate.status == "pass" for gate in result.gates)
        return Coverage(run=run, variant=result.variant, gate=report.gate, quality_checked=checked, rows=())
    sampling = report.sampling
    size = report.size
    if size is None and {"width", "height"} <= sampling.keys():
        size = "{width}x{height}".format(**sampling)
    frames = sampling.get("num_frames")
    rows = [JudgedRow(samples=len(result.samples), size=size, num_frames=frames)]
    rows += [
        JudgedRow(
            samples=len(row.samples),
            size=row.size,
            num_frames=row.num_frames or frames,
            lora=row.lora,
            lora_digest=row.lora_digest,
        )
        for row in result.rows
    ]
    return Coverage(
        run=run,
        variant=result.variant,
        gate=report.gate,
        quality_checked=bool(quality_gates(result)),
        rows=tuple(rows),
        loras=report.loras or (("the files of --lora",) if "lora" in report.inputs else ()),
        not_measured=tuple(gate.name for gate in result.gates if gate.status == "not measured"),
    )


def gaps(manifest: Manifest, name: str, coverage: Sequence[Coverage]) -> Iterator[str]:
    """Say what a variant can serve beyond all that these runs judged of it."""
    if not (rows := [row for run in coverage for row in run.rows]):
        return
    ends = range_ends(manifest.served)

    def was_judged(end: dict[str, int]) -> bool:
        size = "{width}x{height}".format(**end)
        return any(row.size == size and end.get("num_frames") in (None, row.num_frames) for row in rows)

    if ends[0] != ends[1] and not all(map(was_judged, ends)):
        judged = ", ".join(dict.fromkeys(row.size or "the default size" for row in rows))
        yield (
            f"{name} serves {describe_size(ends[0])} to {describe_size(ends[1])}, but was judged only at "
            f"{judged}. Judge the other sizes with `trtcmp compare --sizes`."
        )
    if manifest.layout.swap_lora and not any(row.lora for row in rows) and not any(c.loras for c in coverage):
        yield f"{name} takes any LoRA, but was judged with none. Use `trtcmp compare --lora-dir`."
