import runpy
from importlib import metadata

import pytest
from google.protobuf import text_format

from miniatures import unets
from tests.support.deploying import files_in, flip_a_byte, unet
from tests.support.fake_tensorrt import fake_tensorrt
from tests.support.stock import build_reference, command


@pytest.fixture(scope="module")
def schema():
    """Triton's own, read by its path: importing tritonclient.grpc would need gRPC."""
    path = metadata.distribution("tritonclient").locate_file("tritonclient/grpc/model_config_pb2.py")
    return runpy.run_path(str(path))


def parsed(schema, model):
    return text_format.Parse((model / "config.pbtxt").read_text(), schema["ModelConfig"]())


def tensors(schema, listed):
    return {tensor.name: (schema["DataType"].Name(tensor.data_type), list(tensor.dims)) for tensor in listed}


def compile_classic(bundle, *options, capability=(9, 0), version="11.4.0.106"):
    with fake_tensorrt({}, compiler="tensorrt", version=version, capability=capability):
        assert command("compile", bundle, *options) == 0


def test_rtx_plans_are_refused_with_the_reason(shared, tmp_path, capsys):
    assert command("export-triton", shared, "--variant", "fp8", "--out", tmp_path / "repository") == 2
    error = capsys.readouterr().err
    assert "TensorRT-RTX plan, and Triton's TensorRT backend loads only" in error
    assert "--compiler tensorrt" in error and not list(tmp_path.iterdir())


def test_the_repository_holds_the_plan_and_a_config_that_triton_parses(bundle, schema, tmp_path, capsys):
    compile_classic(bundle, "--version-compatible")
    repository = tmp_path / "repository"
    assert command("export-triton", bundle, "--variant", "fp8", "--out", repository) == 0
    out, err = capsys.readouterr()
    assert (
        "needs TensorRT 11.4.0.106 or later, on the Stand-in GPU (sm90)" in out
        and "version-compatible=true" in err
    )
    assert files_in(repository) == ["fp8_unet/1/model.plan", "fp8_unet/config.pbtxt"]
    assert str(tmp_path.parent) not in (repository / "fp8_unet/config.pbtxt").read_text()
    assert (repository / "fp8_unet/1/model.plan").read_bytes() == (bundle / "fp8/unet.sm90.plan").read_bytes()
    config = parsed(schema, repository / "fp8_unet")
    assert (config.name, config.platform, config.max_batch_size) == ("fp8_unet", "tensorrt_plan", 0)
    assert tensors(schema, config.input) == {
        "sample": ("TYPE_FP16", [2, 4, 4, 4]),
        "timestep": ("TYPE_FP32", [1]),
        "encoder_hidden_states": ("TYPE_FP16", [2, 77, 32]),
    }
    assert tensors(schema, config.output) == {
        unet(bundle).signature.outputs[0].name: ("TYPE_FP16", [2, 4, 4, 4])
    }


def test_ranges_become_free_dimensions_and_each_component_a_model(saved, schema, tmp_path):
    options = {"components": "text_encoder", "batch_range": "1:2", "dtype": "bf16"}
    bundle = build_reference(saved(unets.sd15), tmp_path / "b", **options)
    compile_classic(bundle)
    assert command("export-triton", bundle, "--out", tmp_path / "r", "--name", "sd") == 0
    denoiser, encoder = (parsed(schema, tmp_path / "r" / name) for name in ("sd_unet", "sd_text_encoder"))
    assert tensors(schema, denoiser.input)["sample"] == ("TYPE_BF16", [-1, 4, 8, 8])
    assert list(tensors(schema, denoiser.output).values()) == [("TYPE_BF16", [-1, 4, 8, 8])]
    assert tensors(schema, encoder.input)["input_ids"] == ("TYPE_INT64", [-1, 77])


def test_each_gpu_gets_its_plan_if_one_release_compiled_them(bundle, schema, tmp_path):
    compile_classic(bundle, capability=(12, 0), version="10.16.1.11")
    compile_classic(bundle, capability=(10, 0))
    compile_classic(bundle)
    assert command("export-triton", bundle, "--out", tmp_path / "all") == 0
    model = tmp_path / "all/fp8_unet"
    assert dict(parsed(schema, model).cc_model_filenames) == {"9.0": "model.plan", "10.0": "model.sm100.plan"}
    assert (model / "1/model.sm100.plan").read_bytes() == (bundle / "fp8/unet.sm100.plan").read_bytes()
    assert command("export-triton", bundle, "--out", tmp_path / "one", "--target", "sm120") == 0
    assert (tmp_path / "one/fp8_unet/1/model.plan").read_bytes() == (
        bundle / "fp8/unet.sm120.plan"
    ).read_bytes()


def test_a_repository_is_added_to_and_never_overwritten(bundle, tmp_path, capsys):
    compile_classic(bundle)
    export = ("export-triton", bundle, "--out", tmp_path / "r")
    assert command(*export) == command(*export) == command(*export, "--variant", "int8") == 0
    config = tmp_path / "r/fp8_unet/config.pbtxt"
    config.write_text("edited")
    assert command(*export) == 2 and config.read_text() == "edited"
    assert command(*export, "--name", "../up") == 2
    flip_a_byte(bundle / "fp8/unet.sm90.plan")
    assert command(*export, "--name", "new") == 2 and "is altered" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "r").iterdir()) == ["fp8_unet", "int8_unet"]
