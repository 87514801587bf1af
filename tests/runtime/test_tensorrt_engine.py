"""The `tensorrt` runtime. Tests that take `engine` also run on real TensorRT, where there is a GPU."""

import importlib
from contextlib import contextmanager

import pytest
import torch
from onnx import parser

from tests.support.fake_cuda import fake_cuda
from tests.support.fake_tensorrt import FakePlan, fake_tensorrt
from tests.support.fake_tensorrt_api import SCRATCH_BYTES
from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._core.device import cuda
from trtcmp._runtime.tensorrt_engine import MAX_SHAPES, TensorRTEngine
from trtcmp._runtime.tensorrt_profile import profile
from trtcmp._util.errors import InputError, StageError
from trtcmp._util.files import cache_dir
from trtcmp._util.hardware import CLASSIC, RTX, find_gpu, installed_compilers

RANGE = {"shape": (2, 4), "min_shape": (1, 4), "max_shape": (32, 4)}
SIGNATURE = Signature(
    inputs=(
        TensorSpec(name="sample", dtype="float16", **RANGE),
        TensorSpec(name="timestep", dtype="float32", shape=(1,)),
    ),
    outputs=(TensorSpec(name="out", dtype="float16", **RANGE),),
    constants={},
    result=None,
)
ONNX = """
<ir_version: 9, opset_import: ["" : 19]>
tiny (float16[batch, 4] sample, float[1] timestep) => (float16[batch, 4] out) {
    shift = Cast<to = 10>(timestep)
    doubled = Add(sample, sample)
    out = Add(doubled, shift)
}
"""
VERSION = "1.2.3.4"


def model(inputs):
    return {"out": inputs["sample"] * 2 + inputs["timestep"].half()}


def call(batch=2, timestep=3.0):
    sample = torch.arange(batch * 4, dtype=torch.float16).reshape(batch, 4)
    return {"sample": sample, "timestep": torch.tensor([timestep])}


def on_device(inputs):
    return {name: tensor.to(cuda.device()) for name, tensor in inputs.items()}


def assert_right(outputs, inputs):
    expected = model({name: tensor.cpu() for name, tensor in inputs.items()})["out"]
    assert outputs["out"].dtype == torch.float16
    assert outputs["out"].tolist() == expected.tolist()


def plan_record(compiler, **changes):
    fields = {"path": "tiny.plan", "key": "k", "target": "sm89", "compiler_version": VERSION} | changes
    return Plan(compiler=compiler, optimization_level=3, **fields)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Yields the GPU, with `load()` to make an engine on it."""
    monkeypatch.setenv("TRTCMP_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "tiny.plan"
    path.write_bytes(b"tiny")

    @contextmanager
    def start(compiler=RTX, memory_bytes=1 << 30, **options):
        fake = FakePlan(model, SIGNATURE, **options)
        with fake_tensorrt(
            {b"tiny": fake}, compiler=compiler, version=VERSION, memory_bytes=memory_bytes
        ) as gpu:
            gpu.load = lambda signature=SIGNATURE, **changes: TensorRTEngine(
                path, plan_record(compiler, weight_streaming=fake.weight_streaming, **changes), signature
            )
            yield gpu

    return start


def real_engine(compiler, path):
    gpu, version = find_gpu(), installed_compilers().get(compiler)
    if version is None:
        pytest.skip(f"{compiler} is not installed")
    trt = importlib.import_module(compiler)
    if compiler == RTX and not hasattr(trt.ComputeCapability, gpu.target.upper()):
        pytest.skip(f"TensorRT-RTX does not support {gpu.target}")
    build_plan(trt, path, gpu.target)
    return TensorRTEngine(path, plan_record(compiler, target=gpu.target, compiler_version=version), SIGNATURE)


def build_plan(trt, path, target):
    logger = trt.Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    reader = trt.OnnxParser(network, logger)
    assert reader.parse(parser.parse_model(ONNX).SerializeToString())
    config, shapes = builder.create_builder_config(), builder.create_optimization_profile()
    shapes.set_shape("sample", RANGE["min_shape"], RANGE["shape"], RANGE["max_shape"])
    config.add_optimization_profile(shapes)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if trt.__name__ == RTX:
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
        config.num_compute_capabilities = 1
        assert config.set_compute_capability(getattr(trt.ComputeCapability, target.upper()), 0)
    path.write_bytes(builder.build_serialized_network(network, config))


@pytest.fixture(
    params=[
        *(pytest.param((compiler, False), id=f"stand-in {compiler}") for compiler in (CLASSIC, RTX)),
        *(pytest.param((compiler, True), id=compiler, marks=pytest.mark.gpu) for compiler in (CLASSIC, RTX)),
    ]
)
def engine(request, stand_in, tmp_path):
    compiler, real = request.param
    if real:
        engine = real_engine(compiler, tmp_path / "real.plan")
        yield engine
        engine.close()
    else:
        with stand_in(compiler) as gpu:
            yield gpu.load()


def test_replays_follow_their_inputs_and_agree_with_plain_calls(engine):
    for timestep in (1.0, 2.0, 3.0):
        inputs = on_device(call(timestep=timestep))
        assert_right(engine.run(inputs), inputs)
        assert_right(engine.enqueue(inputs), inputs)
    assert engine.uncapturable is None
    assert cuda.on_gpu(engine.run(inputs)["out"].device)


def test_inputs_come_from_anywhere_in_any_layout_and_type(engine):
    wide = torch.arange(9.0, dtype=torch.float64, requires_grad=True)
    for source in (wide, wide.to(cuda.device())):
        inputs = {"timestep": torch.tensor([5]), "sample": source[1:].reshape(4, 2).T}
        assert_right(outputs := engine.run(inputs), inputs)
        assert not outputs["out"].requires_grad


def test_each_context_of_a_split_plan_gets_the_communicator_and_no_graph(stand_in, tmp_path):
    with stand_in():
        engine = TensorRTEngine(tmp_path / "tiny.plan", plan_record(RTX), SIGNATURE, communicator="capsule")
        for inputs in (call(2), call(3)):
            assert_right(engine.run(inputs), inputs)
        assert [(binding.context._communicator, binding.graph) for binding in engine._bindings.values()] == [
            ("capsule", None)
        ] * 2


def test_an_output_can_be_the_next_input(engine):
    first = engine.run(call())["out"]
    again = call() | {"sample": first.clone()}
    assert_right(engine.run(call() | {"sample": first}), again)


def test_a_shape_first_seen_in_inference_mode_works_outside_it(engine):
    with torch.inference_mode():
        engine.run(call(5))
    assert_right(engine.run(call(5, 1.0)), call(5, 1.0))


def test_a_callers_graph_survives_calls_at_many_other_shapes(engine):
    inputs = on_device(call(3))

    def loop():
        sample = inputs["sample"]
        for step in (engine.enqueue, engine.run, engine.enqueue):
            sample = step(inputs | {"sample": sample})["out"] - 1
        return sample

    graph = cuda.capture(loop)
    for batch in (1, *range(4, 5 + MAX_SHAPES), 32):
        assert_right(engine.run(call(batch)), call(batch))
    inputs["sample"].fill_(1)
    graph.replay()
    assert graph.result.tolist() == [[22] * 4] * 3


def test_a_graph_refuses_inputs_on_the_host_and_cold_shapes(engine):
    with pytest.raises(cuda.CaptureError, match="sample, timestep from the host"):
        cuda.capture(lambda: engine.enqueue(call()))
    calls = [on_device(call(7)), on_device(call(6))]
    with pytest.raises(cuda.CaptureError, match="once before"):
        cuda.capture(lambda: engine.enqueue(calls.pop()))
    assert_right(engine.run(call()), call())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (call(33), r"sample has shape \(33, 4\).*\(1, 4\) to \(32, 4\)"),
        (call() | {"timestep": torch.tensor(1.0)}, r"timestep has shape \(\).*serves \(1,\)"),
        ({"sample": call()["sample"]}, "takes sample, timestep, and was given sample"),
    ],
)
def test_wrong_inputs_are_named(engine, inputs, message):
    with pytest.raises(InputError, match=message):
        engine.run(inputs)


def test_a_closed_engine_says_so(engine):
    engine.run(call())
    engine.close()
    engine.close()
    with pytest.raises(StageError, match="closed"):
        engine.run(call())


def test_profiling_times_layers_and_leaves_the_engine_capturable(engine):
    listing = profile(engine, call(4))
    assert listing.total_ms == pytest.approx(sum(layer.time_ms or 0 for layer in listing.layers))
    assert listing.total_ms > 0
    assert_right(engine.run(call(4)), call(4))
    assert engine.uncapturable is None


def test_a_warm_call_is_one_replay_with_no_wait_and_no_allocation(stand_in):
    with stand_in() as gpu:
        engine = gpu.load()
        engine.run(call())

        def counts():
            return gpu.synchronizations, gpu.used_bytes, gpu.tensorrt.calls["execute_async_v3"], gpu.captures

        before = counts()
        engine.run(call())
        assert (counts(), gpu.replays) == (before, 2)
        engine.enqueue(call())
        assert gpu.synchronizations == before[0]


def test_the_least_recently_used_shape_is_dropped(stand_in):
    with stand_in() as gpu:
        engine = gpu.load()
        for batch in range(3, 3 + 2 * MAX_SHAPES):
            engine.run(call(2))
            engine.run(call(batch))
        assert gpu.captures == 1 + 2 * MAX_SHAPES
        engine.run(call(3))
        assert gpu.captures == 2 + 2 * MAX_SHAPES


def test_memory_is_counted_and_all_given_back(stand_in):
    with stand_in(weights_bytes=10_000) as gpu:
        engine = gpu.load()
        assert engine.memory_bytes == 10_000 + SCRATCH_BYTES + 16 + 4 + 16
        engine.run(call(8))
        profile(engine, call())
        engine.close()
        assert gpu.used_bytes == 0
        gpu.tensorrt.refused.add("get_engine_stat")
        assert gpu.load().memory_bytes is None


def test_a_failed_capture_falls_back_once_and_says_why(stand_in, capsys):
    with stand_in(CLASSIC) as gpu:
        engine = gpu.load()
        gpu.tensorrt.breaks_capture = True
        for batch in (2, 2, 3):
            assert_right(engine.run(call(batch)), call(batch))
        assert "not permitted" in engine.uncapturable
        assert gpu.replays == 0
    assert capsys.readouterr().err.count("runs without a graph") == 1


def test_rtx_is_asked_whether_it_can_be_captured(stand_in):
    with stand_in() as gpu:
        gpu.tensorrt.refused.add("is_stream_capturable")
        engine = gpu.load()
        assert "TensorRT-RTX" in engine.uncapturable
        assert_right(engine.run(call()), call())
        assert gpu.captures == 0


@pytest.mark.parametrize("compiler", [CLASSIC, RTX])
def test_weights_larger_than_the_gpu_are_streamed_without_graphs(stand_in, compiler):
    with stand_in(compiler, memory_bytes=8 << 30, weights_bytes=20 << 30, weight_streaming=True) as gpu:
        engine = gpu.load()
        assert_right(engine.run(call()), call())
        assert 4 << 30 < engine.memory_bytes < 7 << 30
        assert engine.memory_bytes == pytest.approx(gpu.used_bytes, abs=2048)
        inputs = on_device(call())
        with pytest.raises(cuda.CaptureError, match="streams its weights"):
            cuda.capture(lambda: engine.enqueue(inputs))
        assert gpu.replays == 0


@pytest.mark.parametrize("compiler", [CLASSIC, RTX])
def test_a_plan_that_can_stream_but_fits_whole_keeps_its_graph(stand_in, compiler):
    # Three quarters hold the weights and their scratch, though not the scratch that streaming would add.
    sizes = {"memory_bytes": 4 << 20, "weights_bytes": 2 << 20, "scratch_bytes": 1 << 20}
    with stand_in(compiler, weight_streaming=True, **sizes) as gpu:
        engine = gpu.load()
        assert_right(engine.run(call()), call())
        assert (engine.streamed_bytes, engine.uncapturable, gpu.replays) == (0, None, 1)


def test_rtx_is_asked_about_a_plan_that_fits_whole_too(stand_in):
    with stand_in(weight_streaming=True) as gpu:
        gpu.tensorrt.refused.add("is_stream_capturable")
        engine = gpu.load()
        assert_right(engine.run(call()), call())
        assert "TensorRT-RTX" in engine.uncapturable and gpu.captures == 0


@pytest.mark.parametrize(("weights_bytes", "message"), [(9000, "out of memory"), (7000, "no room")])
def test_a_full_gpu_is_explained(stand_in, weights_bytes, message):
    with (
        stand_in(memory_bytes=8000, weights_bytes=weights_bytes) as gpu,
        pytest.raises(StageError, match=message),
    ):
        gpu.load()


REFUSALS = """Runtime deserialize_cuda_engine weight_streaming_budget_v2 create_runtime_config
create_runtime_cache set_runtime_cache create_execution_context set_input_shape infer_shapes get_tensor_shape
set_tensor_address execute_async_v3 report_layer_time create_engine_inspector get_engine_information"""


@pytest.mark.parametrize("method", REFUSALS.split())
def test_every_refusal_is_an_error_with_the_logged_reason(stand_in, method):
    with stand_in(weight_streaming=True) as gpu:
        gpu.tensorrt.refused.add(method)
        with pytest.raises(StageError, match=f"TensorRT could not .*{method} was refused"):
            profile(gpu.load(), call())


def test_rtx_compiles_each_shape_once_across_starts(stand_in, capsys):
    def compilations():
        with stand_in() as gpu:
            engine = gpu.load()
            at_start = gpu.tensorrt.compilations
            engine.run(call(5))
            engine.close()
            return at_start, gpu.tensorrt.compilations

    assert compilations() == (1, 2)
    assert compilations() == (0, 0)
    (saved,) = cache_dir("rtx-kernels").iterdir()
    saved.write_bytes(b"torn")
    assert compilations() == (1, 2)
    assert "compiled again" in capsys.readouterr().err
    assert compilations() == (0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"target": "sm120"}, "for sm120"), ({"compiler_version": "1.2.3.5"}, "1.2.3.5, and 1.2.3.4")],
)
def test_a_foreign_plan_is_refused_before_it_is_deserialized(stand_in, changes, message):
    with stand_in() as gpu:
        with pytest.raises(InputError, match=f"{message}.*trtcmp compile BUNDLE --target sm89"):
            gpu.load(**changes)
        assert not gpu.tensorrt.calls


@pytest.mark.parametrize(("content", "message"), [(b"", "missing or empty"), (b"torn", "magic tag")])
def test_a_damaged_plan_is_named(stand_in, tmp_path, content, message):
    (tmp_path / "tiny.plan").write_bytes(content)
    with stand_in() as gpu, pytest.raises((InputError, StageError), match=f"tiny.plan.*{message}"):
        gpu.load()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "noise"}, r"outputs are \['out'\], not \['noise'\]"),
        ({"dtype": "bfloat16"}, "out is float16, not bfloat16"),
        ({"shape": (2, 5)}, r"out has shape \(-1, 4\), not \(2, 5\)"),
    ],
)
def test_a_plan_that_differs_from_its_signature_is_refused(stand_in, changes, message):
    signature = SIGNATURE.with_(outputs=(SIGNATURE.outputs[0].with_(**changes),))
    with stand_in() as gpu, pytest.raises(InputError, match=message):
        gpu.load(signature)


@pytest.mark.parametrize(
    ("method", "message"), [("get_tensor_location", "on the host"), ("get_tensor_format", "row-major")]
)
def test_tensors_that_are_not_plain_device_memory_are_refused(stand_in, method, message):
    with stand_in() as gpu, pytest.raises(InputError, match=message):
        gpu.tensorrt.refused.add(method)
        gpu.load()


def test_without_a_gpu_the_engine_does_not_fall_back(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        TensorRTEngine(tmp_path / "tiny.plan", plan_record(RTX), SIGNATURE)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("is_available", False, "CUDA support"), ("current_device", 1, "first visible GPU")],
)
def test_a_gpu_that_torch_is_not_on_is_refused(stand_in, name, value, message):
    with stand_in() as gpu, pytest.raises(InputError, match=message):
        setattr(cuda.torch_cuda, name, lambda: value)
        gpu.load()


def test_real_tensorrt_reads_the_mapped_file_and_its_reason_reaches_the_user(tmp_path, capfd):
    trt, path = importlib.import_module(RTX), tmp_path / "real.plan"
    build_plan(trt, path, "sm89")  # which also shows that the GPU tests' plan builds
    path.write_bytes(path.read_bytes()[:64])
    capfd.readouterr()
    with fake_cuda(), pytest.raises(StageError, match=r"could not load the plan.*Error Code"):
        TensorRTEngine(path, plan_record(RTX, compiler_version=trt.__version__), SIGNATURE)
    assert capfd.readouterr().out == ""
