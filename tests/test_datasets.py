"""From the files that users have to the tokens that count."""

import csv
import io
import json

import datasets
import pyarrow.parquet
import pytest
import tokenizers
import transformers as hf

import executorch_go as eg
from executorch_go._hf.tuning import dataset, records
from executorch_go._hf.tuning.examples import example_of
from executorch_go._hf.tuning.tokens import Encoder

CHATML = (
    "{% for m in messages %}<go>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
)
PAIRS = [("agent?", "007"), ("left?", "None"), ("price; net", "1.50"), ('a "b", c', "NA\nnull"), ("día", "2020-01-01")]
CLEAN = 'prompt,completion\nagent?,007\nleft?,None\n"price; net",1.50\n"a ""b"", c","NA\nnull"\ndía,2020-01-01\n'
LINES = [json.dumps({"prompt": prompt, "completion": completion}, ensure_ascii=False) for prompt, completion in PAIRS]


def tokenizer_with(template=CHATML):
    """It has a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(["<go>", "<end>", "<eos>"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", chat_template=template)


def shown(record, template=CHATML):
    tokenizer = tokenizer_with(template)
    return dataset.marked(Encoder(tokenizer).encode(example_of(records.Record("here", record))), tokenizer)


def pairs_in(path):
    return [example_of(record).plain for record in records.read(str(path)).train]


def windows(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


def table(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("prompt", "completion"), *PAIRS])
    return text.getvalue()


FILES = {
    "clean.csv": CLEAN.encode(),
    "windows.CSV": windows("\n" + CLEAN.replace("prompt,completion", "Prompt, COMPLETION") + "\n,\n"),
    "semicolons.csv": table(";").encode(),
    "tabs.csv": table("\t").encode("utf-16"),
    "joined.csv": b"sep=;\n" + table(";").replace("left?", "\ufeffprompt;completion\nleft?").encode(),
    "clean.jsonl": "\n".join(LINES).encode(),
    "windows.jsonl": windows("\n\n".join(LINES).replace('"prompt"', '"Prompt"').replace('"1.50"', "1.50") + "\n\n"),
    "array.json": windows("[\n" + ",\n".join(LINES) + "]\n"),
    "lines.json": "\n".join(LINES).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_users_save_it(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert pairs_in(tmp_path / name) == PAIRS


def test_parquet_folders_and_the_hub(tmp_path, monkeypatch):
    data = datasets.Dataset.from_list(list(map(json.loads, LINES)))
    data.to_parquet(tmp_path / "in [brackets]" / "data" / "train-00000-of-00001.parquet")
    (tmp_path / "in [brackets]" / "Valid.jsonl").write_text(LINES[0])
    data.save_to_disk(tmp_path / "saved")
    assert pairs_in(tmp_path / "in [brackets]") == pairs_in(tmp_path / "saved") == PAIRS
    assert len(records.read(str(tmp_path / "in [brackets]")).held_out) == 1

    monkeypatch.setattr(
        datasets, "load_dataset", {"some/name": {"train": data, "test": data.select([0, 1])}}.__getitem__
    )
    assert pairs_in("some/name") == PAIRS and len(records.read("some/name").held_out) == 2
    with pytest.raises(eg.Error, match="no such file, and the hub does not give 'other'"):
        records.read("other")


def test_tabs_without_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\na\t"open\nb\tsize 5"\n')
    assert pairs_in(tmp_path / "a.tsv") == [("a", '"open'), ("b", 'size 5"')]


def test_parquet_adds_no_argument_to_a_call(tmp_path):
    rows = [{"arguments": {"x": 1}}, {"arguments": {"y": "s"}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [record.fields for record in records.read(str(tmp_path / "a.parquet")).train] == rows


def test_a_text_has_a_record_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(windows("one, two\n\n007\n"))
    (tmp_path / "a.csv").write_bytes(windows('Text\none, two\n\n"007"\n'))
    assert pairs_in(tmp_path / "a.txt") == pairs_in(tmp_path / "a.csv") == [("", "one, two"), ("", "007")]


BAD = [
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3: the JSON that starts here is not valid"),
    ("a.jsonl", b'{"text": "a"}\n{"question": "b"}', "line 2: it has 'question', but needs one of"),
    ("a.jsonl", b'{"text": "a", "Text": "b"}', "line 1: a record has 'text' twice"),
    ("a.jsonl", b'{"text": "\\ud800"}', "half of a surrogate pair"),
    ("a.jsonl", b'{"messages": [{"role": "robot", "content": "b"}]}', "message 1 has the role 'robot'"),
    ("a.jsonl", b'{"messages": [{"role": "user", "content": "b"}]}', "no turn of the assistant's"),
    ("a.jsonl", b'{"instruction": "a", "output": "b", "messages": []}', "has both 'messages' and 'instruction'"),
    ("a.json", b'[{"text": "a"}, 5]', "record 2: a record must be an object"),
    ("a.json", b" \n", "has no records"),
    ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f', "line 4: it has 3 columns, and the header has 2"),
    ("a.csv", b'prompt,completion\na,"b\nc,d', "line 2: its quotes do not pair up"),
    ("a.csv", b"prompt,completion\na,", "line 2: 'completion' is empty"),
    ("a.csv", b"prompt;completion,note\na;b,c", "header has both ',', ';'"),
    ("a.csv", b"prompt,completion\na,b\nd\xeda,c", "line 3: it is not UTF-8"),
    ("a.parquet", b"PAR1", "cannot read"),
    ("a.xlsx", b"", "must end in one of"),
]


@pytest.mark.parametrize(("name", "contents", "message"), BAD)
def test_a_bad_file_names_the_place_and_the_cause(name, contents, message, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(eg.Error, match=message):
        pairs_in(tmp_path / name)


def test_a_folder_with_two_training_files_is_ambiguous(tmp_path):
    for name in ("train.csv", "train.jsonl"):
        (tmp_path / name).touch()
    with pytest.raises(eg.Error, match="unclear which"):
        records.read(str(tmp_path))


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


ONE = "<go>user\nq<end>\n<go>assistant\n[[a<end>]]\n"
UNCOUNTED = ONE.replace("[", "").replace("]", "")
RECORDS = [
    ({"text": "abc"}, "a[[bc<eos>]]"),
    ({"text": "ab<eos>"}, "a[[b<eos>]]"),
    ({"messages": turns("q", "a", "q", "a")}, ONE + ONE),
    ({"messages": json.dumps(turns("q", "a")), "tools": None}, ONE),
    ({"prompt": "q", "completion": "a"}, ONE),
    ({"instruction": "q", "input": float("nan"), "output": "a"}, ONE),
    ({"messages": [*turns("q"), turns("", "a")[1] | {"weight": 0}, *turns("q", "a")]}, UNCOUNTED + ONE),
    (
        {"conversations": [*turns("q"), {"from": "function_call", "value": '{"name": "f"}'}]},
        ONE.replace("[[a", '[[{"name": "f"}'),
    ),
    ({"prompt": turns("q", "a", "q"), "completion": turns("", "a")[1:]}, UNCOUNTED + ONE),
    ({"conversations": [{"from": "Human", "value": "q"}, {"from": "GPT", "value": "a"}]}, ONE),
    (
        {"instruction": "q", "input": "", "output": "a", "text": "all of it", "system": "s"},
        "<go>system\ns<end>\n" + ONE,
    ),
    ({"instruction": "q", "input": "i", "output": "a", "history": [["q", "a"]]}, ONE + ONE.replace("q", "q\n\ni")),
    (
        {"messages": turns("assistant\na", "assistant")},
        "<go>user\nassistant\na<end>\n<go>assistant\n[[assistant<end>]]\n",
    ),
    ({"messages": turns("\x1b[2J", "é")}, "<go>user\n\\x1b[2J<end>\n<go>assistant\n[[é<end>]]\n"),
]


@pytest.mark.parametrize(("record", "expected"), RECORDS)
def test_what_counts_in_each_kind_of_record(record, expected):
    assert shown(record) == expected


TEMPLATES = {
    "it trims, and ends a finished chat with another token": (
        "{% for m in messages %}<go>{{ m.role[0] }} {{ m.content | trim }} <end>{% endfor %}"
        "{{ '<go>a' if add_generation_prompt else '<eos>' }}",
        "<go>u q <end><go>a[[ a <end>]]<go>u r <end><go>a[[ b <end><eos>]]",
    ),
    "only the last answer has a thought": (
        "{% for m in messages %}{{ m.role[0] }}:{{ '(hm)' if loop.last and m.role == 'assistant' }}{{ m.content }}<end>"
        "{% endfor %}{{ 'a:' if add_generation_prompt }}",
        "u:q<end>a:[[a <end>]]u:r<end>a:[[(hm)b<end>]]",
    ),
    "two tokens close an answer": (
        "{% for m in messages %}<go>{{ m.content }}<end><eos>{% endfor %}",
        "<go>q<end><eos><go>[[a <end><eos>]]<go>r<end><eos><go>[[b<end><eos>]]",
    ),
    "it has no prompt for an answer, and no end token": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}",
        "user: q|assistant: [[a ]]|user: r|assistant: [[b<eos>]]",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_answer_counts_whatever_the_template(name):
    template, expected = TEMPLATES[name]
    assert shown({"messages": turns("q", "a ", "r", "b")}, template) == expected


def test_a_tool_call_counts_and_its_result_does_not():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
    record = {
        "messages": [*turns("q"), call, {"role": "tool", "content": "7"}, *turns("", "a")[1:]],
        "tools": [{"n": 1}],
    }
    assert shown(record, "{{ tools | tojson }}" + CHATML) == (
        '[{"n": 1}]<go>user\nq<end>\n<go>assistant\n[[{"name": "f", "arguments": {"x": 1}}<end>]]\n'
        "<go>tool\n7<end>\n<go>assistant\n[[a<end>]]\n"
    )
    call["content"] = "let me look"
    with pytest.raises(eg.Error, match="leaves out the tool calls of message 2"):
        shown(record, CHATML.replace("m.tool_calls or ", ""))


def test_a_model_with_no_template():
    assert shown({"prompt": "q", "completion": " a"}, None) == "q[[ a<eos>]]"
    with pytest.raises(eg.Error, match="here: it is a chat, and the model has no chat template"):
        shown({"messages": turns("q", "a")}, None)


def prepared(fields, max_length):
    examples = [example_of(records.Record(f"line {number}", each)) for number, each in enumerate(fields, 1)]
    return dataset.prepare(examples, None, Encoder(tokenizer_with()), max_length)


def test_what_becomes_of_long_examples_is_said():
    fields = [{"messages": turns("q", "a")}, {"messages": turns("q", "a" * 40)}, {"messages": turns("q" * 40, "a")}]
    data = prepared([*fields, {"text": "t" * 70}], 30)
    assert data.notes[1:] == [
        "3 of 4 training examples are too long for --max-length 30.",
        "  1 cut at the end; the first is line 2",
        "  1 left out, since no token that counts is within that; the first is line 3",
        "  1 split into pieces; the first is line 4",
    ]
    assert max(len(each.ids) for each in data.train) == 30 and sum(each.counts.sum() for each in data.train[2:]) == 70


def test_no_copy_of_a_held_out_example_is_trained_on():
    data = prepared([{"text": f"text {number % 30}"} for number in range(90)], 30)
    train, held_out = ({each.ids.tobytes() for each in part} for part in (data.train, data.held_out))
    assert (len(train), len(held_out), len(train | held_out)) == (27, 3, 30)
