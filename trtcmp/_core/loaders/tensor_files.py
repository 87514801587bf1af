"""Reading the tensors of a safetensors file or a pickle, with or without their data."""

import pickle
import zipfile
from pathlib import Path

import torch
from safetensors.torch import load_file

from trtcmp._core.loaders.key_maps import Tensors
from trtcmp._core.loaders.model_files import is_pickle, read_header, refuse_packed
from trtcmp._util.errors import InputError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}


def read_shapes(path: Path) -> Tensors:
    """Return a file's tensors on the meta device, or refuse its packed format.

    Of a safetensors file only the header is read, and every type that is not a float becomes int64.
    """
    if is_pickle(path):
        tensors = {key: tensor.to("meta") for key, tensor in read_tensors(path).items()}
    else:
        tensors = {
            key: torch.empty(entry["shape"], dtype=_DTYPES.get(entry["dtype"], torch.int64), device="meta")
            for key, entry in read_header(path).items()
        }
    refuse_packed(path, tensors)
    return tensors


def read_tensors(path: Path) -> Tensors:
    """Map a file's tensors into memory, so that only those which are used are read.

    A pickle in PyTorch's oldest format, which is not a zip file, cannot be mapped and is read in full.
    """
    if not is_pickle(path):
        return load_file(path)
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (OSError, RuntimeError, ValueError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). "
            "Download it again, or convert it to safetensors."
        ) from None
    # Trainers put the weights beside their optimizer's state.
    while isinstance(saved, dict) and (inner := [k for k in ("state_dict", "model", "module") if k in saved]):
        saved = saved[inner[0]]
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, but a checkpoint is a dict of tensors.")
    return {key: tensor for key, tensor in saved.items() if isinstance(tensor, torch.Tensor)}
