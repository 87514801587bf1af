"""Every cell of the support table in docs/reference/models.md is read from the page and checked.

A row is slow, so an ordinary run takes four of them, and TRTCMP_ALL_ROWS=1 takes all. The trained model
is tested in tests/docs/test_walkthrough.py.
"""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import trtcmp
from harness.building import build
from miniatures.families import MINIATURES, PICTURED
from tests.support.operators import unchecked_operators
from tests.support.stock import picture
from trtcmp._bundle.bundle import open_bundle
from trtcmp._core.compiler.compiler import compile_plan
from trtcmp._core.compiler.targets import choose_toolchain
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.source import resolve
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent
from trtcmp._leaves.deployment.pack import remove_paths_from_configs
from trtcmp._leaves.deployment.pipeline_copy import save_host_pipeline

ALWAYS = ("FLUX.1", "Qwen-Image", "Wan 2.2 A14B", "Cosmos")


def read_table():
    page = (Path(__file__).parents[2] / "docs/reference/models.md").read_text(encoding="utf-8")
    lines = [line for line in page.split("## Support")[1].split("\n## ")[0].splitlines() if line[:1] == "|"]
    head, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: dict(zip(head, row, strict=True)) for row in rows}


TABLE = read_table()


def test_the_table_has_a_row_for_each_miniature():
    assert list(TABLE) == list(MINIATURES)
    assert [family for family, row in TABLE.items() if row["Weights"] != "miniature"] == ["DDPM"]


@pytest.mark.parametrize("family", TABLE)
@pytest.mark.slow
def test_row(family, saved, tmp_path):
    if family not in ALWAYS and not os.environ.get("TRTCMP_ALL_ROWS"):
        pytest.skip("set TRTCMP_ALL_ROWS=1")
    row, (make, sampling) = TABLE[family], MINIATURES[family]
    _, only, listed = row["Other components"].rpartition("only ")
    options = {} if listed.startswith("as ") else {"components": listed if only else "all"}
    if family in PICTURED:
        picture(tmp_path / "in.png")
        options["image"] = tmp_path / "in.png"
    folder = build(
        saved(make),
        tmp_path / "bundle",
        precision="fp8,int8,nvfp4",
        recipe="stock",
        calibration_size=1,
        target="sm120",
        **options | sampling,
    )
    report = trtcmp.compare(folder, tmp_path / "run", samples=1, noise_floor=True)

    manifest = open_bundle(folder).manifest
    assert not unchecked_operators(folder)
    reference = manifest.variants["reference"]
    assert reference.precision.upper() == row["Reference"]
    # A full-sized model can be checked on a CPU only if its graph also takes a small call.
    assert all({"small", "least"} & {*part.checks["relative_l2"]} for part in reference.components.values())
    assert report.reference.noise_floor["psnr_db"].min > 45
    assert report.verdict == "pass" and report.reference.end_to_end.psnr_db > 45
    packed = trtcmp.pack(
        folder, tmp_path / "packed", variant="reference", with_build_inputs=family in PICTURED
    )
    again = trtcmp.compare(packed, tmp_path / "again", samples=1, candidate="reference")
    assert again.reference.end_to_end.psnr_db > 45
    denoisers = [name for name, part in manifest.recorded.items() if part.role == "denoiser"]
    for precision in ("fp8", "int8", "nvfp4"):
        assert precision in report.candidates
        assert row[precision.upper()] == ("plan, judged" if precision == "fp8" else "judged")
        for name, part in manifest.variants[precision].components.items():
            assert (precision in part.quantized.values()) == (name in denoisers)
    for name, candidate in report.candidates.items():
        assert (15 if name == "nvfp4" else 25) < candidate.metrics["psnr_db"].mean < 100
    if "components" in options:
        others = [name for name in manifest.recorded if name not in denoisers]
        assert (", ".join(others) or "none") == listed
    for name in denoisers:
        part, plan = manifest.variants["fp8"].components[name], tmp_path / f"{name}.plan"
        compile_plan(folder / part.onnx, plan, part.signature, choose_toolchain("sm120"), None)
        assert plan.stat().st_size > 10_000
    assert (row["Ran on"], report.judged) == ("CPU", "onnx")


@pytest.mark.parametrize("family", TABLE)
def test_the_rest_of_each_pipeline_is_saved_for_a_pack_and_loads_from_it(family, saved, tmp_path):
    make = MINIATURES[family][0]
    stock, source = make(), resolve(saved(make))
    engines = [name for name in DENOISERS if getattr(stock, name, None) is not None]
    manifest = SimpleNamespace(source=source, recorded=engines)
    save_host_pipeline(SimpleNamespace(manifest=manifest), None, tmp_path)
    remove_paths_from_configs(tmp_path)
    files = (file for file in tmp_path.rglob("*") if file.is_file())
    assert not [file for file in files if str(saved(make)).encode() in file.read_bytes()]
    packed = load_pipeline(resolve(tmp_path), torch.float32, [*map(PipelineComponent, engines)])
    for name, module in stock.components.items():
        if isinstance(module, torch.nn.Module) and name not in engines:
            torch.testing.assert_close(getattr(packed, name).state_dict(), module.state_dict())
    assert not any(file for name in engines for file in (tmp_path / name).glob("*.safetensors"))
