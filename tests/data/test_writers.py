"""Files as datasets, pandas and other vendors' servers write them."""

import re

import datasets
import pandas
import pytest

from stretto.errors import StrettoError
from tests.data import templates as t
from tests.data.helpers import jsonl, rows_of, shown
from tests.data.templates import assistant, call, tokenizer_with, tool, trained, user

Q = user("q")
TRICKY = 'it\'s "array([1 2], dtype=object)" nan \\ }\n {'
TOOLS = [tool("find", city="string", days="integer")]
TABLES = {
    "calls": [
        {"messages": [user(TRICKY), assistant("", tool_calls=[call("find", arguments)])], "tools": TOOLS}
        for arguments in ({"city": "Oslo"}, {"days": 2})
    ],
    "completion": [{"prompt": [Q, assistant("a"), user(TRICKY)], "completion": [assistant("b")]}],
    "weights": [{"messages": [Q, assistant("a", weight=0), Q, assistant("b")]}],
    "history": [{"instruction": "q", "output": "a", "history": [["b", TRICKY], ["c", "d"]]}],
    "ids": [{"input_ids": list(range(5, 90)), "labels": [-100, -100, *range(7, 89), -100]}],
}
# Mistral v0.3: the id of a call and of its result must have nine characters.
SHORT_IDS = (
    "{% for m in messages %}{% set ids = m.tool_calls | map(attribute='id') | list "
    "+ ([m.tool_call_id] if m.role == 'tool' else []) %}{% for id in ids %}"
    "{{ '(' + id + ')' if id | length == 9 else raise_exception('bad id') }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize("form", ["csv", "json"])
@pytest.mark.parametrize("name", TABLES)
def test_what_datasets_exports_gives_the_tokens_of_its_records(tmp_path, name, form):
    path, tokenizer = tmp_path / f"table.{form}", tokenizer_with(t.TOOLS)
    getattr(datasets.Dataset.from_list(TABLES[name]), f"to_{form}")(path)
    assert shown(rows_of(path, tokenizer), tokenizer) == trained(tmp_path, t.TOOLS, *TABLES[name])


def test_a_list_that_numpy_shortened_is_refused(tmp_path):
    datasets.Dataset.from_list([{"input_ids": [7] * 2000}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(StrettoError, match="line 2: the field 'input_ids' must be a JSON list"):
        rows_of(tmp_path / "a.csv")


def test_layouts_that_are_not_read_are_refused_with_a_remedy_that_works(tmp_path):
    records, folder = [{"text": "one"}, {"text": "two"}], tmp_path / "saved"
    expected = rows_of(jsonl(tmp_path / "a.jsonl", records)).fingerprint
    pandas.DataFrame(records).to_json(tmp_path / "b.json")
    with pytest.raises(StrettoError, match="orient='records', lines=True"):
        rows_of(tmp_path / "b.json")
    pandas.DataFrame(records).to_json(tmp_path / "b.json", orient="records", lines=True)
    assert rows_of(tmp_path / "b.json").fingerprint == expected
    datasets.Dataset.from_list(records).save_to_disk(folder)
    with pytest.raises(StrettoError, match=r"load_from_disk.*to_parquet"):
        rows_of(folder)
    datasets.load_from_disk(folder).to_parquet(folder / "a.parquet")
    assert rows_of(folder).fingerprint == expected


def test_a_role_that_the_template_does_not_know_becomes_its_usual_one(tmp_path):
    def conversation(first, result):
        return [{"role": first, "content": "s"}, Q, {"role": result, "content": "r"}, assistant("a")]

    unusual, usual = conversation("developer", "ipython"), conversation("system", "tool")
    for template in (t.CHATML, t.TOOLS):
        assert trained(tmp_path, template, unusual) == trained(tmp_path, template, usual)
    [text] = trained(tmp_path, t.TOOLS.replace("'tool')", "'tool', 'developer')"), unusual)
    assert "<|im|>developer\ns" in text


def test_other_names_for_calls_and_reasoning(tmp_path):
    roles = ["prompter", "function-call", "tool_response", "AI"]
    parts = [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "a"}]
    values = ["q", '{"name": "f", "arguments": {}}', "r", parts]
    given = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    usual = [Q, assistant("", tool_calls=[call("f", {})]), {"role": "tool", "content": "r"}]
    usual.append(assistant("a", reasoning_content="R"))
    assert trained(tmp_path, t.REASONING, given) == trained(tmp_path, t.REASONING, usual)


@pytest.mark.parametrize("ids", [("call_abcdefghijkl", "call_2"), (None, None), ("abcdefghi", "123456789")])
def test_calls_get_the_ids_that_the_template_needs(tmp_path, ids):
    calls = [call("f", {}) | {"id": name} for name in ids]
    results = [{"role": "tool", "content": "r", "tool_call_id": name} for name in ids]
    texts = trained(
        tmp_path, t.TOOLS + SHORT_IDS, [Q, assistant("", tool_calls=calls), *results, assistant("a")]
    )
    first, second, *answered = re.findall(r"\((\w{9})\)", max(texts, key=len))
    assert answered == [first, second] and first != second
    assert (first == ids[0]) == (ids[0] == "abcdefghi")


def test_a_record_may_set_the_variables_of_the_template(tmp_path):
    template = "{{ effort | default('medium') }}" + t.TOOLS
    messages = [Q, assistant("a")]
    for given in ({"effort": "high"}, '{"effort": "high"}', {"effort": None}):
        [text] = trained(tmp_path, template, {"messages": messages, "chat_template_kwargs": given})
        assert text.startswith("high" if "high" in str(given) else "medium") and text.endswith("⟦a<|eot|>⟧")


def test_what_a_hermes_record_spells_out_is_not_written_twice(tmp_path):
    template = t.TOOLS.replace(
        "{{ m.content }}",
        "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}",
    )
    result = {"role": "tool", "content": "<tool_response>\nr\n</tool_response>\n"}
    for system, listed in ((f"<tools>{TOOLS}</tools>", 1), ('Call "find".', 2)):
        record = {
            "system": system,
            "tools": TOOLS,
            "messages": [Q, assistant("call"), result, assistant("a")],
        }
        [text] = trained(tmp_path, template, record)
        assert text.count("find") == listed and "tool\n<tool_response>r</tool_response><|eot|>" in text
