"""SDXL 1.0's architecture at full size, with random weights: its cost, and no download."""

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

_UNET = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),  # diffusers reads these as numbers of heads
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
VAE = {
    "sample_size": 1024,
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "scaling_factor": 0.13025,
}
_SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "steps_offset": 1}


def make_pipeline(dtype=torch.float16):
    """3.47 billion parameters, made in `dtype` from the start: 6.5 GiB in 16 bits."""
    letters = sorted(ByteLevel.alphabet())  # prompts are spelled out, and padded to 77 tokens as always
    words = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    vocabulary = {word: index for index, word in enumerate(words)}
    end = len(words) - 1

    def clip(kind, width, layers, activation):
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
        depth = {"num_hidden_layers": layers, "num_attention_heads": width // 64, "hidden_act": activation}
        tokens = {"vocab_size": 49408, "bos_token_id": 0, "eos_token_id": end, "pad_token_id": end}
        return kind(transformers.CLIPTextConfig(**sizes, **depth, **tokens))

    default = torch.get_default_dtype()
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        models = {
            "unet": diffusers.UNet2DConditionModel(**_UNET),
            "vae": diffusers.AutoencoderKL(**VAE),
            "text_encoder": clip(transformers.CLIPTextModel, 768, 12, "quick_gelu"),
            "text_encoder_2": clip(transformers.CLIPTextModelWithProjection, 1280, 32, "gelu"),
        }
    finally:
        torch.set_default_dtype(default)
    with torch.device("cpu"):  # its tables hold values even when the models are made on the meta device
        scheduler = diffusers.EulerDiscreteScheduler(timestep_spacing="leading", **_SCHEDULE)
    return diffusers.StableDiffusionXLPipeline(
        **{name: model.eval() for name, model in models.items()},
        tokenizer=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        tokenizer_2=transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77),
        scheduler=scheduler,
    )
