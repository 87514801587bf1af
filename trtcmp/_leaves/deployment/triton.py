"""A Triton model repository: one model for each of a variant's components."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from trtcmp._bundle.bundle import Bundle, open_bundle
from trtcmp._bundle.manifest import Component, Plan
from trtcmp._bundle.schedule import SCHEDULE
from trtcmp._bundle.signature import TensorSpec
from trtcmp._config.commands import CompileConfig
from trtcmp._config.precisions import NAMES
from trtcmp._core.compiler.compatibility import plans_for
from trtcmp._core.loaders.source import rebuild_advice
from trtcmp._leaves.deployment.choices import choose_variant
from trtcmp._util.errors import InputError
from trtcmp._util.files import atomic_folder, copy_file, sha256
from trtcmp._util.hardware import CLASSIC, card_label

CONFIG = "config.pbtxt"
_DEFAULT_FILE = "model.plan"
_VERSION = "1"
_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool")
_TYPES = {dtype: f"TYPE_{NAMES.get(dtype, dtype).upper()}" for dtype in _DTYPES}  # TYPE_BF16, TYPE_INT64


@dataclass(frozen=True)
class TritonModel:
    """One model of the repository: a component's plans and its config.pbtxt."""

    folder: Path
    plans: dict[str, Plan]  # by file name, the default first
    hashes: dict[str, str]  # by file name
    config: str
    schedule: Path | None = None  # the skip schedule, which goes beside the config


def export_repository(
    folder: str | Path, out: str | Path, variant: str | None, target: str | None, name: str | None
) -> list[TritonModel]:
    """Write a Triton model for each of the variant's components, and return them.

    Other models in the repository are left alone, and one that is already there is not written again.
    """
    bundle, repository = open_bundle(folder), Path(out).expanduser()
    if bundle.manifest.layout.swap_lora:
        advice = rebuild_advice(bundle, None, swap_lora=False)
        raise InputError(f"The plans of {bundle.root} lack their weights. To compile them in: {advice}")
    variant = choose_variant(bundle, variant)
    if (ranks := bundle.manifest.variants[variant].ranks) > 1:
        raise InputError(
            f"{variant} is split over {ranks} ranks, and a Triton model has one. Use `trtcmp serve`."
        )
    models = [
        _describe_model(bundle, graph, target, repository, f"{name or variant}_{Path(graph.onnx).stem}")
        for graph in bundle.manifest.variants[variant].graphs
    ]
    if skipping := bundle.manifest.variants[variant].skipping:
        models = [replace(model, schedule=bundle.file(skipping.path)) for model in models]
    if repository.exists() and not repository.is_dir():
        raise InputError(f"{repository} is a file. Give --out a folder.")
    for model in [model for model in models if not _already_exported(model)]:
        with atomic_folder(model.folder) as partial:
            for file, plan in model.plans.items():
                copy_file(bundle.file(plan.path), partial / _VERSION / file)
            if model.schedule:
                copy_file(model.schedule, partial / SCHEDULE)
            (partial / CONFIG).write_text(model.config, encoding="utf-8")
    return models


def schedule_beside(plan: Path) -> str | None:
    """Return the hash of the skip schedule that a repository has for this plan, if it has one."""
    path = plan.parent.parent / SCHEDULE
    return sha256(path) if path.is_file() else None


def _describe_model(
    bundle: Bundle, component: Component, target: str | None, repository: Path, name: str
) -> TritonModel:
    """Choose the component's plans that one Triton server can load, and word their config."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.+-]{0,127}", name, re.ASCII):
        raise InputError(f"{name!r} cannot name a Triton model. Give --name letters, digits, - and _.")
    plans = plans_for(bundle, component, target)
    classic = [plan for plan in plans if plan.compiler == CLASSIC]
    if not classic:
        command = CompileConfig.command_line(bundle.root, values={"compiler": CLASSIC})
        where = "the bundle that it was packed from with --compiler tensorrt"
        remedy = f"compile {where}" if bundle.manifest.packed.slim else f"run `{command}`"
        raise InputError(
            f"{plans[0].path} is a TensorRT-RTX plan, and Triton's TensorRT backend loads only those of "
            "classic TensorRT. On the server's kind of GPU, with the server's release of TensorRT, "
            f"{remedy}, and judge those plans first."
        )
    default, *others = classic
    # One server has one TensorRT, but may have GPUs of several kinds.
    others = [plan for plan in others if plan.compiler_version == default.compiler_version]
    for first, second in combinations([default, *others], 2):
        if first.card and second.card and first.target == second.target:
            raise InputError(
                f"{component.onnx} has plans for the {first.card} and the {second.card}. Triton picks a plan "
                f"by compute capability, and both are {first.target}. "
                f"Give --target {card_label(first.card)} or {card_label(second.card)}, "
                "or compile one plan with --hardware-compatible same."
            )
    files = {_DEFAULT_FILE: default} | {f"model.{plan.target}.plan": plan for plan in others}
    hashes = {file: sha256(bundle.file(plan.path)) for file, plan in files.items()}
    return TritonModel(repository / name, files, hashes, _config_text(name, component, files, hashes))


def _already_exported(model: TritonModel) -> bool:
    """Return whether this very model is in the repository. Another model of its name is refused."""
    if not model.folder.exists():
        return False
    config, plans = model.folder / CONFIG, model.folder / _VERSION
    same_plans = model.hashes == {f: sha256(plans / f) for f in model.plans if (plans / f).is_file()}
    same_steps = schedule_beside(plans / _DEFAULT_FILE) == (model.schedule and sha256(model.schedule))
    if same_plans and same_steps and config.is_file() and config.read_bytes() == model.config.encode():
        return True
    raise InputError(f"{model.folder} holds another model, or was edited. Move it, or give another --name.")


def _config_text(name: str, component: Component, files: dict[str, Plan], hashes: dict[str, str]) -> str:
    signature = component.signature
    lines = [
        *(f"# {_VERSION}/{file}: sha256 {value}" for file, value in hashes.items()),
        f"name: {json.dumps(name)}",
        'platform: "tensorrt_plan"',
        # Triton batches only if every tensor leads with the batch, and a timestep or position ids may not.
        "max_batch_size: 0",
        *_tensor_lines("input", signature.inputs),
        *_tensor_lines("output", signature.outputs),
        "instance_group { kind: KIND_GPU }",
    ]
    for file, plan in files.items() if len(files) > 1 else ():
        major, minor = divmod(int(plan.target.removeprefix("sm")), 10)
        lines.append(f'cc_model_filenames {{ key: "{major}.{minor}" value: "{file}" }}')
    return "\n".join(lines) + "\n"


def _tensor_lines(direction: str, specs: Iterable[TensorSpec]) -> list[str]:
    lines = []
    for spec in specs:
        if spec.dtype not in _TYPES:
            raise InputError(f"The {direction} {spec.name} is {spec.dtype}, for which Triton has no type.")
        ends = spec.limits
        dims = [least if least == most else -1 for least, most in ends]
        lines.append(
            f"{direction} {{ name: {json.dumps(spec.name)} data_type: {_TYPES[spec.dtype]} dims: {dims} }}"
        )
    return lines
