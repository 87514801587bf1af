"""The corrections lower the error that they are for, and are kept only if a trial shows it."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

from harness.building import build
from miniatures import image_transformers, unets
from tests.support.fake_cuda import fake_cuda
from trtcmp._build import source_model
from trtcmp._bundle.bundle import open_bundle
from trtcmp._config.sampling import Sampling
from trtcmp._core.device import cuda
from trtcmp._core.graph.epilogue import Offsets, add_offsets
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.session import open_session
from trtcmp._core.pipelines.generation import guided
from trtcmp._core.quantization import corrections, simulation
from trtcmp._core.quantization.corrections import Candidates, Denoiser, correct, trial
from trtcmp._core.quantization.moments import gather_moments
from trtcmp._core.quantization.quantize import layer_candidates
from trtcmp._core.quantization.quantizers import Scales, pack, to_scale, unpack
from trtcmp._core.quantization.recipes import load_recipe
from trtcmp._core.quantization.rounding import round_weight
from trtcmp._core.quantization.statistics import (
    CalibrationInput,
    InputReservoir,
    Statistics,
    is_held_out,
    kept_calls,
)
from trtcmp._core.quantization.workload import KeptCalls, planned_calls


def correlated(channels, batch=8):
    """Make inputs like activations: smooth in space, correlated across channels, and with a mean."""
    coarse = nn.functional.interpolate(torch.randn(batch, 3, 4, 4), size=12, mode="bilinear")
    mixing = torch.randn(channels, 3, 1, 1, generator=torch.Generator().manual_seed(0))
    return nn.functional.conv2d(coarse, mixing) + 0.1 * torch.randn(batch, channels, 12, 12) + 1


def scales_for(layer, x, precision):
    ranges = (x.abs().max(), layer.weight.detach().abs().max())
    return Scales(precision, *(to_scale(amax, precision, torch.float32) for amax in ranges), None)


def moments_of(layer, x):
    ((_, moments),) = gather_moments(nn.Sequential(layer), ["0"], lambda: layer(x), {})
    return moments


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_a_layer_whose_input_never_varies_is_rounded_to_the_nearest():
    """As a video model's image embedding is, when it is given no image."""
    layer, x = nn.Linear(64, 16), torch.randn(64).expand(729, -1)
    scales = scales_for(layer, x, "int8")
    moments = moments_of(layer, x)
    codes = round_weight(layer.weight, scales, moments.channels(scales), moments.taps)["weight"]
    assert torch.equal(codes.float(), (layer.weight / scales.weight).round())


@pytest.mark.parametrize(
    "options",
    [{"padding": 1}, {"stride": 2}, {"dilation": 2, "padding": 2}, {"groups": 2, "padding": 1}],
    ids=str,
)
def test_mean_output_is_the_layers_own(options):
    layer, x = nn.Conv2d(8, 6, 3, bias=False, **options), correlated(8)
    scales = scales_for(layer, x, "fp8")
    moments = moments_of(layer, x)
    torch.testing.assert_close(moments.mean_output(layer.weight, scales), layer(x).mean((0, 2, 3)))


@pytest.mark.parametrize("bias", [True, False])
def test_moments_follow_a_later_smoothing(bias):
    layer, x, factors = nn.Linear(8, 4, bias), torch.randn(64, 8) + 1, torch.rand(8) + 0.5
    scales, moments = replace(scales_for(layer, x, "int8"), smoothing=factors), moments_of(layer, x)
    smoothed = x * factors
    centred = smoothed - smoothed.mean(0) * bias
    torch.testing.assert_close(moments.channels(scales)[0], centred.T @ centred, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(moments.mean_output(layer.weight, scales), layer.weight @ smoothed.mean(0))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_compensated_rounding_beats_nearest_on_unseen_inputs(precision):
    layer, x, unseen = nn.Conv2d(80, 16, 3), correlated(80), correlated(80)
    scales = scales_for(layer, x, precision)
    moments = moments_of(layer, x)

    def error(packed):
        change = nn.functional.conv2d(unseen, unpack(packed, scales.weight) - layer.weight)
        return (change - change.mean((0, 2, 3), keepdim=True)).norm()

    compensated = round_weight(layer.weight, scales, moments.channels(scales), moments.taps)
    assert error(compensated) < 0.3 * error(pack(layer.weight, scales.weight, precision))


@pytest.mark.parametrize(("precision", "kernel"), [("int8", 1), ("fp8", 2)])
@pytest.mark.parametrize("gpu", [fake_cuda, pytest.param(nullcontext, marks=pytest.mark.gpu)])
def test_a_gpu_replays_the_rounding_that_the_host_does(gpu, precision, kernel):
    layer, x = nn.Conv2d(270, 16, kernel), correlated(270)
    scales = scales_for(layer, x, precision)
    moments = moments_of(layer, x)
    expected = round_weight(layer.weight, scales, moments.channels(scales), moments.taps)["weight"].float()
    with gpu(), mock.patch.object(cuda, "capture", wraps=cuda.capture) as capture:
        channels, taps = (t.to(cuda.device()) for t in (*moments.channels(scales), moments.taps))
        actual = round_weight(layer.weight, scales, [channels], taps)["weight"].float()
    assert capture.call_count == 1
    # A tie that falls the other way changes the rest of its output channel.
    assert (actual == expected).flatten(1).all(1).sum() >= 12
    assert (
        not (pack(layer.weight, scales.weight, precision)["weight"].float() == expected)
        .flatten(1)
        .all(1)
        .any()
    )


@pytest.mark.parametrize(("room_for", "passes"), [(5, [5]), (2, [2, 2, 1, 2, 2, 1])])
def test_moments_are_gathered_once_if_the_host_has_room(monkeypatch, room_for, passes):
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))), torch.randn(4, 16)
    monkeypatch.setattr("trtcmp._core.quantization.moments.spare_host_bytes", lambda: room_for * 4 * 16 * 16)
    watched, known, names = [], {}, list("01234")

    def replay():
        watched.append(sum(len(layer._forward_pre_hooks) for layer in model))
        model(x)

    for _ in ("fp8", "int8"):
        assert [
            name for name, moments in gather_moments(model, names, replay, known) if moments.seen
        ] == names
    assert watched == passes


@pytest.mark.parametrize("host_bytes", [0, 1 << 20])
def test_a_simulation_rounds_each_weight_once_and_restores_it(monkeypatch, host_bytes):
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))), torch.randn(4, 16)
    model[2].weight = model[1].weight
    layers = {name: simulation.QuantizedLayer(scales_for(model[int(name)], x, "fp8")) for name in "01"}
    monkeypatch.setattr(simulation, "spare_host_bytes", lambda: host_bytes)
    exact, tied = model(x), model[2].weight.clone()
    with (
        mock.patch.object(simulation, "round_trip", wraps=simulation.round_trip) as rounded,
        pytest.raises(KeyboardInterrupt),
        simulation.simulated(model, layers),
    ):
        assert not any(torch.equal(model(x), exact) for _ in range(3))
        assert torch.equal(model[2].weight, tied) and not torch.equal(model[1].weight, tied)
        raise KeyboardInterrupt
    assert rounded.call_count == 2
    assert torch.equal(model(x), exact) and model[2].weight is model[1].weight


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_the_default_recipe_takes_no_more_calls_than_a_default_calibration(saved, tmp_path, precision):
    """FLUX is calibrated on 32 samples of 28 steps."""
    recipe = load_recipe("default")
    assert planned_calls(recipe, precision, KeptCalls(24 * 28, 8 * 28), linear=True) <= 32 * 28
    with mock.patch.object(source_model, "run_call", wraps=source_model.run_call) as calls:
        build(
            saved(image_transformers.flux),
            tmp_path / "b",
            precision=precision,
            calibration_size=4,
            **image_transformers.SIZE,
        )
    assert 0 < calls.call_count <= planned_calls(recipe, precision, KeptCalls(3 * 3, 3), linear=True)


@pytest.mark.parametrize(("held_out_sign", "kept"), [(1, True), (-1, False)])
def test_a_correction_is_kept_only_if_it_helps_on_held_out_trajectories(tmp_path, held_out_sign, kept):
    model = nn.Sequential(nn.Conv2d(8, 4, 3, padding=1))
    reservoir = InputReservoir(tmp_path / "calls", 1 << 30)
    for trajectory in range(4):
        for step in range(3):
            x = correlated(8, batch=1)
            expected = model(x) + (held_out_sign if is_held_out(trajectory) else 1) * step
            reservoir.offer(
                "unet",
                trajectory,
                {"x": x, "timestep": torch.tensor([10.0 * step])},
                {"output": expected},
            )
    denoiser = Denoiser(
        model, lambda inputs: {"output": model(inputs["x"])}, kept_calls(tmp_path / "calls", "unet")
    )
    corrected = correct(
        denoiser, {"0": Candidates(scales_for(model[0], 2 * x, "int8"))}, ["output"], tmp_path
    )
    assert corrected.trials["output"].kept is kept
    if kept:
        np.testing.assert_allclose(corrected.offsets.at(15.0), np.full((1, 4, 1, 1), 1.5), atol=0.05)
    else:
        assert corrected.offsets is None


@pytest.mark.parametrize(("held_out_width", "kept", "amax"), [(1, True, 1), (1.02, True, 1), (4, False, 8)])
def test_int8_ranges_leave_out_the_last_steps_unless_held_out_ones_suffer(
    tmp_path, held_out_width, kept, amax
):
    model, reservoir = nn.Sequential(nn.Conv2d(16, 4, 1)), InputReservoir(tmp_path / "calls", 1 << 30)
    statistics = Statistics("unet")
    for trajectory, step in product(range(4), range(5)):
        x = torch.rand(1, 16, 128, 128) * (held_out_width if is_held_out(trajectory) else 1)
        x[0, 0, 0, 0] = 8.0 * (step == 4)
        with statistics.watching(model, call=step, counting=not is_held_out(trajectory)):
            reservoir.offer("unet", trajectory, {"x": x}, {"output": model(x)})
    denoiser = Denoiser(
        model, lambda inputs: {"output": model(inputs["x"])}, kept_calls(tmp_path / "calls", "unet")
    )
    recipe = load_recipe({"corrections": ["ranges"]})
    candidates = layer_candidates(model[0], "0", statistics.tensors(), recipe, "int8", torch.float32)
    corrected = correct(denoiser, {"0": candidates}, recipe.corrections, tmp_path)
    assert corrected.trials["ranges"].kept is kept
    assert float(corrected.layers["0"].scales.input) * 127 == pytest.approx(amax, rel=1e-3)


@pytest.mark.parametrize(("guidance_scale", "error"), [(None, 7.5 * 2 - 6.5), (3, 3 * 2 - 2), (1, 2.5**0.5)])
def test_errors_are_judged_after_guidance(tmp_path, guidance_scale, error):
    reservoir, x = InputReservoir(tmp_path / "calls", 1 << 30), torch.zeros(2, 4)
    for trajectory in range(2):
        reservoir.offer("unet", trajectory, {"x": x}, {"output": x + torch.tensor([[1.0], [2.0]])})
    with_guidance = partial(guided, unets.sd15(), Sampling(guidance_scale=guidance_scale))
    calls = kept_calls(tmp_path / "calls", "unet")
    denoiser = Denoiser(nn.Identity(), lambda inputs: {"output": inputs["x"]}, calls, with_guidance)
    assert correct(denoiser, {}, ["output"], tmp_path).trials["output"].error_before == pytest.approx(error)


def test_errors_are_judged_after_guidance_that_takes_two_calls(tmp_path):
    reservoir, x = InputReservoir(tmp_path / "calls", 1 << 30), torch.zeros(1, 4)
    for trajectory, step, error in product(range(2), range(2), (2.0, 1.0)):  # the conditional call first
        inputs = {"hidden_states": x, "timestep": torch.tensor([float(step)])}
        reservoir.offer("transformer", trajectory, inputs, {"output": x + error})
    sampling = Sampling(pipeline_args={"true_cfg_scale": 3})
    with_guidance = partial(guided, image_transformers.flux(), sampling)
    calls = kept_calls(tmp_path / "calls", "transformer")
    denoiser = Denoiser(nn.Identity(), lambda inputs: {"output": x}, calls, with_guidance)
    assert correct(denoiser, {}, ["output"], tmp_path).trials["output"].error_before == pytest.approx(
        3 * 2 - 2
    )


def test_compensated_nvfp4_beats_nearest_on_unseen_inputs():
    layer, (x, unseen) = nn.Linear(80, 16), (correlated(80).movedim(1, -1) for _ in range(2))
    scales = scales_for(layer, x, "nvfp4")
    moments = moments_of(layer, x)

    def error(packed):
        change = unseen.flatten(0, 2) @ (unpack(packed, scales.weight) - layer.weight).T
        return (change - change.mean(0)).norm()

    compensated = round_weight(layer.weight, scales, moments.channels(scales), moments.taps)
    assert error(compensated) < 0.5 * error(pack(layer.weight, scales.weight, "nvfp4"))


@pytest.mark.parametrize(("axis", "shape"), [(1, (5, 3, 2, 2)), (2, (5, 4, 3))])
def test_the_graph_interpolates_offsets_between_timesteps(tmp_path, axis, shape):
    x, timestep = (ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT)) for name in ("x", "timestep"))
    node = ir.node("Identity", [x], outputs=[ir.Value(name="output", type=x.type)])
    graph = ir.Graph([x, timestep], node.outputs, nodes=[node], opset_imports={"": 20}, name="g")
    table = np.array([[1, 2, 3], [3, 2, 1], [0, 0, 8]], np.float32)
    add_offsets(graph, timestep, Offsets(np.array([100.0, 200.0, 600.0]), table, axis, len(shape)))
    session = open_session(ir.Model(graph, ir_version=10), tmp_path, optimize=False)
    feeds = {"x": np.ones(shape, np.float32), "timestep": np.array([0, 150, 200, 500, 999], np.float32)}
    actual = np.moveaxis(session.run(["output"], feeds)[0], axis, -1).reshape(5, -1, 3)
    expected = np.array([[1, 2, 3], [2, 2, 2], [3, 2, 1], [0.75, 0.5, 6.25], [0, 0, 8]]) + 1
    np.testing.assert_allclose(actual, np.broadcast_to(expected[:, None], actual.shape), atol=1e-5)


def test_the_default_keeps_stocks_layers_and_its_convs_and_products(built):
    def summary(**options):
        bundle = open_bundle(built(unets.ddpm, precision="int8", **options))
        unet = bundle.manifest.variants["int8"].components["unet"]
        counts = Counter(node.op_type for node in load_graph(bundle.file(unet.onnx)).graph)
        return unet, [counts[op] for op in ("Conv", "MatMul", "Gemm", "QuantizeLinear", "DequantizeLinear")]

    (stock, stock_counts), (default, default_counts) = summary(recipe="stock"), summary()
    assert (default.quantized, default_counts) == (stock.quantized, stock_counts)
    assert not stock.corrections
    assert set(default.corrections) >= {"bias", "rounding", "ranges", "output"}


@pytest.mark.parametrize(("gain_db", "kept"), [(0.2, False), (0.45, True)])
def test_rounding_and_bias_stay_if_they_win_only_together(tmp_path, monkeypatch, gain_db, kept):
    """Each gains `gain_db`, against a noise of 0.6 dB on the one trajectory that is held out."""

    def drifts(denoiser, layers, calls):
        return {(calls[0].trajectory, 0, "output"): torch.tensor([10 ** (-gain_db * len(layers) / 20)])}

    monkeypatch.setattr(corrections, "_fit_rounding_and_bias", lambda *_: dict.fromkeys)
    monkeypatch.setattr(corrections, "_drifts", drifts)
    denoiser = Denoiser(
        nn.Identity(), None, [CalibrationInput(None, trajectory, 0) for trajectory in range(4)]
    )
    corrected = correct(denoiser, {}, ["rounding", "bias"], tmp_path)
    assert [result.kept for result in corrected.trials.values()] == [kept, kept]
    assert list(corrected.layers) == (["rounding", "bias"] if kept else [])


def test_offsets_stay_for_a_small_gain_since_their_trial_has_little_noise(tmp_path):
    """A sampler removes most of a scattered error and none of a shift, so this gain is worth much more."""
    x, scattered = torch.zeros(1, 1, 2, 2), torch.tensor([[1.0, -1.0], [-1.0, 1.0]])
    reservoir = InputReservoir(tmp_path / "calls", 1 << 30)
    for trajectory in range(4):
        reservoir.offer(
            "unet", trajectory, {"x": x, "timestep": torch.ones(1)}, {"output": x + scattered + 0.15}
        )
    denoiser = Denoiser(nn.Identity(), lambda inputs: {"output": x}, kept_calls(tmp_path / "calls", "unet"))
    actual = correct(denoiser, {}, ["output"], tmp_path).trials["output"]
    assert actual.error_before / actual.error_after == pytest.approx((1 + 0.15**2) ** 0.5)  # 0.1 dB
    assert actual.kept


@pytest.mark.parametrize(
    ("gain_db", "trajectories", "allowed_loss_db", "kept"),
    [(0.4, 1, 0, False), (0.8, 1, 0, True), (0.4, 9, 0, True), (-0.6, 1, 1, False), (-0.6, 9, 1, True)],
)
def test_a_change_must_win_by_more_than_the_noise(gain_db, trajectories, allowed_loss_db, kept):
    calls = [
        CalibrationInput(None, trajectory, step) for trajectory in range(trajectories) for step in range(3)
    ]
    assert trial(1.0, 10 ** (-gain_db / 20), calls, allowed_loss_db).kept is kept
