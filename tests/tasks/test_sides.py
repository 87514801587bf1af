import json

import pytest

import trtcmp
from miniatures import unets
from tests.support.stock import PROMPT, command, same, saved_image, stock_image
from trtcmp import InputError


@pytest.fixture
def bundle(built):
    return built(unets.sd15, precision="int8", recipe="stock")


def test_each_side_runs_in_the_pipeline_of_its_own_bundle(bundle, built, tmp_path):
    other = built(unets.sd21, precision="none")
    sides = ("--reference", f"{other}:reference", "--candidate", f"{bundle}:REFERENCE", "--candidate", "int8")
    assert command("compare", bundle, "--out", tmp_path, "--prompt", PROMPT, "--gate", "strict", *sides) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["reference"]["bundle"] == str(other)
    assert list(report["candidates"]) == ["sd15-reference", "int8"]
    assert same(saved_image(tmp_path), stock_image(unets.sd21()))
    assert same(saved_image(tmp_path, side="sd15-reference"), stock_image(unets.sd15()))


def test_a_quantized_variant_can_be_the_reference(bundle, tmp_path):
    report = trtcmp.compare(bundle, tmp_path, samples=1, reference="int8", candidate=["int8", "reference"])
    psnr_db = {side.variant: side.metrics["psnr_db"].mean for side in report.candidates.values()}
    assert report.reference.variant == "int8" and report.verdict == "pass"
    assert psnr_db["int8"] == 100 > psnr_db["reference"]


def test_a_side_that_cannot_serve_is_refused_before_any_runs(bundle, built, tmp_path):
    with pytest.raises(InputError, match="fp8"):
        trtcmp.compare(bundle, tmp_path / "run", candidate=f"{bundle}:fp8")
    with pytest.raises(InputError, match="nowhere"):
        trtcmp.compare(bundle, tmp_path / "run", candidate=f"{tmp_path / 'nowhere'}:int8")
    unprompted = built(unets.ddpm, precision="none")
    with pytest.raises(InputError, match="serve only 8"):
        trtcmp.compare(bundle, tmp_path / "run", height=16, candidate=f"{unprompted}:reference")
    assert not (tmp_path / "run").exists()
