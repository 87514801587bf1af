import shutil

import pytest

import trtcmp
from tests.support.deploying import flip_a_byte, gpu_for
from tests.support.stock import command
from trtcmp import InputError
from trtcmp._compare.run_folder import read_report
from trtcmp._config.commands import LoadConfig
from trtcmp._leaves.deployment.choices import serving_config
from trtcmp._leaves.deployment.verify import require_passed

ANY_SPEED = {"warmup_runs": 1, "measure_runs": 1, "max_memory_ratio": 9.0, "samples": 1}


@pytest.fixture(scope="module")
def run(shared, tmp_path_factory):
    """Both variants' plans pass, on the stand-in GPU."""
    folder = tmp_path_factory.mktemp("run")
    with gpu_for(shared):
        assert trtcmp.compare(shared, folder, gate="none", min_psnr=10, **ANY_SPEED).verdict == "pass"
    return folder


@pytest.fixture
def verify(capsys):
    def call(*words):
        capsys.readouterr()
        status = command("verify", *words)
        return status, "".join(capsys.readouterr())

    return call


def test_a_moved_bundle_and_a_renamed_plan_are_recognized(bundle, run, tmp_path, verify):
    status, text = verify(bundle, "--report", run)
    assert status == 0 and "fp8/unet.plan: passed as fp8" in text and "int8/unet.plan: passed" in text
    (tmp_path / "repository/1").mkdir(parents=True)
    plan = shutil.copy(bundle / "int8/unet.plan", tmp_path / "repository/1/model.plan")
    assert verify(plan, "--report", run)[0] == verify(tmp_path / "repository", "--report", run)[0] == 0
    assert verify(plan, "--report", run, "--variant", "fp8") == (
        1,
        f"FAIL  {plan}: is not a file that was judged as fp8\n",
    )
    flip_a_byte(plan)
    assert verify(tmp_path / "repository", "--report", run)[0] == 1


def test_a_plan_that_was_compiled_since_is_not_the_one_that_passed(bundle, run, verify):
    assert command("compile", bundle, "--target", "sm120", "--variant", "fp8") == 0
    status, text = verify(bundle, "--report", run)
    assert status == 1 and "FAIL  fp8/unet.sm120.plan: is not a file that was judged" in text
    assert verify(bundle, "--report", run, "--variant", "int8")[0] == 0
    with gpu_for(bundle):  # an sm89 would load the one that passed
        assert verify(bundle, "--report", run)[0] == 0


def test_damage_is_found_with_or_without_a_report(bundle, run, verify):
    assert verify(bundle)[0] == 0
    flip_a_byte(bundle / "fp8/unet.plan")
    (bundle / "int8/unet.onnx").unlink()
    for options in ([], ["--report", run]):
        status, text = verify(bundle, *options)
        assert status == 1 and "fp8/unet.plan: is altered" in text and "int8/unet.onnx: is missing" in text


def test_a_failed_run_clears_only_the_variant_that_is_not_to_blame(shared, run, tmp_path, verify):
    psnr = {name: result.metrics["psnr_db"].mean for name, result in read_report(run).candidates.items()}
    worse, better = sorted(psnr, key=psnr.get)
    with gpu_for(shared):
        assert (
            trtcmp.compare(shared, tmp_path, min_psnr=sum(psnr.values()) / 2, **ANY_SPEED).verdict == "fail"
        )
    assert verify(shared, "--report", tmp_path, "--variant", better)[0] == 0
    status, text = verify(shared, "--report", run, "--report", tmp_path, "--variant", worse)
    assert status == 1 and f"did not pass as {worse}" in text and "PSNR" in text


def test_a_run_on_the_cpu_vouches_for_graphs_and_never_for_plans(shared, tmp_path, verify):
    trtcmp.compare(shared, tmp_path, samples=1)
    status, text = verify(shared, "--report", tmp_path)
    assert status == 1 and "only ONNX graphs were judged" in text
    assert verify(shared, "--report", tmp_path, "--graphs")[0] == 0
    report = read_report(tmp_path)
    for require in (("plan",), None):  # an earlier release ran such a comparison, and did not record that
        failed = report.with_(verdict="fail", reason="Required but not measured: plan.", require=require)
        (tmp_path / "report.json").write_text(failed.model_dump_json())
        status, text = verify(shared, "--report", tmp_path, "--graphs")
        assert status == 1 and "Required but not measured" in text


def test_on_the_cpu_too_a_variant_is_not_blamed_for_another(shared, tmp_path):
    report = trtcmp.compare(shared, tmp_path, samples=1, gate="none")
    psnr = {name: candidate.metrics["psnr_db"].mean for name, candidate in report.candidates.items()}
    worse, better = sorted(psnr, key=psnr.get)
    limits = {"min_psnr": sum(psnr.values()) / 2, "max_latency_ratio": 1.1}  # which a CPU cannot measure
    assert trtcmp.compare(shared, tmp_path, samples=1, gate="none", **limits).verdict == "fail"
    passed = trtcmp.verify(shared, report=tmp_path, graphs=True, variant=better)
    assert (passed.verdict, passed.quality_checked) == ("pass", True)
    assert passed.coverage[0].not_measured == ("latency",)
    both = trtcmp.verify(shared, report=tmp_path, graphs=True)
    assert (both.verdict, both.quality_checked) == ("fail", False)
    assert {finding.file.partition("/")[0] for finding in both.findings if not finding.ok} == {worse}


def test_a_server_needs_a_pass_of_a_real_gate_on_its_own_runtime(shared, run, tmp_path, verify):
    def served(**options):
        return serving_config(LoadConfig.read(bundle=shared, variant="fp8", **options))

    trtcmp.compare(shared, tmp_path, samples=1, gate="none")
    status, text = verify(shared, "--report", tmp_path, "--graphs")
    assert status == 0 and "1 sample at 8x8. Adapters: none. Gate: none." in text
    assert "No quality was checked for fp8" in text
    assert not trtcmp.verify(shared, report=tmp_path, graphs=True).quality_checked
    with pytest.raises(InputError, match="no gate checked its quality"):
        require_passed(served(), [tmp_path])
    with pytest.raises(InputError, match="judged with tensorrt"):
        require_passed(served(), [run])
    trtcmp.compare(shared, tmp_path, samples=1, gate="none", min_psnr=99)
    with pytest.raises(InputError, match=r"fp8 has not passed .* PSNR"):
        require_passed(served(), [tmp_path])
    trtcmp.compare(shared, tmp_path, samples=1, gate="none", min_psnr=10)
    assert len(require_passed(served(), [tmp_path])) == 1
    assert "another --guidance-scale" in require_passed(served(guidance_scale=9), [tmp_path])[-1]


def test_nothing_to_check_is_an_error(shared, run, tmp_path, verify):
    assert verify(tmp_path, "--report", run) == (
        2,
        f"error: {tmp_path} is not a bundle, and holds no .plan file.\n",
    )
    assert verify(shared / "fp8/unet.plan")[0] == verify(shared, "--report", tmp_path)[0] == 2
