"""Small runs on disk and their reports. Every time and memory figure here is made up."""

import numpy as np

from trtcmp._compare.gates import golden_call_gate, thresholds, verdict
from trtcmp._compare.judge import judge_candidate
from trtcmp._compare.recommendation import paired_differences, recommend
from trtcmp._compare.scoring import Scoring
from trtcmp._core.inputs.media import save_output
from trtcmp._core.metrics.schema import (
    DriftStep,
    GoldenCallCheck,
    LayerDiff,
    LayerSummary,
    Output,
    Performance,
    Reference,
    Report,
    VariantRun,
)
from trtcmp._core.metrics.stats import timing

HOSTILE = (
    "</script><img src=x onerror=\"document.title='hacked'\"> [red]a[/red] | `b` ]]> &amp; \x1b[2J\x00 猫"
)
NO_GPU = Performance(reason="no GPU was found", plan_bytes=2**20)


def picture(seed=0, side=32):
    """HxWx3 in [0.1, 0.9]: smooth waves, different for each seed."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:side, :side, :1][:2] / side
    return 0.5 + 0.4 * np.sin(x * rng.uniform(2, 9, 3) + y * rng.uniform(2, 9, 3) + rng.uniform(0, 6, 3))


def noisy(values, levels, seed=0):
    return values + np.random.default_rng(seed).normal(0, levels / 255, values.shape)


def on_gpu(runs_ms, memory_bytes=2**30, **more):
    latency = timing(runs_ms)
    figures = {"engine_memory_bytes": memory_bytes, "peak_device_bytes": 2 * memory_bytes}
    figures |= {"plan_bytes": memory_bytes // 2, "latency": latency, "stages": {"loop": latency}}
    return Performance(**{"gpu": "Made-up GPU"} | figures | more)


def side(variant, performance=NO_GPU):
    files = {f"{variant}/unet.onnx": "ab" * 32}
    return VariantRun(
        bundle="engines/tiny",
        variant=variant,
        precision="fp8",
        files=files,
        loop="fused",
        performance=performance,
    )


def reference(performance=NO_GPU, error=0.001):
    controls = (GoldenCallCheck(component="unet", call=0, relative_l2=error, tolerance=0.01),)
    fields = dict(side("reference", performance)) | {"precision": "fp16"}
    return Reference(**fields, controls=controls, gates=(golden_call_gate(controls),))


def save(run, variant, pictures, prompt="a cat"):
    files = [save_output(pixels, run / variant / f"{index:04d}", 8) for index, pixels in enumerate(pictures)]
    return [
        Output(index=index, seed=index, prompt=prompt, file=str(file.relative_to(run)))
        for index, file in enumerate(files)
    ]


def judge(
    run, references, outputs, gate="recommended", before=NO_GPU, after=NO_GPU, views=1, name="fp8", **limits
):
    limits = thresholds(gate, **limits)
    return judge_candidate(
        run, reference(before), references, side(name, after), outputs, limits, Scoring(views=views)
    )


def with_diagnosis(candidate, names=("mid.conv", "down.attn", "up.conv")):
    layers = tuple(
        LayerDiff(
            name=name,
            component="unet",
            precision="fp8",
            own_sqnr_db=9.0 + 7 * place**0.5,
            own_cosine=0.99,
            own_relative_l2=10 ** -((9.0 + 7 * place**0.5) / 20),
            own_max_abs=float(place + 8),
            clipped_share=0.01 if place == 0 else None,
            accumulated_sqnr_db=30.0 - place % 7,
        )
        for place, name in enumerate(names)
    )
    summary = LayerSummary(
        sample=1, matched=len(names), calls=(0, 2, 4), first_fault="NaN in up.conv", suggestion=names[0]
    )
    drift = tuple(
        DriftStep(
            step=step, timestep=900 - 200 * step, denoiser_error=0.02 / (step + 1), latent_drift=0.01 * step
        )
        for step in range(5)
    )
    return candidate.with_(layers=layers, layer_summary=summary, drift=drift)


def report_of(candidates, before=NO_GPU, require=(), **changes):
    judged = "plan" if before.gpu else "onnx"
    outcome, reason = verdict(reference(before), candidates, judged, require)
    return Report(
        verdict=outcome,
        reason=reason,
        runtime="tensorrt" if before.gpu else "onnxruntime",
        judged=judged,
        model="tiny",
        gate="recommended",
        sampling={"height": 32, "width": 32, "scheduler": None},
        commands=("trtcmp compare engines/tiny",),
        versions={"trtcmp": "0.1.0"},
        reference=reference(before),
        candidates=candidates,
    ).with_(**changes)


def with_advice(report, require=()):
    report = report.with_(differences=paired_differences(report.candidates))
    return report.with_(recommendation=recommend(report, require))


def make_report(run, count=3, prompt="a cat", gpu=False, **changes):
    """fp8 passes and int8 fails. In both, a later sample is a worse one."""
    pictures = [picture(seed) for seed in range(count)]
    references = save(run, "reference", pictures, prompt)
    before = on_gpu([1000, 1010, 990], 6 * 2**30) if gpu else NO_GPU
    after = on_gpu([500, 510, 490], 3 * 2**30) if gpu else NO_GPU.with_(plan_bytes=2**19)
    candidates = {}
    for name, levels in (("fp8", 2), ("int8", 30)):
        damaged = [noisy(pixels, levels * (1 + index / count)) for index, pixels in enumerate(pictures)]
        outputs = save(run, name, damaged, prompt)
        candidates[name] = judge(run, references, outputs, before=before, after=after, name=name)
    candidates["int8"] = with_diagnosis(candidates["int8"])
    return report_of(candidates, before, **changes)
