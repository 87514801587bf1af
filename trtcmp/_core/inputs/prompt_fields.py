"""The fields of a prompt file, whatever its format: recognizing their names and checking their values."""

import difflib
import re
import reprlib
import sys
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from trtcmp._config.options import MAX_PROMPT_CHARACTERS
from trtcmp._core.inputs.text import CONTROL_CHARACTER
from trtcmp._util.errors import InputError, some

MAX_SEED = 2**63 - 1
MAX_FIELDS = 10_000  # columns, or distinct keys in a file's entries

# The names of columns and keys, as `normalized` spells them, and the field that each one fills.
FIELDS = {
    **dict.fromkeys(("prompt", "prompts", "caption", "captions", "text", "positive_prompt"), "prompt"),
    **dict.fromkeys(
        ("negative_prompt", "negative_prompts", "negativeprompt", "negative", "neg_prompt"), "negative_prompt"
    ),
    **dict.fromkeys(("seed", "seeds"), "seed"),
}
# The names that give the prompt if none of FIELDS does, in order of preference: those of data sets with
# translations, then those of Karpathy's split of COCO, and DOCCI's.
_ENGLISH_PROMPTS = ("prompt_en", "caption_en", "text_en")
FALLBACK_PROMPTS = (*_ENGLISH_PROMPTS, "sentences", "raw", "description")
# The names that identify a caption's image. They only serve to count the images with several captions.
_IMAGE_IDS = ("image_id", "imgid", "image", "image_name", "file_name", "filename")


@dataclass(frozen=True)
class Prompt:
    """One entry of a prompt file. Where `negative` or `seed` is None, the command's options decide."""

    text: str
    negative: str | None = None
    seed: int | None = None


@dataclass
class FieldReader:
    """Turns one file's entries into prompts, and notes how it read them so that the user can be told."""

    source: str  # starts every message, as in "Prompt file p.csv"
    # The columns or keys that were read, and those that were not. The dicts serve as ordered sets.
    used: dict[str, None] = field(default_factory=dict)
    ignored: dict[str, None] = field(default_factory=dict)
    captions_per_image: Counter[str] = field(default_factory=Counter)
    remarks: list[str] = field(default_factory=list)

    def locate(self, names: Sequence[str], noun: str, where: str, prefix: str = "") -> dict[str, int]:
        """Return each field's position among `names`. Other names are ignored, unless they look misspelt.

        `noun` is "column" or "key", and `prefix` is the path to these names in a nested file.
        """
        if len(names) + len(self.ignored) > MAX_FIELDS:
            raise InputError(f"{where}: there are more than {MAX_FIELDS:,} {noun}s. Remove the unused ones.")
        try:
            positions = _positions(tuple(names), noun)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        used = [position for name, position in positions.items() if name != "image"]
        for position, name in enumerate(names):
            (self.used if position in used else self.ignored)[prefix + name] = None
        return positions

    def prompt(self, values: Mapping[str, object], where: str) -> Prompt:
        """Check one entry's values, which are keyed by field, and make its prompt."""
        text = _text(values.get("prompt"), "prompt", where)
        if text is None:
            raise InputError(f"{where}: the prompt is empty. Write one, or remove the entry.")
        if isinstance(image := values.get("image"), str | int) and image != "":
            self.captions_per_image[str(image)] += 1
        negative = _text(values.get("negative_prompt"), "negative prompt", where)
        return Prompt(text, negative, _seed(values.get("seed"), where))

    def summary(self, prompts: Sequence[Prompt]) -> str | None:
        """Describe how the file was read. A plain list of prompts needs no description, and gives None."""
        if not self.used and not self.remarks:
            return None
        count = "1 prompt" if len(prompts) == 1 else f"{len(prompts):,} prompts"
        origin = f" from {some([*self.used], 6)}" if self.used else ""
        sentences = [f"{self.source}: read {count}{origin}."]
        if ignored := [name[:60] for name in self.ignored if name]:
            sentences.append(f"Passed over: {some(ignored, 6)}.")
        if several := sum(captions > 1 for captions in self.captions_per_image.values()):
            sentences.append(
                f"Images with several captions: {several:,}. Each caption is a prompt of its own."
            )
        if repeats := len(prompts) - len(set(prompts)):
            sentences.append(f"Repeated prompts, which are kept: {repeats:,}.")
        return " ".join(sentences + self.remarks)


@lru_cache(maxsize=256)
def normalized(name: str) -> str:
    """Spell a column's or key's name in lower case with underscores, without a leading '#'."""
    return re.sub(r"[\s_-]+", "_", name[:200].strip().lstrip("#").strip().lower())


@lru_cache(maxsize=256)
def closest_field(name: str) -> str | None:
    """Return the field that `name` spells or nearly spells."""
    near = difflib.get_close_matches(normalized(name), FIELDS, n=1, cutoff=0.75 if len(name) < 5 else 0.8)
    return FIELDS[near[0]] if near else None


def is_prompt_name(name: str) -> bool:
    """Return whether a column or key of this name clearly holds the prompt."""
    return FIELDS.get(normalized(name)) == "prompt" or normalized(name) in _ENGLISH_PROMPTS


@lru_cache(maxsize=256)
def _positions(names: tuple[str, ...], noun: str) -> dict[str, int]:
    """Find each field among `names`. The result is cached, since every entry of a file repeats its keys."""
    positions: dict[str, int] = {}
    spellings = [normalized(name) for name in names]

    def fall_back(field_name: str, choices: Sequence[str]) -> None:
        if present := [choice for choice in choices if choice in spellings]:
            positions.setdefault(field_name, spellings.index(present[0]))

    for position, name in enumerate(names):
        field_name = FIELDS.get(spellings[position])
        if field_name and positions.setdefault(field_name, position) != position:
            raise InputError(
                f"the {noun}s {names[positions[field_name]]!r} and {name!r} both give the {field_name}. "
                "Rename or remove one."
            )
    fall_back("image", _IMAGE_IDS)
    fall_back("prompt", _ENGLISH_PROMPTS)  # before the next check, which would take these for misspellings
    for name in names:
        if (intended := closest_field(name[:40])) and intended not in positions:
            raise InputError(
                f"unknown {noun} {name!r}. Did you mean {intended!r}? If not, rename or remove it."
            )
    fall_back("prompt", FALLBACK_PROMPTS)
    if "prompt" not in positions:
        hint = " If that is part of a prompt, put the prompt in quotes." if len(names) == 1 else ""
        raise InputError(f"no {noun} is named prompt, caption or text. Found {list(names)!r:.200}.{hint}")
    return positions


def _text(value: object, name: str, where: str) -> str | None:
    """Check and normalize a prompt or a negative prompt. A blank one gives None."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"{where}: the {name} is {reprlib.repr(value)}. Write one string, in double quotes.")
    text = value if len(value) > 2 * MAX_PROMPT_CHARACTERS else value.strip()  # a huge one is not copied
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{where}: the {name} has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}. "
            "Shorten it."
        )
    if character := CONTROL_CHARACTER.search(text):
        raise InputError(f"{where}: the {name} holds the control character {character[0]!r}. Remove it.")
    # No-break spaces and decomposed accents look the same as the plain ones, but may tokenize differently.
    # Interning keeps one copy of a text that many entries inherit.
    return sys.intern(unicodedata.normalize("NFC", text).replace("\xa0", " ")) or None


def _seed(value: object, where: str) -> int | None:
    """Parse a seed. A blank one gives None."""
    written = reprlib.repr(value) if isinstance(value, list | dict) else str(value).strip()
    if value is None or not written:
        return None
    # 7.0 is accepted, because a column with gaps is saved as floats. But 7.000 may mean 7000, and 1.2E+15
    # has lost digits.
    digits = re.fullmatch(r"\+?(\d{1,19})(?:[.,]00?)?", written)
    if not digits or int(digits[1]) > MAX_SEED:
        raise InputError(
            f"{where}: the seed is {written!r:.60}. Write a whole number from 0 to {MAX_SEED} "
            "in plain digits, or leave it out."
        )
    return int(digits[1])
