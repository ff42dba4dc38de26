"""The same conversations give the same tokens and targets in every shape of record and format of file."""

import csv
import json
import random

import datasets
import pandas
import pyarrow.parquet
import pytest

from tests.data import templates as t
from tests.data.helpers import jsonl, pieces, rows_of, shown
from tests.data.templates import assistant, call, tokenizer_with, tool, user

WORDS = [
    "a",
    "NA",
    "null",
    "42",
    "é😀",
    '"quoted"',
    "tab\there",
    "line\nbreak",
    "x,y",
    "\\n",
    "<|eot|>",
    "[1]",
]
# Every call names its keys in one order, as an Arrow struct has only one. Each key is missing from some.
VALUES = {
    "city": ["Zürich", "", "2024-05-01"],
    "days": [1, 2.5, 7],
    "scale": [2.0, 3.0],
    "filter": [{"open": True}, {"open": False, "tags": ["x"]}],
}
TOOLS = [tool("f", city="string", days="number"), tool("g", days="number", scale="number", filter="object")]


def conversations(rng, with_tools):
    """(messages, tools); the first has every key, which sets their order in a struct."""

    def text():
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 3)))

    def arguments(keys):
        return {key: rng.choice(VALUES[key]) for key in keys if rng.random() < 0.7}

    if with_tools:
        every = call("f", {key: values[-1] for key, values in VALUES.items()})
        yield [user("q"), assistant("", tool_calls=[every])], TOOLS
    for _ in range(12):
        messages = [{"role": "system", "content": text()}] * rng.randint(0, 1)
        for _ in range(rng.randint(1, 3)):
            messages.append(user(text()))
            if with_tools and rng.random() < 0.5:
                calls = [call("f", arguments(["city", "days"])), call("g", arguments(list(VALUES)[1:]))]
                messages.append(assistant("", tool_calls=rng.sample(calls, rng.randint(1, 2))))
                messages.append({"role": "tool", "content": text()})
            thought = {"reasoning_content": text()} if rng.random() < 0.4 else {}
            messages.append(assistant(text(), **thought))
        if rng.random() < 0.3:
            messages[-1:-1] = [assistant(""), user(text())]
        yield messages, rng.sample(TOOLS, rng.randint(0, 2)) if with_tools else []
    yield [user("unanswered"), assistant("")], []


def inline(message):
    thought = message.get("reasoning_content")
    return f"<think>\n{thought}\n</think>\n\n{message['content']}" if thought else message["content"]


def split_system(messages):
    has_system = messages[0]["role"] == "system"
    return ({"system": messages[0]["content"]}, messages[1:]) if has_system else ({}, messages)


def plain(messages, tools):
    return {"messages": messages} | ({"tools": tools} if tools else {})


def openai(messages, tools):
    def convert(message):
        calls = [
            call(given["function"]["name"], json.dumps(given["function"]["arguments"], separators=(",", ":")))
            for given in message.get("tool_calls", [])
        ]
        empty = {"function_call": None, "refusal": None, "thinking": message.get("reasoning_content", "")}
        return {"role": message["role"], "content": message["content"] or None, "tool_calls": calls, **empty}

    return {"messages": list(map(convert, messages)), "tools": tools}


def parts(messages, tools):
    def convert(text):
        return [{"type": "text", "text": part} for part in (text[:1], text[1:]) if part]

    return plain([message | {"content": convert(message["content"])} for message in messages], tools)


def sharegpt(messages, tools):
    def convert(message):
        if calls := [given["function"] for given in message.get("tool_calls", [])]:
            return {"from": "function_call", "value": json.dumps(calls if calls[1:] else calls[0])}
        speaker = {"user": "human", "assistant": "gpt", "tool": "observation"}[message["role"]]
        return {"from": speaker, "value": inline(message)}

    system, messages = split_system(messages)
    schemas = json.dumps([given["function"] for given in tools])
    return {"conversations": list(map(convert, messages)), "tools": schemas, **system}


def message_lists(messages, tools):
    first = [message["role"] for message in messages].index("assistant")
    return {"prompt": messages[:first], "completion": messages[first:], "tools": tools}


def alpaca(messages, _):
    system, messages = split_system(messages)
    *history, (question, answer) = [
        [messages[at]["content"], inline(messages[at + 1])] for at in range(0, len(messages), 2)
    ]
    return {"instruction": question, "input": "", "output": answer, "history": history, **system}


def columns(records):
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def as_cells(records):
    return [
        {name: value if isinstance(value, str) else json.dumps(value) for name, value in record.items()}
        for record in records
    ]


def write_delimited(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(
            file, list(columns(records)), delimiter="," if path.suffix == ".csv" else "\t"
        )
        writer.writeheader()
        writer.writerows(as_cells(records))


def write_arrow(path, records):
    pyarrow.parquet.write_table(pyarrow.table(columns(records)), path, row_group_size=3)


WRITERS = {
    "a.jsonl": jsonl,
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    "a.csv": write_delimited,
    "a.tsv": write_delimited,
    "pandas.csv": lambda path, records: pandas.DataFrame(records).to_csv(path),
    "arrow.parquet": write_arrow,
    "strings.parquet": lambda path, records: write_arrow(path, as_cells(records)),
    "pandas.parquet": lambda path, records: pandas.DataFrame(records).to_parquet(path),
    "datasets.parquet": lambda path, records: datasets.Dataset.from_dict(columns(records)).to_parquet(path),
    "json-type.parquet": lambda path, records: datasets.Dataset.from_dict(
        columns(records), on_mixed_types="use_json"
    ).to_parquet(path),
}


@pytest.mark.parametrize(
    ("seed", "template", "with_tools"),
    [(0, t.TOOLS, True), (1, t.REASONING, True), (2, t.STRING_ARGUMENTS, True), (3, t.STRIPPING, False)],
    ids=range(4),
)
def test_every_shape_in_every_format(tmp_path, seed, template, with_tools):
    chats, tokenizer = list(conversations(random.Random(seed), with_tools)), tokenizer_with(template)
    clean = rows_of(
        jsonl(tmp_path / "clean.jsonl", [plain(*chat) for chat in chats]), tokenizer, seq_len=2048
    )
    expected, texts = pieces(clean), shown(clean, tokenizer)
    targets = "".join(part.partition("⟧")[0] for text in texts for part in text.split("⟦")[1:])
    for message in (message for messages, _ in chats for message in messages):
        if message["role"] == "assistant":
            assert message["content"] in targets and message.get("reasoning_content", "") in targets
        for given in message.get("tool_calls", []):
            assert json.dumps(given["function"]["arguments"], ensure_ascii=False) in targets

    for shape in [plain, openai, parts, sharegpt, message_lists] + [alpaca] * (not with_tools):
        for name, write in WRITERS.items():
            path = tmp_path / f"{shape.__name__}-{name}"
            write(path, [shape(*chat) for chat in chats])
            rows = rows_of(path, tokenizer, seq_len=2048)
            assert pieces(rows) == expected, (path.name, set(shown(rows, tokenizer)) ^ set(texts))


def answers(path):
    tokenizer = tokenizer_with(t.TOOLS)
    return sorted(text.split("⟦")[1] for text in shown(rows_of(path, tokenizer, seq_len=512), tokenizer))


def test_arguments_in_a_map_keep_their_order(tmp_path):
    arguments = [{"a": 1, "b": 2.5}, {"b": 3, "a": 4}, {}]
    records = [{"messages": [user("q"), assistant("", tool_calls=[call("f", one)])]} for one in arguments]
    text, listed, struct = pyarrow.string(), pyarrow.list_, pyarrow.struct
    function = struct({"name": text, "arguments": pyarrow.map_(text, pyarrow.float64())})
    message = struct({"role": text, "content": text, "tool_calls": listed(struct({"function": function}))})
    table = pyarrow.Table.from_pylist(records, pyarrow.schema({"messages": listed(message)}))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert answers(tmp_path / "a.parquet") == answers(jsonl(tmp_path / "a.jsonl", records))


def test_a_tools_schema_undoes_what_pandas_does_to_arguments(tmp_path):
    tools = [tool("f", n="integer", note="string"), tool("g", q="string")]
    tools[0]["function"]["parameters"]["required"] = ["note"]
    calls = [call("f", {"n": 3, "note": None}), call("g", {"q": "x"})]
    records = [{"messages": [user("q"), assistant("", tool_calls=[one])], "tools": tools} for one in calls]
    write_arrow(tmp_path / "first.parquet", records)
    pandas.read_parquet(tmp_path / "first.parquet").to_parquet(tmp_path / "a.parquet")  # n is now a float
    datasets.Dataset(pyarrow.parquet.read_table(tmp_path / "first.parquet")).to_json(tmp_path / "back.jsonl")
    expected = ['[f {"n": 3, "note": null}]<|eot|>⟧', '[g {"q": "x"}]<|eot|>⟧']
    assert answers(tmp_path / "a.parquet") == answers(tmp_path / "back.jsonl") == expected
    assert "order of their Arrow column" in rows_of(tmp_path / "a.parquet", tokenizer_with(t.TOOLS)).summary()
