"""Records which model a bundle was built from: where its files are, and what they held."""

from typing import Literal, Self

from pydantic import Field

from trtcmp._util.errors import some
from trtcmp._util.records import Record

_LEFT_OUT_SHOWN = 20


class Lora(Record):
    """A LoRA's file, and how it is applied."""

    path: str  # on the Hub, OWNER/NAME/FILE
    revision: str | None = None  # a commit, for the Hub
    scale: float = 1.0
    sha256: str
    config_sha256: str | None = None  # the hash of PEFT's config beside it
    into: tuple[str, ...] = ()  # the components for keys that name none; by default every denoiser


class LoraMatch(Record):
    """Which of a LoRA's layers matched layers of the model."""

    components: tuple[str, ...]
    fused: int  # the number of layers
    left_out: tuple[str, ...]


class Fingerprint(Record):
    """Hashes of a model's components that still run in PyTorch beside the engines, and of every config.

    The weights that engines replace are left out, so that a pack, which lacks them, has the same fingerprint.
    """

    # How the model was given: "hub", "folder", "object", "file+hub" and so on. Each is hashed in its own way.
    form: str = "unknown"
    parts: dict[str, str] = Field(default_factory=dict)  # by the name that messages give each

    @property
    def known(self) -> bool:
        return self.form != "unknown"

    def differences(self, other: Self) -> str | None:
        """Name the parts that both have and that differ. Return None if the two cannot be compared."""
        if not self.known or other.form != self.form:
            return None
        return ", ".join(name for name, value in self.parts.items() if other.parts.get(name, value) != value)

    def why_unchecked(self, judged: Self) -> str:
        """Say why this cannot be compared with the fingerprint in a run."""
        if self.known and judged.known:
            return f"it was given as {judged.form} there, and as {self.form} here"
        return f"the {'bundle' if judged.known else 'run'} does not record the model's fingerprint"


class ModelLocation(Record):
    """Where some weights came from."""

    model: str | None  # a Hub id or a path; None for an object that was passed in Python
    kind: Literal["hub", "folder", "file", "object"]
    revision: str | None = None  # a commit, for the Hub
    digest: str  # a digest of the content, so it stays the same when the files move


class ModelRef(ModelLocation):
    """A model with everything that was added to it. Its digest covers all of their weights."""

    pipeline_class: str  # the checkpoint's own, whichever task it is used for
    weight_variant: str | None = None
    config: ModelLocation | None = None  # the pipeline that describes a single-file checkpoint
    denoiser: str | None = None  # which of that pipeline's two denoisers the file holds
    loras: tuple[Lora, ...] = ()
    # "controlnet", "controlnet_2" and so on. They share one engine.
    controlnets: dict[str, ModelLocation] = Field(default_factory=dict)
    ip_adapter: ModelLocation | None = None
    image_encoder: ModelLocation | None = None  # the IP-Adapter's, if it is not the pipeline's own
    modelopt_checkpoint: str | None = None

    # A build fills these in, once it knows which components become engines.
    fingerprint: Fingerprint = Fingerprint()
    # Each component's files with their hashes. A file on the Hub has none, and is named with its commit.
    files: dict[str, dict[str, str | None]] = Field(default_factory=dict)
    lora_matches: tuple[LoraMatch, ...] = ()  # one for each of `loras`

    # What the user of this process allows. A manifest can grant neither: see _core/loaders/trust.py.
    allow_pickle: bool = Field(default=False, exclude=True)
    trust_remote_code: bool = Field(default=False, exclude=True)

    def lora_warnings(self) -> list[str]:
        """Return a warning for each LoRA that has layers which match none of the model's."""
        return [
            f"Only {match.fused} of the {match.fused + len(match.left_out)} layers in the LoRA {lora.path} "
            f"match this model. Left out: {some(match.left_out, _LEFT_OUT_SHOWN)}."
            for lora, match in zip(self.loras, self.lora_matches, strict=False)
            if match.left_out
        ]


def controlnet_name(index: int) -> str:
    """Return the name of the ControlNet at this index, counted from 0."""
    return f"controlnet_{index + 1}" if index else "controlnet"
