"""The fields of a prompt in a file: their names, their values, and an account of which were read."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from trtcmp._core.inputs.text import CONTROL_CHARACTER
from trtcmp._util.errors import InputError, some

MAX_PROMPT_CHARACTERS = 20_000
MAX_SEED = 2**63 - 1

# Names of columns and keys, as `plain` spells them, and the field that each one fills.
FIELDS = {
    **dict.fromkeys(("prompt", "prompts", "caption", "captions", "text", "positive_prompt"), "prompt"),
    **dict.fromkeys(
        ("negative_prompt", "negative_prompts", "negativeprompt", "negative", "neg_prompt"), "negative_prompt"
    ),
    **dict.fromkeys(("seed", "seeds"), "seed"),
}
# Where no other name gives the prompt: sets with translations, then Karpathy's split of COCO, and DOCCI.
IN_ENGLISH = ("prompt_en", "caption_en", "text_en")
SECOND_CHOICES = (*IN_ENGLISH, "sentences", "raw", "description")
_PICTURES = ("image_id", "imgid", "image", "image_name", "file_name", "filename")


@dataclass(frozen=True)
class Prompt:
    """A `negative` or `seed` of None leaves the choice to the command."""

    text: str
    negative: str | None = None
    seed: int | None = None


@dataclass
class Reading:
    """What was done with one file, to tell its user."""

    what: str
    read: dict[str, None] = field(default_factory=dict)
    passed_over: dict[str, None] = field(default_factory=dict)
    captions: Counter[str] = field(default_factory=Counter)  # of each picture
    remarks: list[str] = field(default_factory=list)

    def locate(self, names: Sequence[str], kind: str, where: str, within: str = "") -> dict[str, int]:
        """Each field's position among `names`. Others are passed over, unless they look misspelt."""
        try:
            positions = _positions(tuple(names), kind)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        used = [at for name, at in positions.items() if name != "picture"]
        for at, name in enumerate(names):
            (self.read if at in used else self.passed_over)[within + name] = None
        return positions

    def prompt(self, values: dict[str, Any], where: str) -> Prompt:
        text = _text(values.get("prompt"), "prompt", where)
        if text is None:
            raise InputError(f"{where}: the prompt is empty. Write one, or remove the entry.")
        if isinstance(picture := values.get("picture"), str | int) and picture != "":
            self.captions[str(picture)] += 1
        negative = _text(values.get("negative_prompt"), "negative prompt", where)
        return Prompt(text, negative, _seed(values.get("seed"), where))

    def account(self, prompts: Sequence[Prompt]) -> str | None:
        """None for a bare list, of which there is nothing to say."""
        if not self.read and not self.remarks:
            return None
        count = f"{len(prompts):,} prompt{'s' * (len(prompts) > 1)}"
        said = [f"{self.what}: read {count}" + f" from {some([*self.read], 6)}" * bool(self.read) + "."]
        if others := [name[:60] for name in self.passed_over if name]:
            said.append(f"Passed over: {some(others, 6)}.")
        if several := sum(count > 1 for count in self.captions.values()):
            said.append(f"Pictures with several captions: {several:,}. Each caption is a prompt of its own.")
        if repeats := len(prompts) - len(set(prompts)):
            said.append(f"Repeated prompts, which are kept: {repeats:,}.")
        return " ".join(said + self.remarks)


@lru_cache(maxsize=256)
def plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("#").strip().lower())


@lru_cache(maxsize=256)
def meant(name: str) -> str | None:
    """The field that `name` spells or nearly spells."""
    near = difflib.get_close_matches(plain(name), FIELDS, n=1, cutoff=0.75 if len(name) < 5 else 0.8)
    return FIELDS[near[0]] if near else None


def names_prompt(name: str) -> bool:
    return FIELDS.get(plain(name)) == "prompt" or plain(name) in IN_ENGLISH


@lru_cache(maxsize=256)
def _positions(names: tuple[str, ...], kind: str) -> dict[str, int]:
    positions: dict[str, int] = {}
    spelled = [plain(name) for name in names]
    for position, name in enumerate(names):
        if own := FIELDS.get(spelled[position]):
            if own in positions:
                raise InputError(
                    f"the {kind}s {names[positions[own]]!r} and {name!r} both give the {own}. "
                    "Rename or remove one."
                )
            positions[own] = position
    for own, choices in (("prompt", IN_ENGLISH), ("picture", _PICTURES)):
        if found := [name for name in choices if name in spelled]:
            positions.setdefault(own, spelled.index(found[0]))
    for name in names:
        if (own := meant(name[:40])) and own not in positions:
            raise InputError(f"unknown {kind} {name!r}. Did you mean {own!r}? If not, rename or remove it.")
    if found := [name for name in SECOND_CHOICES if name in spelled]:
        positions.setdefault("prompt", spelled.index(found[0]))
    if "prompt" not in positions:
        raise InputError(
            f"no {kind} is named prompt, caption or text. Found {list(names)!r:.200}."
            + " If that is part of a prompt, put the prompt in quotes." * (len(names) == 1)
        )
    return positions


def _text(value: Any, name: str, where: str) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"{where}: the {name} is {value!r:.60}. Write one string, in double quotes.")
    if len(value := value.strip()) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"{where}: the {name} has {len(value):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}."
        )
    if control := CONTROL_CHARACTER.search(value):
        raise InputError(f"{where}: the {name} holds the control character {control[0]!r}. Remove it.")
    # No-break spaces and decomposed accents look the same as the plain ones, but may tokenize differently.
    return unicodedata.normalize("NFC", value).replace("\xa0", " ") or None


def _seed(value: Any, where: str) -> int | None:
    if value is None or not (written := str(value).strip()):
        return None
    # A column with gaps is saved as floats (7.0). 7.000 may mean 7000, and 1.2E+15 has lost digits.
    whole = re.fullmatch(r"\+?(\d{1,19})(?:[.,]00?)?", written)
    if not whole or int(whole[1]) > MAX_SEED:
        raise InputError(
            f"{where}: the seed is {written!r:.60}. Write a whole number from 0 to {MAX_SEED} "
            "in plain digits, or leave it out."
        )
    return int(whole[1])
