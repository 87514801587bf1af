import csv
import io
import json
import re
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from trtcmp._core.inputs import prompts as reader
from trtcmp._core.inputs.prompt_fields import MAX_SEED, Prompt
from trtcmp._core.inputs.prompts import builtin_prompts, read_prompts
from trtcmp._util.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PLAIN = [Prompt("a cat, asleep"), Prompt("一只狗")]
FULL = [Prompt("a cat, asleep", "blurry", 7), Prompt("一只狗")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(suffix, text, encoding="utf-8"):
        path = folder / f"prompts.{suffix}"
        path.write_bytes(text.encode(encoding))
        return read_prompts(path)

    return read


@pytest.mark.parametrize(
    ("suffix", "text", "expected"),
    [
        ("txt", "\n a cat,\xa0asleep \n\n一只狗", PLAIN),
        ("txt", "cafe\u0301", [Prompt("caf\xe9")]),
        ("txt", "Prompt\na cat, asleep\n一只狗\n", PLAIN),
        ("txt", "logo, text, flat\n#1 mug\n", [Prompt("logo, text, flat"), Prompt("#1 mug")]),
        ("txt", "Prompt\tNegative\tSeed\na cat, asleep\tblurry\t7\n一只狗\t\t\n", FULL),
        ("txt", '["a cat, asleep", "一只狗"]', PLAIN),
        ("csv", "prompt\na cat, asleep\n一只狗\n", PLAIN),
        ("csv", "prompt\nlogo, text, flat\n", [Prompt("logo, text, flat")]),
        ("csv", ',prompt,\n0,"a cat, asleep",\n,,\n,prompt,\n1,一只狗,\n', PLAIN),
        ("CSV", 'PROMPT, Negative Prompt, Seed\n"a cat, asleep", blurry, 7.0\n一只狗\n', FULL),
        ("csv", "sep=;\nPrompts;;\n\nseed;text;negative\n7;a cat, asleep;blurry\n;一只狗;\n", FULL),
        ("csv", '```csv\nprompt,negative,seed\n"a cat, asleep",blurry,7\n一只狗,,\n```', FULL),
        ("tsv", "id\timage_id\tcaption\theight\n1\t9\ta cat, asleep\t480\n2\t8\t一只狗\t512\n", PLAIN),
        ("tsv", 'Prompt\tNote\na\tx\n"OPEN" in neon\ty\n', [Prompt("a"), Prompt('"OPEN" in neon')]),
        ("json", '{"prompts": ["a cat, asleep", {"Caption": "一只狗", "id": 2}]}', PLAIN),
        ("json", '{"prompt": "a cat, asleep", "negativePrompt": "blurry", "seed": "7"}\n"一只狗"', FULL),
        ("jsonl", '{"prompt": "a", "seed": 0}\n', [Prompt("a", seed=0)]),
        ("txt", 'id,caption,negative,seed\n1,"a cat, asleep",blurry,7\n2,一只狗,,\n', FULL),
        ("yaml", "# mine\nprompts:\n  - a cat,\n    asleep\n  - '一只狗'  # a dog\n", PLAIN),
        ("yml", "- {prompt: 'a cat, asleep', negative: blurry, seed: 7}\n- {text: 一只狗, seed: null}", FULL),
        ("yaml", "a cat, asleep\n一只狗\n", PLAIN),
        ("txt", "prompts:\n- a cat, asleep\n- 一只狗\n", PLAIN),
        ("yaml", "010: no\n8: 1984\n'x': 12:30\n", [Prompt("no"), Prompt("1984"), Prompt("12:30")]),
    ],
)
def test_files_as_people_save_them(read, suffix, text, expected):
    assert read(suffix, text) == expected


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("txt", " \n\n", "holds no prompts"),
        ("csv", "prompt,seed\n", "holds no prompts"),
        ("json", "[]", "holds no prompts"),
        ("csv", "a cat,1\n", "line 1: expected a header"),
        ("csv", "promt,seed\na,1\n", "line 1: unknown column 'promt'. Did you mean 'prompt'"),
        ("csv", "prompt,sede\na,1\n", "unknown column 'sede'. Did you mean 'seed'"),
        ("csv", "prompt,caption\na,b\n", "both give the prompt"),
        ("csv", 'prompt,seed\n"a\nb",1\nc,d,2\n', "line 4: 3 cells under 2"),
        ("csv", "prompt,negative,seed\na cat, asleep\n", "line 2: 'asleep' may be part of the prompt"),
        ("csv", 'prompt,seed\na,1\n"b,2\nc,3\n', "line 3: cannot read the row"),
        ("csv", "prompt,seed\n,1\n", "line 2: the prompt is empty"),
        ("csv", "prompt,seed\na,1\nTotal,1\n", "line 3: 'Total'"),
        ("csv", "prompt,seed\na,1.000\n", "line 2: the seed is '1.000'"),
        ("csv", "prompt,seed\na,1.23457E+15\n", "the seed is '1.23457E"),
        ("csv", "prompt,seed\na,-1\n", "the seed is '-1'"),
        ("csv", f"prompt,seed\na,{MAX_SEED + 1}\n", "whole number from 0"),
        ("json", '["a", 3]', "entry 2: the prompt is 3"),
        ("json", '["a\\u0000"]', "entry 1: .* control character"),
        ("json", '[{"prompt": "a", "seed": true}]', "the seed is 'True'"),
        ("json", '[{"prompt": "a", "negative_promt": "b"}]', "Did you mean 'negative_prompt'"),
        ("json", '{"prompts": ["a"], "seed": 1}', "Put it in each entry"),
        ("jsonl", '{"prompt": "a"}\n\n{"prompt": }\n', "line 3, column 12"),
        ("json", '{"model": "sdxl", "items": ["a"]}', "cannot tell which of model, items"),
        ("json", '{"promt": "a", "negative_promt": "b"}', "Did you mean 'prompt'"),
        ("json", '{"n": 2, "a": [{"text": "a"}], "b": [{"text": "b"}]}', "Keep one list"),
        ("tsv", 'prompt\tn\n"a\nb"\t1\n"c" d\t2\n', "line 4: cannot read the row"),
        ("yaml", "- a sign: open\n", "entry 1: .* put the prompt in quotes"),
        ("yaml", "1: a\n1: b\n", "line 2, is not valid YAML: '1' is given twice"),
        ("yaml", "- a\n---\n- b\n", "line 2, is not valid YAML"),
        ("yaml", "- !!python/name:os.getcwd\n", "not valid YAML"),
        ("yaml", "- mug #1 dad\n", "line 1: YAML would drop '#1 dad' as a comment"),
        ("yaml", "- a\n  - b\n", "line 2: an indented '- '"),
        ("yaml", "# nothing\n", "holds no prompts"),
    ],
)
def test_mistakes_are_named(read, suffix, text, message):
    with pytest.raises(InputError, match=message):
        read(suffix, text)


@pytest.mark.parametrize(
    "tags", ["text, caption, comic", "text,caption,comic", "text, seed, soil", "prompt, text, terminal"]
)
def test_tags_that_look_like_a_header_are_a_prompt(read, tags):
    assert read("txt", f"{tags}\nwheat, field, dusk\n") == [Prompt(tags), Prompt("wheat, field, dusk")]


COCO = {
    "info": {"description": "COCO"},
    "images": [{"id": 9, "file_name": "9.jpg"}],
    "annotations": [{"image_id": 9, "id": i, "caption": text} for i, text in enumerate(["a ", "b\n"])],
}
KARPATHY = {"images": [{"imgid": 0, "sentences": [{"raw": "a", "tokens": []}, {"raw": "b"}]}], "dataset": "c"}
SEVERAL = "Images with several captions: 1. Each caption is a prompt"


@pytest.mark.parametrize(
    ("suffix", "content", "texts", "said"),
    [
        ("json", COCO, "ab", rf"2 prompts from annotations\[\]\.caption\. Passed over: info, .*{SEVERAL}"),
        ("json", KARPATHY, "ab", rf"sentences\[\]\.raw.*{SEVERAL}"),
        ("json", [{"image": "9.jpg", "caption": ["a", "b"]}], "ab", SEVERAL),
        ("tsv", "id\timage_id\tcaption\n1\t9\ta\n2\t9\tb\n", "ab", SEVERAL),
        ("json", [{"prompt_en": "a", "dimension": ["scene"]}], "a", "from prompt_en. Passed over: dimension"),
        ("json", [{"prompt_en": "b", "prompt": "a"}], "a", "from prompt. Passed over: prompt_en"),
        (
            "json",
            {"f3": {"prompt": "a", "category": "art"}, "text": {"prompt": "b"}},
            "ab",
            "as ids: f3, text",
        ),
        ("jsonl", '{"tag": "t", "include": [], "prompt": "a"}\n' * 2, "aa", "which are kept: 1"),
        ("tsv", "Prompt\tCategory\tNote\na\tAbstract\t\n", "a", "from Prompt. Passed over: Category, Note"),
        ("csv", "id,prompt_en,prompt_length\n0,a,short\n", "a", "from prompt_en"),
        ("yaml", "'0000': a\n'0001': b\n", "ab", "as ids: 0000, 0001"),
        ("yaml", "pets: [a, b]\ncars: [c]\n", "abc", "several captions, each is a prompt"),
        ("tsv", 'n\ttext\n0\t"a"\n1\t"b\n2\tc 12"\n', ['"a"', '"b', 'c 12"'], "line 3 has a stray"),
        ("tsv", 'text\tn\n"a\t1\nb"\t2\n', ['"a', 'b"'], "line 2 has a stray"),
        ("csv", 'n,text\n1,"a\n2,b"\n', ["a\n2,b"], "one row of lines 2 to 3"),
    ],
)
def test_what_was_done_with_a_file_is_said(read, capsys, suffix, content, texts, said):
    entries = read(suffix, content if isinstance(content, str) else json.dumps(content))
    assert [prompt.text for prompt in entries] == list(texts)
    assert re.search(said, capsys.readouterr().err)


def test_limits(read, monkeypatch):
    with pytest.raises(InputError, match="line 2: the prompt has 20,001 characters"):
        read("txt", "a\n" + "b" * 20_001)
    monkeypatch.setattr(reader, "MAX_PROMPTS", 3)
    assert len(read("txt", "a\n" * 3)) == 3
    with pytest.raises(InputError, match="limit of 3 prompts"):
        read("txt", "a\n" * 4)


def doubling(opening, closing):
    """Twenty lines of YAML, each of which holds the one before it twice."""
    lines = (f"a{n + 1}: &a{n + 1} {opening}*a{n}, *a{n}{closing}\n" for n in range(20))
    return "a0: &a0 {k: v}\n" + "".join(lines) + "prompts: [*a20]\n"


@pytest.mark.parametrize(
    ("suffix", "make", "message"),
    [
        ("txt", lambda: "a\n" * 2**20, "limit of 100 prompts"),
        ("txt", lambda: "ab " * 2**19, "the limit is 20,000"),
        ("csv", lambda: "prompt\n" + "a\n" * 2**20, "limit of 100 prompts"),
        ("tsv", lambda: "prompt\tn\n" + '"a"\t1\n' * 2**18, "limit of 100 prompts"),
        ("csv", lambda: "prompt,n\na" + "," * 2**21, "line 2: the row has more than"),
        ("json", lambda: "[" + "{}," * 2**19 + "{}]", "limit of 1,000 keys and values"),
        ("yaml", lambda: "- a\n" * 2**19, "limit of 1,000 keys and values"),
        ("yaml", lambda: doubling("[", "]"), "limit of 1,000 keys and values"),
        ("yaml", lambda: doubling("{<<: [", "]}"), "limit of 1,000 keys and values"),
    ],
)
def test_a_limit_is_checked_before_the_memory_is_taken(read, monkeypatch, suffix, make, message):
    monkeypatch.setattr(reader, "MAX_PROMPTS", 100)
    monkeypatch.setattr(reader, "MAX_FILE_BYTES", 2**22)
    monkeypatch.setattr("trtcmp._core.inputs.text.MAX_JSON_VALUES", 1000)
    monkeypatch.setattr("trtcmp._core.inputs.yaml_text.MAX_VALUES", 1000)
    read("txt", "a")  # what is loaded on first use does not count
    text = make()
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(suffix, text)
        assert tracemalloc.get_traced_memory()[1] < 2**24  # each file has 2 MiB at most
    finally:
        tracemalloc.stop()


texts = st.text("ab ,;|\t\n\"'\\é猫ש🦊", min_size=1, max_size=12).map(str.strip).filter(bool)
prompts = st.builds(Prompt, texts, st.none() | texts, st.none() | st.integers(0, MAX_SEED))


@seeded
@given(
    st.lists(prompts, min_size=1, max_size=4),
    st.sampled_from([",", ";", "\t", "json", "jsonl", "yaml"]),
    st.permutations(["Prompt", "negative_prompt", "SEED", "id"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_what_is_written_comes_back(read, expected, form, columns, encoding, line_end):
    rows = [{"Prompt": p.text, "negative_prompt": p.negative, "SEED": p.seed, "id": 1} for p in expected]
    if form == "json":
        text = json.dumps(rows, indent=2, ensure_ascii=False)
    elif form == "yaml":
        text = yaml.safe_dump(rows, allow_unicode=True)
    elif form == "jsonl":
        text = "\n".join(map(json.dumps, rows))
    else:
        writer = csv.DictWriter(buffer := io.StringIO(), columns, delimiter=form, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        form, text = "csv", buffer.getvalue()
    assert read(form, text.replace("\n", line_end), encoding) == expected


pieces = st.sampled_from(["prompt", "seed", '"prompt"', "a", "1", "- ", *'\n\n,;\t"{}[]: \x00'])


@seeded
@given(
    st.sampled_from(["txt", "csv", "tsv", "json", "jsonl", "yaml"]),
    st.lists(pieces, max_size=14).map("".join),
)
def test_any_file_gives_prompts_or_an_input_error(read, suffix, text):
    try:
        entries = read(suffix, text)
    except InputError as error:
        assert str(error).startswith("Prompt file ")
    else:
        assert entries and all(prompt.text.strip() for prompt in entries)


def test_builtin_sets_are_large_enough_short_enough_and_share_no_scene():
    calibration, evaluation = builtin_prompts("calibration"), builtin_prompts("evaluation")
    assert len(set(calibration)) == len(calibration) >= 128
    assert len(set(evaluation)) == len(evaluation) >= 32
    # Counting words and marks leaves a third of CLIP's 77 tokens for words that it splits.
    assert max(len(re.findall(r"\w+|\S", prompt.text)) for prompt in calibration + evaluation) <= 52

    def words(prompt):
        return set(re.findall(r"\w{4,}", prompt.text.lower()))

    for ours in map(words, evaluation):
        assert all(len(ours & theirs) < 0.4 * len(ours | theirs) for theirs in map(words, calibration))
