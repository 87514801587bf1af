"""Makes optimum.tar.xz: the SDXL miniature as Optimum exports it, for test_graphs.py.

    python -m tests.foreign.record_optimum PATH/TO/optimum-cli

Optimum needs an older transformers than trtcmp does, so it has an environment of its own. The stored files
are from optimum-onnx 0.1.0 with diffusers 0.35.2.
"""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.numpy import load_file, save_file

from miniatures import unets

ARCHIVE = Path(__file__).with_name("optimum.tar.xz")


def main(optimum_cli):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        model, out = Path(scratch, "model"), Path(scratch, "onnx")
        (pipeline := unets.sdxl()).save_pretrained(model)
        for name in ("tokenizer", "tokenizer_2"):  # the older transformers reads only these files
            pipeline.tokenizer.backend_tokenizer.model.save(str(model / name))
        weights = model / "text_encoder/model.safetensors"  # and has this prefix on each weight
        save_file({f"text_model.{name}": weight for name, weight in load_file(weights).items()}, weights)
        export = ["export", "onnx", "--model", model, "--task", "text-to-image", out]
        subprocess.run([optimum_cli, *export], check=True)
        for name in ("unet", "text_encoder", "text_encoder_2", "vae_decoder"):
            archive.add(out / name / "model.onnx", f"{name}/model.onnx")


if __name__ == "__main__":
    main(*sys.argv[1:])
