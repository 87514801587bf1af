"""What each column of the page's tables means, by the column's title."""

from typing import Literal, NamedTuple


class Help(NamedTuple):
    """A column's meaning, which way is better, and what its figures can be held against."""

    meaning: str
    better: Literal["higher", "lower"] | None = None
    scale: str = ""


HELP = {
    "gates": Help("Whether the variant passed every check that could be measured. Gates, below, lists them."),
    "size": Help("The width and height of the samples. The ends of the engines' shape ranges get a few."),
    "adapter": Help("The LoRA of --lora-dir that both the reference and the variant had swapped in."),
    "PSNR dB": Help(
        "Peak signal-to-noise ratio: how close the pixels are to the reference's. A figure after ± is the "
        "95% interval of the mean.",
        "higher",
        "Each 6 dB halves the error, and at 42 dB it is about 2 levels of 255. A low figure means a "
        "different image, which is not always a worse one.",
    ),
    "worst": Help("The PSNR, in dB, of the sample that is furthest from its reference.", "higher"),
    "SSIM": Help("Structural similarity: how alike the local patterns are.", "higher", "1 is identical."),
    "MAE": Help("The mean absolute error of the pixels, in levels of 255.", "lower", "0 is identical."),
    "cosine": Help("The cosine between the two images, as vectors of pixels.", "higher", "1 is identical."),
    "rel. L2": Help("The size of the error over the size of the reference.", "lower", "0 is identical."),
    "LPIPS": Help(
        "How different the two images look to a network that was fitted to people's judgements.",
        "lower",
        "0 is identical. vLLM-Omni's tests accept 0.10 to 0.35 for FP8, depending on the model.",
    ),
    "DINOv2": Help(
        "How different the two images are in what they show: the cosine distance of their DINOv2 features.",
        "lower",
        "0 is identical, and two unrelated photographs are about 0.9 apart.",
    ),
    "way to unrelated": Help(
        "The DINOv2 distance as the default gate reads it. A sample whose pixels are close counts as 0%.",
        "lower",
        "0% is the reference's image, 100% is an unrelated sample, and the gate fails above 50%.",
    ),
    "lead dB": Help(
        "The first variant's PSNR minus the second's on the same sample, averaged over the samples. Pairing "
        "cancels how hard each sample is, so it can show a difference that the two means hide."
    ),
    "95% interval": Help("Where the true mean is likely to lie. More samples make it narrower."),
    "wins": Help("The samples on which the first variant is closer to the reference than the second."),
    "clear": Help("Whether the whole interval is above zero. If it is not, the lead may be chance."),
    "latency": Help(
        "The measured time of the denoising loop for one batch, and its ratio to the reference's.", "lower"
    ),
    "request speed-up": Help(
        "The reference's measured time over this variant's, for a whole request: text encoding, the loop and "
        "decoding. No embedding is cached while it is timed.",
        "higher",
    ),
    "engine memory": Help("The GPU memory that the engines hold, and its ratio to the reference's.", "lower"),
    "device peak": Help("The most GPU memory in use at any time, and its ratio to the reference's.", "lower"),
    "estimated call": Help(
        "The time of one denoiser call, from the best case to the worst. It is worked out from the "
        "compiler's list of kernels and the card's peak rates. Nothing was timed.",
        "lower",
    ),
    "estimated speed-up": Help(
        "The reference's estimated time over this variant's, skipped steps included. Nothing was timed.",
        "higher",
        "Above 1x is faster than the reference. Treat a difference of under 10% as none.",
    ),
    "estimated request speed-up": Help(
        "The estimated speed-up with the text encoders and the decoder counted too. Nothing was timed.",
        "higher",
    ),
    "plan size": Help("The size of the compiled plans on disk, and its ratio to the reference's.", "lower"),
    "engine calls": Help("How often the denoiser runs for one sample.", "lower"),
    "fewer by": Help("The reference's engine calls over this variant's.", "higher"),
    "measured speed-up": Help("The reference's measured latency over this variant's.", "higher"),
    "picture error": Help(
        "The layer's share of the error that all quantized layers add to the final picture.",
        "lower",
        "A layer is worth keeping in 16 bits if this is well above its saving.",
    ),
    "saving": Help("The layer's share of the time, or the multiply-adds, that quantization saves.", "higher"),
    "own SQNR dB": Help(
        "Signal-to-quantization-noise ratio of the layer's output when it is given the reference's input, so "
        "it counts only the error that this layer adds.",
        "higher",
        "20 dB is an error of 10%, and 40 dB of 1%.",
    ),
    "own cosine": Help("The cosine between that output and the reference's.", "higher", "1 is identical."),
    "own rel. L2": Help("The error that the layer adds, over the size of its output.", "lower"),
    "max error": Help("The largest error that the layer adds to any one value.", "lower"),
    "clipped": Help("The share of the layer's inputs that lie outside its activation range.", "lower"),
    "accumulated SQNR dB": Help("The same ratio for all the error that has reached the layer.", "higher"),
    "fault": Help("A NaN, an infinity or an FP16 overflow in this layer."),
}
