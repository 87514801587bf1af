"""A miniature for each row of the support table, with the sampling options that it needs."""

from miniatures import image_transformers as images
from miniatures import unets
from miniatures import video_transformers as videos

SHORT_VIDEO = videos.SIZE | {"num_frames": 3}
MINIATURES = {
    "DDPM": (unets.ddpm, {}),
    "SD 1.5": (unets.sd15, {}),
    "SD 2.1": (unets.sd21, {}),
    "SDXL": (unets.sdxl, {}),
    "SD3": (images.sd3, {}),
    "SD3.5": (images.sd35, {}),
    "FLUX.1": (images.flux, images.SIZE),
    "FLUX.1 Kontext": (images.kontext, images.SIZE | {"pipeline_args": images.KONTEXT}),
    "FLUX.2 klein": (images.flux2_klein, images.SIZE | {"pipeline_args": images.KLEIN}),
    "PixArt": (images.pixart, {}),
    "Qwen-Image": (images.qwen_image, images.SIZE),
    "Qwen-Image-Edit": (images.qwen_image_edit, images.SIZE),
    "Z-Image": (images.z_image, images.SIZE),
    "Lumina 2": (images.lumina2, images.SIZE | {"pipeline_args": images.LUMINA2}),
    "Wan 2.1": (videos.wan, SHORT_VIDEO),
    "Wan 2.2 A14B": (videos.wan22, SHORT_VIDEO),
    "Wan 2.2 5B": (videos.wan22_5b, SHORT_VIDEO),
    "Wan image-to-video": (videos.wan_from_picture, videos.SIZE),
    "HunyuanVideo": (videos.hunyuan_video, {"height": 32, "width": 32, "num_frames": 5}),
    "LTX-Video": (videos.ltx, {"height": 32, "width": 32, "num_frames": 9}),
    "Cosmos": (videos.cosmos, videos.SIZE),
}
PICTURED = ("FLUX.1 Kontext", "Qwen-Image-Edit", "Wan image-to-video")
