import gc
import io
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import trtcmp
from harness.building import stages_in_process
from harness.calling import image
from miniatures import image_transformers, unets
from tests.support.deploying import flip_a_byte, gpu_for
from tests.support.stock import PROMPT, STEPS, build_reference, command, same, saved_image, stock_image
from trtcmp import InputError
from trtcmp._core.device import cuda
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._util.errors import StageError

BUILT_WITH = {"guidance_scale": 4.0, "negative_prompt": "blur", "height": 8, "width": 8}


@pytest.fixture
def source(saved):
    return diffusers.DiffusionPipeline.from_pretrained(saved(unets.sd15))


@pytest.fixture
def stock(source):
    """With the scheduler that the bundle was built with."""
    source.scheduler = diffusers.DDIMScheduler.from_config(source.scheduler.config)
    return source


@pytest.fixture
def pipeline(shared):
    return trtcmp.load(shared, "reference")


def test_it_makes_the_very_images_that_were_judged(shared, tmp_path, capsys):
    trtcmp.compare(shared, tmp_path, prompt=PROMPT, seed=5, gate="none")
    capsys.readouterr()
    loaded = trtcmp.load(shared, variant="fp8")
    assert "No GPU was found, so fp8 runs as ONNX graphs on the CPU" in capsys.readouterr().err
    assert isinstance(loaded, diffusers.StableDiffusionPipeline)
    assert all(weight.is_meta for weight in loaded.unet.parameters())
    actual = image(loaded, PROMPT, seed=5)
    assert np.array_equal(actual, saved_image(tmp_path, side="fp8"))
    assert not np.array_equal(actual, saved_image(tmp_path, side="int8"))
    assert (loaded.trtcmp.runtime, loaded.trtcmp.loop_reason) == (
        "onnxruntime",
        "a fused loop was not asked for",
    )
    assert isinstance(loaded(PROMPT).images[0], Image.Image)


def test_a_calls_own_arguments_overrule_the_bundles(pipeline, stock):
    passed = {"guidance_scale": 9.0, "negative_prompt": "rain", "num_inference_steps": 2}
    assert same(image(pipeline, PROMPT, **passed), stock_image(stock, **BUILT_WITH | passed))
    plain = stock_image(stock, **BUILT_WITH | {"negative_prompt": None})
    assert same(image(pipeline, PROMPT, negative_prompt=None), plain)
    assert not same(image(pipeline, PROMPT), plain)
    with pytest.raises(InputError, match=r"takes sample as \(2, 4, 4, 4\), not \(2, 4, 8, 8\)"):
        pipeline(PROMPT, 16, 16)
    assert same(image(pipeline, PROMPT), stock_image(stock, **BUILT_WITH))


def test_a_callback_takes_the_stock_loop_and_can_change_the_latents(pipeline, stock):
    seen = []

    def halve(owner, step, timestep, tensors):
        seen.append(owner)
        return {"latents": tensors["latents"] / 2}

    actual = image(pipeline, PROMPT, callback_on_step_end=halve)
    assert seen == [pipeline] * STEPS
    assert same(actual, stock_image(stock, **BUILT_WITH, callback_on_step_end=halve))


def test_a_swapped_scheduler_and_a_users_generator_act_as_in_diffusers(pipeline, stock):
    before, kind = image(pipeline, PROMPT), diffusers.EulerAncestralDiscreteScheduler
    pipeline.scheduler = kind.from_config(pipeline.scheduler.config)
    stock.scheduler = kind.from_config(stock.scheduler.config)
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    options = BUILT_WITH | {"num_inference_steps": STEPS, "output_type": "np"}
    for _ in range(2):  # the second call goes on from the state that the first one left
        ours, wanted = (
            caller(PROMPT, generator=generator, **options).images[0] * 255
            for caller, generator in zip((pipeline, stock), generators, strict=True)
        )
        assert same(ours, wanted) and not same(ours, before)
    assert torch.equal(*(generator.get_state() for generator in generators))


def test_to_and_embeddings_and_from_pipe(pipeline, stock):
    wanted = image(pipeline, PROMPT)
    assert pipeline.to("cpu") is pipeline and pipeline.device.type == "cpu"
    assert pipeline.to(torch.float64).unet.dtype == torch.float64
    assert same(image(pipeline, PROMPT), wanted)
    pipeline.to(torch.float32)
    positive, negative = pipeline.encode_prompt(PROMPT, "cpu", 1, True, "blur")
    assert same(image(pipeline, prompt_embeds=positive, negative_prompt_embeds=negative), wanted)
    start = {"image": Image.new("RGB", (8, 8), "red"), "num_inference_steps": STEPS}
    ours, theirs = map(diffusers.AutoPipelineForImage2Image.from_pipe, (pipeline, stock))
    assert same(image(ours, PROMPT, **start), image(theirs, PROMPT, **start))


def test_what_could_not_reach_the_engines_is_refused(pipeline, tmp_path):
    with pytest.raises(InputError, match="Build a bundle with --lora"):
        pipeline.load_lora_weights(tmp_path)
    with pytest.raises(InputError, match="trtcmp pack"):
        pipeline.save_pretrained(tmp_path)


def test_threads_take_turns(pipeline):
    wanted = [image(pipeline, PROMPT, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(lambda seed: image(pipeline, PROMPT, seed=seed), range(4)))
    assert np.array_equal(actual, wanted)


def test_a_users_pipeline_is_given_back_as_it_was(shared, source):
    before = stock_image(source)
    assert trtcmp.load(shared, "int8", model=source) is source
    assert np.array_equal(image(source, PROMPT), image(trtcmp.load(shared, "int8"), PROMPT))
    with pytest.raises(InputError, match="on engines already"):
        trtcmp.load(shared, model=source)
    source.trtcmp.close()
    assert type(source) is diffusers.StableDiffusionPipeline and np.array_equal(stock_image(source), before)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_on_a_gpu_it_runs_the_plans_and_frees_them_when_it_is_dropped(shared, tmp_path, capsys):
    capsys.readouterr()
    with gpu_for(shared) as gpu:
        trtcmp.generate(shared, tmp_path / "out", prompt=PROMPT, loop="pipeline")
        gpu.tensorrt.calls.clear()
        loaded = trtcmp.load(shared, loop="fused").to(cuda.device())
        assert "No GPU" not in capsys.readouterr().err
        assert same(image(loaded, PROMPT), saved_image(tmp_path, side="out"))
        assert list(loaded.trtcmp.files) == ["fp8/unet.plan"] and loaded.trtcmp.loop_reason is None
        assert gpu.tensorrt.calls["execute_async_v3"] and gpu.used_bytes
        with pytest.raises(InputError, match="not on the unet engine's device"):
            image(loaded.to("cpu"), PROMPT)
        loaded.trtcmp.close()
        loaded = trtcmp.load(shared)
        assert same(image(loaded.to("cpu"), PROMPT), saved_image(tmp_path, side="out"))
        dropped = weakref.ref(loaded)
        del loaded
        gc.collect()
        gc.collect()  # what the first one's finalizers let go of
        assert dropped() is None and gpu.used_bytes == 0


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        (
            {"capability": (12, 0)},
            "compiled for sm89, and this Stand-in GPU is sm120.*compile .* --target sm120",
        ),
        ({"version": "9.9.0.1"}, r"and 9\.9\.0\.1 is installed.*trtcmp compile"),
        ({"compiler": "tensorrt", "version": "11.4.0.1"}, "TensorRT-RTX .*, which is not installed"),
        ({}, "fp8/unet.plan is altered"),
    ],
)
def test_a_plan_that_does_not_fit_is_never_deserialized(bundle, machine, message):
    if not machine:
        flip_a_byte(bundle / "fp8/unet.plan")
    with gpu_for(bundle, **machine) as gpu, pytest.raises(InputError, match=message):
        trtcmp.load(bundle)
    assert not gpu.tensorrt.calls


def test_the_environment_can_forbid_the_cpu(shared, monkeypatch):
    monkeypatch.setenv("TRTCMP_RUNTIME", "tensorrt")
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        trtcmp.load(shared)
    assert trtcmp.load(shared, runtime="auto").trtcmp.runtime == "onnxruntime"


def test_a_familys_own_way_of_calling_applies(saved, tmp_path):
    """Qwen-Image's prompts are padded to the engine's length, and its guidance has another name."""
    model = saved(image_transformers.qwen_image)
    bundle = build_reference(model, tmp_path / "b", height=16, width=16, guidance_scale=3.0)
    trtcmp.generate(bundle, tmp_path / "out", prompt=PROMPT)
    loaded, wanted = trtcmp.load(bundle), saved_image(tmp_path, side="out")
    assert np.array_equal(image(loaded, PROMPT), wanted)
    assert np.array_equal(image(loaded, PROMPT, true_cfg_scale=3.0), wanted)
    positive, mask = loaded.encode_prompt(PROMPT)
    unguided = image(loaded, PROMPT, true_cfg_scale=1.0)
    assert same(image(loaded, prompt_embeds=positive, prompt_embeds_mask=mask), unguided)


@pytest.mark.slow
def test_it_needs_neither_the_replaced_weights_nor_modelopt(shared, saved, tmp_path):
    source = shutil.copytree(saved(unets.sd15), tmp_path / "source")
    (source / "unet/diffusion_pytorch_model.safetensors").unlink()
    code = (
        f"import sys, trtcmp; pipeline = trtcmp.load({str(shared)!r}, model={str(source)!r}); pipeline('a');"
        "print([name for name in sys.modules if name.startswith(('modelopt', 'polygraphy'))])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
    assert "Exception ignored" not in done.stderr


@pytest.fixture(scope="module")
def pairs(built):
    """Its engines take two samples, no more and no fewer."""
    return built(unets.sd15, precision="none", batch_size=2, scheduler="euler-a", height=8, width=8)


def seeded(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def test_a_call_of_any_size_gives_the_images_that_generate_does(pairs, tmp_path):
    prompts = [PROMPT, "a dog", "a fox"]
    trtcmp.generate(pairs, tmp_path / "out", prompt=prompts)
    wanted, loaded = [saved_image(tmp_path, index, "out") for index in range(3)], trtcmp.load(pairs)
    assert np.array_equal(image(loaded, PROMPT), wanted[0])
    assert len(loaded(PROMPT).images) == len(loaded(PROMPT, output_type="pt", return_dict=False)[0]) == 1
    assert np.array_equal(
        [np.asarray(one) for one in loaded(prompts, generator=seeded(0, 1, 2)).images], wanted
    )
    positive, negative = loaded.encode_prompt(PROMPT, "cpu", 1, True)
    assert same(image(loaded, prompt_embeds=positive, negative_prompt_embeds=negative), wanted[0])
    with pytest.raises(InputError, match="generator has 2 items, but the call asks for 3"):
        loaded(prompts, generator=seeded(0, 1))


def test_images_per_prompt_apply_to_each_call(shared, tmp_path):
    options = {"pipeline_args": {"num_images_per_prompt": 2}}
    trtcmp.generate(shared, tmp_path / "out", prompt=[PROMPT, "a dog"], **options)
    loaded = trtcmp.load(shared, **options)
    actual = loaded([PROMPT, "a dog"], generator=seeded(0, 1, 2, 3)).images
    assert np.array_equal(actual, [saved_image(tmp_path, index, "out") for index in range(4)])
    assert len(loaded(PROMPT, num_images_per_prompt=1).images) == 1


def test_a_misspelt_pipeline_argument_is_refused(shared):
    with pytest.raises(InputError, match=r"takes no 'guidance_rescal'\. Did you mean 'guidance_rescale'"):
        trtcmp.load(shared, pipeline_args={"guidance_rescal": 0.5})


def test_calls_start_from_the_files_latents_unless_they_bring_their_own(pairs, tmp_path):
    rows = torch.randn(3, 4, 4, 4, generator=seeded(9)[0])
    np.save(latents := tmp_path / "latents.npy", rows)
    trtcmp.generate(pairs, tmp_path / "out", prompt=PROMPT, samples=3, latents=latents)
    wanted = [saved_image(tmp_path, index, "out") for index in range(3)]
    loaded = trtcmp.load(pairs, latents=latents)
    assert np.array_equal(loaded([PROMPT] * 3, generator=seeded(0, 1, 2)).images, wanted)
    assert np.array_equal(image(loaded, PROMPT, seed=2, latents=rows[2:]), wanted[2])


def test_a_pipeline_that_takes_no_latents_or_size_gets_both(built, tmp_path):
    bundle = built(unets.ddpm, precision="none", batch_size=2, scheduler="ddim", height=4, width=4)
    np.save(latents := tmp_path / "latents.npy", torch.randn(2, 3, 4, 4, generator=seeded(9)[0]))
    trtcmp.generate(bundle, tmp_path / "out", latents=latents)
    wanted = [saved_image(tmp_path, index, "out") for index in range(2)]
    assert np.array_equal(trtcmp.load(bundle, latents=latents)().images, wanted)


def test_a_gpu_without_fp8_gets_the_variant_that_it_can_run(bundle):
    with gpu_for(bundle, capability=(8, 0)), pytest.raises(InputError, match=r"int8/unet\.plan") as error:
        trtcmp.load(bundle)
    with stages_in_process(real_plans=False):
        _, *advised = str(error.value).split("`")[1].split()
        assert command(*advised) == 0
    with gpu_for(bundle, capability=(8, 0)):
        loaded = trtcmp.load(bundle)
        assert loaded.trtcmp.variant == "int8"
        loaded.trtcmp.close()
        with pytest.raises(InputError, match=r"fp8 cannot run here: this GPU \(sm80\) has no FP8") as error:
            trtcmp.load(bundle, "fp8")
    assert "trtcmp compile" not in str(error.value)


def test_nan_raises_with_its_step(pipeline, monkeypatch):
    def run(self, inputs, original=OnnxEngine.run):
        return {name: tensor * np.nan for name, tensor in original(self, inputs).items()}

    monkeypatch.setattr(OnnxEngine, "run", run)
    with pytest.raises(StageError, match="reference gave NaN in unet's output at step 1"):
        image(pipeline, PROMPT)
    with pytest.raises(StageError, match="NaN or infinity in unet's output"):
        image(diffusers.AutoPipelineForText2Image.from_pipe(pipeline), PROMPT, **BUILT_WITH)


def test_nan_from_a_vae_in_pytorch_raises_too(pipeline):
    pipeline.vae.decoder.conv_out.bias.data[0] = torch.nan
    with pytest.raises(StageError, match="NaN in vae's output"):
        pipeline(PROMPT)


@pytest.mark.parametrize("loop", ["pipeline", "fused"])
def test_the_progress_bar_reaches_its_end(shared, loop):
    loaded = trtcmp.load(shared, loop=loop)
    loaded.set_progress_bar_config(file=(shown := io.StringIO()))
    loaded(PROMPT)
    assert f"{STEPS}/{STEPS}" in shown.getvalue().split("\r")[-1]


def test_a_refused_shape_is_named_by_its_cause(pipeline):
    chunks = [torch.cat([half] * 2, 1) for half in pipeline.encode_prompt(PROMPT, "cpu", 1, True)]
    tokens = pipeline.tokenizer.model_max_length
    refused = {
        "prompt": (
            f"{2 * tokens} tokens, but the unet engine takes {tokens}",
            {"prompt_embeds": chunks[0], "negative_prompt_embeds": chunks[1]},
        ),
        "height": ("not built for an output of this size", {"prompt": PROMPT, "height": 16}),
        "guidance_scale": (
            "guidance on or off",
            {"prompt": PROMPT, "guidance_scale": 1.0, "negative_prompt": None},
        ),
        "cross_attention_kwargs": (
            "set_adapters",
            {"prompt": PROMPT, "cross_attention_kwargs": {"scale": 0.5}},
        ),
    }
    for option, (message, arguments) in refused.items():
        with pytest.raises(InputError, match=message) as refusal:
            pipeline(**arguments)
        assert refusal.value.option == option


def test_two_prompts_without_guidance_fit_an_engine_for_one_with_it(pipeline, stock):
    def images(caller):
        generator = torch.Generator().manual_seed(3)
        options = BUILT_WITH | {"guidance_scale": 1.0, "negative_prompt": None, "num_inference_steps": STEPS}
        return caller([PROMPT, "a cat"], generator=generator, output_type="np", **options).images * 255

    assert same(images(pipeline), images(stock))
