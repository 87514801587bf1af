"""Train the toy of miniatures/toy.py from nothing: its VAE, its text encoder and transformer, and a LoRA.

    python -m benchmarks.train_toy FOLDER     # FOLDER then replaces miniatures/toy_weights
    python -m benchmarks.train_toy --check    # only measure the weights that are there

It ends by measuring how often the toy draws what captions that it never saw ask for.
"""

import argparse
import time
from functools import partial
from pathlib import Path
from unittest import mock

import diffusers
import numpy as np
import peft
import torch
import transformers
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn import functional

from miniatures import scenes, toy
from miniatures.image_transformers import t5_encoder
from trtcmp._util.console import quiet_libraries

TEXT_WIDTH, WIDTH, TOKENS, BATCH = 32, 80, 9, 32
VAE_STEPS, TRANSFORMER_STEPS, LORA_STEPS = 2500, 4000, 500
WORDS = [*scenes.COLOURS, *scenes.SHAPES, *scenes.RELATIONS]
DROPPED_CAPTIONS = 0.12  # so that guidance has an unconditional branch


def word_tokenizer():
    """CLIP's tokenizer, with the captions' words whole. It spells any other word letter by letter."""
    letters = sorted(ByteLevel.alphabet())
    pieces = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=TOKENS)
    tokenizer.add_tokens(WORDS)
    return tokenizer


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", *(f"\u2581{word}" for word in ("a", *WORDS))]
    return transformers.T5Tokenizer(
        vocab=[(piece, -1.0) for piece in pieces], extra_ids=0, model_max_length=512
    )


def untrained_pipeline():
    tokenizer = word_tokenizer()
    text_config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        projection_dim=TEXT_WIDTH,
        intermediate_size=2 * TEXT_WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    text_encoder = transformers.CLIPTextModelWithProjection(text_config)
    torch.nn.init.normal_(text_encoder.get_input_embeddings().weight, std=0.5)
    silent_t5 = t5_encoder(2 * TEXT_WIDTH)  # gives zeros, which is what SD3 uses when T5 is left out
    torch.nn.init.zeros_(silent_t5.encoder.final_layer_norm.weight)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=scenes.SIDE // 2,
        in_channels=4,
        out_channels=4,
        num_layers=4,
        num_attention_heads=WIDTH // 16,
        attention_head_dim=16,
        joint_attention_dim=2 * TEXT_WIDTH,
        pooled_projection_dim=2 * TEXT_WIDTH,
        caption_projection_dim=WIDTH,
        pos_embed_max_size=16,
        qk_norm="rms_norm",
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        block_out_channels=(16, 16),
        norm_num_groups=2,
        mid_block_add_attention=False,
        sample_size=scenes.SIDE,
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=2.0),
        vae=vae,
        text_encoder=text_encoder,
        text_encoder_2=text_encoder,
        text_encoder_3=silent_t5,
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        tokenizer_3=t5_tokenizer(),
    )


def drawings(count, random, pale=False):
    """Captions, and their pictures as (count, 3, SIDE, SIDE) from -1 to 1."""
    chosen = [
        scenes.TRAINING_SCENES[index] for index in random.integers(len(scenes.TRAINING_SCENES), size=count)
    ]
    pixels = torch.from_numpy(np.stack([scenes.draw(scene, random, pale) for scene in chosen]))
    return [scene.caption for scene in chosen], pixels.permute(0, 3, 1, 2) / 127.5 - 1


def optimize(label, optimizers, steps, loss_of_a_batch):
    """Warm up, hold the rate, then let it fall to zero over the last 60% of the steps."""

    def rate(step):
        return min((step + 1) / 50, 1, (steps - step) / (0.6 * steps))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    weights = [weight for optimizer in optimizers for weight in optimizer.param_groups[0]["params"]]
    started, losses = time.process_time(), []
    for step in range(1, steps + 1):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of_a_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        losses.append(loss.item())
        if step % 100 == 0 or step == steps:
            seconds = time.process_time() - started
            print(f"{label} {step}/{steps}: loss {np.mean(losses[-100:]):.4f}, {seconds:.0f} s", flush=True)


def train_vae(vae, pictures):
    def loss():
        batch = pictures[torch.randint(len(pictures), (12,))]
        posterior = vae.encode(batch).latent_dist
        error = vae.decode(posterior.sample()).sample.float() - batch
        return error.abs().mean() + 4 * error.square().mean() + 1e-6 * posterior.kl().float().mean()

    optimize("VAE", [torch.optim.AdamW(vae.parameters(), 4e-3, (0.9, 0.95))], VAE_STEPS, loss)
    with torch.no_grad():
        latents = vae.encode(pictures[torch.randperm(len(pictures))[:512]]).latent_dist.mean
    vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())


@torch.no_grad()
def encode(vae, pictures):
    latents = torch.cat([vae.encode(batch).latent_dist.mean for batch in pictures.split(64)])
    return (latents - vae.config.shift_factor) * vae.config.scaling_factor


def flow_loss(pipeline, captions, latents):
    """Rectified flow on one random batch, with the text put together as the pipeline does it."""
    chosen = torch.randint(len(latents), (BATCH,))
    prompts = [captions[index] if torch.rand(()) > DROPPED_CAPTIONS else "" for index in chosen]
    tokens = pipeline.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
    text = pipeline.text_encoder(tokens, output_hidden_states=True)
    words = functional.pad(text.hidden_states[-2].repeat(1, 1, 2), (0, 0, 0, 1))  # and one T5 token of zeros
    clean, sigma = latents[chosen], (torch.randn(BATCH) * 1.2 + 0.6).sigmoid()
    noise = torch.randn_like(clean)
    # N equal keys act as one whose logit is raised by log N. So this teaches every max_sequence_length.
    bias = torch.zeros(BATCH, 1, 1, clean[0, 0].numel() // 4 + TOKENS + 1)
    bias[:, 0, 0, -1] = torch.rand(BATCH) * np.log(512)
    attention = partial(functional.scaled_dot_product_attention, attn_mask=bias)
    with mock.patch.object(functional, "scaled_dot_product_attention", attention):
        velocity = pipeline.transformer(
            clean.lerp(noise, sigma.view(-1, 1, 1, 1)), words, text.text_embeds.repeat(1, 2), sigma * 1000
        ).sample
    return functional.mse_loss(velocity.float(), noise - clean)


def train_transformer(pipeline, captions, latents):
    """Muon takes the blocks' matrices, and AdamW everything else."""
    matrices = [weight for weight in pipeline.transformer.transformer_blocks.parameters() if weight.ndim == 2]
    everything = {*pipeline.transformer.parameters(), *pipeline.text_encoder.parameters()}
    optimizers = [
        torch.optim.Muon(matrices, 3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(list(everything - set(matrices)), 2e-3, (0.9, 0.95), fused=True),
    ]
    optimize("Transformer", optimizers, TRANSFORMER_STEPS, partial(flow_loss, pipeline, captions, latents))


def saved_pipeline(folder):
    path = folder / toy.FOLDER.name
    return diffusers.StableDiffusion3Pipeline.from_pretrained(path, dtype=torch.float32)


def train_pipeline(folder):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    pipeline = untrained_pipeline()
    captions, dark = drawings(16000, random)
    _, pale = drawings(4000, random, pale=True)
    train_vae(pipeline.vae, torch.cat([dark[:8000], pale]))
    train_transformer(pipeline, captions, encode(pipeline.vae, dark))
    pipeline.to(torch.float16).save_pretrained(folder / toy.FOLDER.name)


def train_lora(folder):
    torch.manual_seed(1)
    pipeline = saved_pipeline(folder)
    captions, pale = drawings(4000, np.random.default_rng(1), pale=True)
    pipeline.text_encoder.requires_grad_(False)
    targets = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "norm1.linear"]
    pipeline.transformer.add_adapter(peft.LoraConfig(r=16, lora_alpha=16, target_modules=targets))
    weights = [weight for weight in pipeline.transformer.parameters() if weight.requires_grad]
    optimizer = torch.optim.Muon(weights, 8e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    optimize(
        "LoRA", [optimizer], LORA_STEPS, partial(flow_loss, pipeline, captions, encode(pipeline.vae, pale))
    )
    tensors = peft.get_peft_model_state_dict(pipeline.transformer)
    save_file({f"transformer.{name}": tensors[name].half() for name in tensors}, folder / toy.PALE_LORA.name)


def check(folder):
    pipeline = saved_pipeline(folder)
    pipeline.set_progress_bar_config(disable=True)
    captions = [scene.caption for scene in scenes.UNSEEN_SCENES]

    def row(label, **arguments):
        pictures = toy.generate(pipeline, captions, **arguments)
        right = sum(map(scenes.shows, pictures, captions))
        print(f"| {label} | {right} of {len(captions)} | {np.median(pictures):.0f} |", flush=True)

    print("| The toy | Unseen captions drawn right | Background level |\n|---|--:|--:|")
    row("No guidance", guidance_scale=1.0)
    row("Guidance 3")
    pipeline.load_lora_weights(folder, weight_name=toy.PALE_LORA.name)
    row("Guidance 3, with the LoRA")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", type=Path, nargs="?")
    source.add_argument("--check", action="store_true")
    options = parser.parse_args()
    quiet_libraries()
    if options.folder:
        train_pipeline(options.folder)
        train_lora(options.folder)
    check(options.folder or toy.WEIGHTS)


if __name__ == "__main__":
    main()
