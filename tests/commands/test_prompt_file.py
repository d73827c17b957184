import csv
import gzip
import json
import tracemalloc
from itertools import cycle

import pyarrow.parquet
import pytest

from vllm.entrypoints.burst.prompt_file import iter_requests, read_requests, spread

CLEAN = '{"question": "Où est-il ?", "category": "a"}\n{"question": "Why?"}\n'


def read(tmp_path, data, name="rows.jsonl"):
    (file := tmp_path / name).write_bytes(data)
    return [(prompt.text, prompt.category) for prompt in iter_requests(file)]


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


def parse(tmp_path, row):
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [request] = iter_requests(file)
    return request


def said(*texts):
    roles = cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in texts]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "[a]"}, said("[a]")),
        ({"turns": ["a", "b"]}, said("a")),
        ({"messages": said("a", "b", "c", "d")}, said("a", "b", "c")),
        ({"request": {"body": json.dumps({"messages": said("a")})}}, said("a")),
        ({"prompt": "a...", "request": {"messages": said("abc")}}, said("abc")),
        ({"question": "q", "body": "[a] b", "url": "http://a/v1/b"}, said("q")),
        ({"prompt": json.dumps(said("a", "b", "c"))}, said("a", "b", "c")),
        (
            {"system_prompt": "s", "question": "a", "context": "b"},
            [{"role": "system", "content": "s"}, *said("a\n\nb")],
        ),
        ({"responses_create_params": {"input": said("a")}}, said("a")),
        ({"instruction": "a", "input": "", "output": "b"}, said("a")),
        (
            {"instruction": "c", "input": "d", "history": [["a", "b"]]},
            said("a", "b", "c\n\nd"),
        ),
        (
            {
                "system": "s",
                "conversations": [
                    {"from": speaker, "value": text}
                    for speaker, text in zip(["human", "gpt"] * 2, "abcd", strict=True)
                ],
            },
            [{"role": "system", "content": "s"}, *said("a", "b", "c")],
        ),
        ({"messages": said("a", "b"), "continue_final_message": True}, said("a", "b")),
    ],
)
def test_a_conversation_is_kept_up_to_its_last_question(tmp_path, row, messages):
    assert parse(tmp_path, row).messages == messages


def save_table(file, rows):
    with file.open("w", newline="", encoding="utf-8-sig") as out:
        writer = csv.DictWriter(out, [*rows[0]], delimiter=";")
        writer.writeheader()
        writer.writerows({k: json.dumps(v) for k, v in row.items()} for row in rows)


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAVE = {
    "rows.jsonl": lambda file, rows: file.write_text(json_lines(rows)),
    "batch.jsonl": lambda file, rows: file.write_text(
        json_lines(dict(custom_id=1, url="/v1/chat/completions", body=r) for r in rows)
    ),
    "rows.jsonl.gz": lambda file, rows: file.write_bytes(
        gzip.compress(json_lines(rows).encode())
    ),
    "rows.json": lambda file, rows: file.write_text(
        json.dumps(rows, indent=1), "utf-8-sig"
    ),
    "rows.csv": save_table,
    "rows.parquet": lambda file, rows: pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), file
    ),
}


def tool(name):
    schema = {"type": "object", "properties": {name: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize("name", SAVE)
def test_each_kind_of_file_gives_the_whole_request(tmp_path, name):
    call = {"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": 'Où; "là",\nici'},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "7", "tool_call_id": "1"},
    ]
    row = dict(
        messages=[*messages, {"role": "assistant", "content": "It is 7."}],
        tools=[tool("a"), tool("b")],
        response_format={"type": "json_object"},
        temperature=0.5,
        stop=["x"],
        max_completion_tokens=9,
    )
    SAVE[name](tmp_path / name, [row, row])
    _, request = iter_requests(tmp_path / name)
    assert (request.messages, request.tools) == (messages, row["tools"])
    assert request.response_format == row["response_format"]
    assert request.sampling == dict(temperature=0.5, stop=["x"], max_tokens=9)


@pytest.mark.parametrize("name", SAVE)
def test_a_large_file_is_not_held_in_memory(tmp_path, name):
    SAVE[name](tmp_path / name, [{"prompt": "a" * 20_000}] * 400)
    tracemalloc.start()
    try:
        assert len(read_requests(tmp_path / name, 3)) == 3
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 400 / 3
    finally:
        tracemalloc.stop()


def test_a_rows_sampling_lies_between_the_models_and_the_overrides(tmp_path):
    row = dict(prompt="a", top_p=0.5, top_k=3, response_format={"type": "json_object"})
    model = dict(temperature=0.6, top_p=0.9, top_k=20, max_tokens=50)
    params = parse(tmp_path, row).sampling_params(model, top_k=4)
    assert (params.temperature, params.top_p, params.top_k) == (0.6, 0.5, 4)
    assert params.max_tokens == 50 and params.structured_outputs.json_object
    with pytest.raises(ValueError, match="line 1: top_p must be in"):
        parse(tmp_path, dict(prompt="a", top_p=2)).sampling_params({})


def test_a_forced_tool_call_constrains_the_reply(tmp_path):
    choice = {"type": "function", "function": {"name": "b"}}
    row = dict(prompt="a", tools=[tool("a"), tool("b")], tool_choice=choice)
    params = parse(tmp_path, row).sampling_params({})
    assert [*params.structured_outputs.json["properties"]] == ["b"]


def test_the_older_form_of_tools_is_kept(tmp_path):
    call = {"name": "a", "arguments": "{}"}
    called = {"role": "assistant", "content": None, "function_call": call}
    result = {"role": "function", "name": "a", "content": "7"}
    row = dict(messages=[*said("q"), called, result], functions=[tool("a")["function"]])
    request = parse(tmp_path, row)
    assert request.tools == [tool("a")]
    forced = parse(tmp_path, row | {"function_call": {"name": "a"}}).sampling_params({})
    assert [*forced.structured_outputs.json["properties"]] == ["a"]
    _, called, result = request.to_openai().messages
    assert called["tool_calls"][0]["function"] == call and result["role"] == "tool"


def test_a_tool_call_as_transformers_takes_it(tmp_path):
    call = {"function": {"name": "a", "arguments": {"a": "é"}}}
    called = {"role": "assistant", "tool_calls": [call]}
    row = dict(messages=[*said("q"), called, {"role": "tool", "content": "7"}])
    [sent] = parse(tmp_path, row).to_openai().messages[1]["tool_calls"]
    assert sent["function"] == {"name": "a", "arguments": '{"a": "é"}'}


def test_a_responses_request_keeps_its_options(tmp_path):
    schema = {"name": "n", "schema": {"type": "object"}}
    row = dict(
        input="a",
        text={"format": {"type": "json_schema", **schema}},
        reasoning={"effort": "low"},
        tool_choice={"type": "function", "name": "b"},
    )
    assert parse(tmp_path, row).body == dict(
        response_format={"type": "json_schema", "json_schema": schema},
        reasoning_effort="low",
        tool_choice={"type": "function", "function": {"name": "b"}},
    )


def test_parquet_that_holds_each_message_as_json(tmp_path):
    texts = pyarrow.array(map(json.dumps, said("a", "b", "c")), pyarrow.json_())
    table = pyarrow.table({"messages": pyarrow.ListArray.from_arrays([0, 3], texts)})
    pyarrow.parquet.write_table(table, file := tmp_path / "rows.parquet")
    assert [each.messages for each in iter_requests(file)] == [said("a", "b", "c")]


@pytest.mark.parametrize(
    "where",
    [{"path": "/v1/completions"}, {"url": "http://host/completions?api-version=1"}],
)
def test_a_log_tells_a_completions_request_by_its_path(tmp_path, where):
    assert not parse(tmp_path, where | {"request": {"prompt": "a"}}).chat


def test_a_completions_request_gets_no_chat_template(tmp_path):
    row = dict(custom_id="1", url="/v1/completions", body={"prompt": "a"})
    assert not parse(tmp_path, row).chat and parse(tmp_path, row["body"]).chat


def test_reading_can_go_on_past_a_bad_row(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text(f"{{cut\n{CLEAN}")
    errors = []
    assert len([*iter_requests(file, errors.append)]) == 2
    assert ["line 1" in str(error) for error in errors] == [True]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'prompt\n"a\nb"\nc, d', "line 4: it has 2 cells"),
        ("a.csv", 'prompt\na\n"b\nc', "line 3: its quotes are not"),
        ("a.csv", "prompt;top_p\na;0,5", "line 2: 'top_p' is invalid.*'0,5'"),
        ("a.csv", "prompt,stop\na,['b']", "line 2: .* with json.dumps"),
        ("a.csv", "prompt\n[{'role': 'user'}]", "line 2: .* with json.dumps"),
        ("a.json", '[{"prompt": "a"}, {"prompt": }]', "row 2: "),
        ("a.parquet", "prompt", "a.parquet cannot be read as Parquet"),
    ],
)
def test_a_bad_row_of_another_kind_of_file_is_named(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text.encode(), name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "cut', "line 4: it is not one JSON object"),
        ("[1]", "line 4: expected a JSON object"),
        ('{"text": "a"}', "line 4: it has none of the keys"),
        ('{"prompt": 7}', "line 4: 'prompt' must hold text"),
        ('{"prompt": " "}', "line 4: 'prompt' must hold text"),
        ('{"prompt": "cut \\ud83d"}', "line 4: .* surrogates not allowed"),
        ('{"conversations": ["a", "b"]}', "line 4: .* several texts with no roles"),
        ('{"path": "/v1/embeddings", "input": "a"}', "line 4: .* generates no text"),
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
    assert spread(lambda: range(10), 4) == [0, 2, 5, 7]
    assert spread(lambda: [1, 2], 5) == spread(lambda: [1, 2], None) == [1, 2]
