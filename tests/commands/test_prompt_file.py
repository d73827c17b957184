import json

import pytest

from vllm.entrypoints.burst.prompt_file import read_prompts, spread

CLEAN = '{"question": "Où est-il ?", "category": "a"}\n{"question": "Why?"}\n'


def read(tmp_path, data, name="rows.jsonl"):
    (file := tmp_path / name).write_bytes(data)
    return [(prompt.text, prompt.category) for prompt in read_prompts(file)]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  \n\n \n").encode(),
        CLEAN.rstrip().encode(),
        CLEAN.replace("question", "Question").replace("category", "CATEGORY").encode(),
    ],
)
def test_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == [("Où est-il ?", "a"), ("Why?", "other")]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    data = "\ufeff{a}\u2028b\r\n\r\nc".encode()
    assert [text for text, _ in read(tmp_path, data, "A.TXT")] == ["{a}\u2028b", "c"]


@pytest.mark.parametrize(
    ("row", "roles"),
    [
        ({"prompt": "a"}, ["user"]),
        ({"turns": ["a", "b"]}, ["user"]),
        (
            {
                "messages": [
                    {"role": r, "content": "a"} for r in ("system", "User", "x")
                ]
            },
            ["system", "user"],
        ),
    ],
)
def test_a_conversation_ends_at_its_first_question(tmp_path, row, roles):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [prompt] = read_prompts(file)
    assert prompt.messages == [{"role": role, "content": "a"} for role in roles]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "cut', "line 4 is not one JSON object"),
        ("[1]", "line 4: expected a JSON object"),
        ('{"text": "a"}', "line 4: it has none of the keys"),
        ('{"prompt": 7}', "line 4: 'prompt' must hold text"),
        ('{"prompt": " "}', "line 4: 'prompt' must hold text"),
        ('{"turns": []}', "line 4: 'turns' has no message from the user"),
        ('{"prompt": "a", "Prompt": "b"}', "line 4: two of its keys differ only"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, f"{CLEAN}\n{line}".encode())


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\n\n", "has no prompts"), (CLEAN.encode("utf-16"), "is not UTF-8")],
)
def test_a_bad_file_is_named(tmp_path, data, message):
    with pytest.raises(ValueError, match=f"rows.jsonl {message}"):
        read(tmp_path, data)


def test_a_limit_takes_prompts_from_the_whole_file():
    assert spread([*range(10)], 4) == [0, 2, 5, 7]
    assert spread([1, 2], 5) == spread([1, 2], None) == [1, 2]
