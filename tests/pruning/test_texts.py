"""`surefoot prune` on a Hugging Face text model, and the files of texts that it reads."""

import csv
import json
from pathlib import Path

import pytest
import tokenizers
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from surefoot.base.errors import InputError
from surefoot.cli.main import run
from surefoot.pruning import text_files
from surefoot.pruning.spec import Sources
from surefoot.pruning.texts import TextReader

from transformer_models import VOCABULARY, build, sentences

TEXTS = [" ".join(f"w{word}" for word in row.tolist()) for row in sentences(40)]
ROWS = [("fine, really", "1"), ('a "dull" film', "0"), ("so; so", "2")]


def tokenizer():
    words = ["<unk>", "<pad>", "<s>", *(f"w{index}" for index in range(3, VOCABULARY)), "##x"]
    model = tokenizers.models.WordPiece(
        {word: index for index, word in enumerate(words)}, unk_token="<unk>"
    )
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")


def reader(family, **flags):
    sources = Sources("", None, "", None, (), (), None, None, False, **flags)
    return TextReader(build(family), tokenizer(), sources, seed=0)


def read(name, content, texts=(), label=None):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def is_label(cell):
        return str(cell) in ("0", "1", "2")

    table = text_files.read_table(Path(name), [*texts, *filter(None, [label])], is_label)
    columns = text_files.choose_columns(table, texts, label, is_label)
    chosen = (table.columns[name] for name in (*columns.texts, columns.label) if name)
    return [tuple(map(str, row)) for row in zip(*chosen, strict=True)]


def command(capsys, line):
    code = run([*line.split(), "--json"])
    out, err = capsys.readouterr()
    return json.loads(out) if code == 0 else (code, err)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"fine, really",1\n"a ""dull"" film",0\nso; so,2\n'),
        ("a.tsv", 'fine, really\t1\na "dull" film\t0\n\nso; so\t2'),
        ("a.tsv", '# Exported today\n1\tfine, really\n0\ta "dull" film\n2\tso; so\n'),
        ("a.CSV", 'Reviews\r\n\r\n;Sentence;LABEL;\r\n'
                  '7;fine, really;1;\r\n8;"a ""dull"" film";0;\r\n;;;\r\n9;"so; so";2;'),
        ("a.tsv", 'body\tstars\nfine, really\t1\na "dull" film\t0\nso; so\t2'.encode("utf-16")),
        ("a.jsonl", "\n".join(json.dumps({"idx": 0, "text": t, "label": int(y)}) for t, y in ROWS)),
    ],
)  # fmt: skip
def test_tables_as_people_save_them_read_alike(name, content):
    assert read(name, content) == ROWS


@given(
    st.lists(st.text(' ab,;"\t\né', min_size=1).map(lambda x: f"a{x}b"), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
)
def test_any_texts_that_csv_writes_are_read_back(texts, separator):
    rows = [(text, str(index % 3)) for index, text in enumerate(texts)]
    with Path("a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("text", "label"), *rows])
    assert read("a.csv", Path("a.csv").read_bytes()) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,1\nwell, no,0\n", "line 3: it has 3 cells"),
        ("a.tsv", "one\ttwo\t1\nthree\tfour\t0\n", "'1' or '2'. Say which with --text-column"),
        ("a.tsv", "one\t0\t1\nthree\t1\t0\n", "Say which with --label-column"),
        ("a.tsv", "Reviews\none\t0\ntwo\t1\n", "line 2: it has 2 cells, and line 1 has 1"),
        ("a.csv", "text,Text\na,b\n", "two columns called 'text'"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: it is not valid JSON"),
        ("a.txt", "\n \n", "is empty"),
        ("a.txt", b"\0\1\2\xff" * 9, "is not text"),
    ],
)
def test_a_file_that_is_broken_or_ambiguous_says_why(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_columns_are_chosen_by_name_or_number():
    content = "a\tb\tc\none\ttwo\t1\nthree\tfour\t0\n"
    assert read("a.tsv", content, ("B", "1"), "c") == [("two", "one", "1"), ("four", "three", "0")]
    with pytest.raises(InputError, match="no column 'd', but a, b, c"):
        read("a.tsv", content, ("d",))


def test_labels_are_the_models_names_or_numbers_and_a_tag_goes_to_a_words_first_token():
    Path("a.csv").write_text("text,label\nw3,label_2\nw4,1.0\n")
    (batch,) = reader("bert").read(Path("a.csv"))
    assert dict(zip(batch["input_ids"][:, 0].tolist(), batch["labels"].tolist(), strict=True)) == {
        3: 2,
        4: 1,
    }
    Path("a.csv").write_text("text,label\nw3,0\nw4,good\n")
    with pytest.raises(InputError, match="line 3: the label 'good' is none of the model's"):
        reader("bert").read(Path("a.csv"))
    Path("a.jsonl").write_text('{"tokens": ["w5x", "w6"], "ner_tags": [2, "LABEL_1"]}')
    assert reader("roberta").read(Path("a.jsonl"))[0]["labels"].tolist() == [[2, -100, 1]]


def test_running_text_is_cut_into_windows_and_no_token_is_lost():
    Path("a.txt").write_text("\n".join(TEXTS))
    (batch,) = reader("llama", max_length=30).read(Path("a.txt"))
    assert batch["input_ids"].shape[1] == 30
    tokens = batch["input_ids"][batch["attention_mask"] > 0].tolist()
    assert tokens == [word for row in sentences(40) for word in row.tolist()]


def test_the_command_prunes_a_language_model_and_exports_a_folder_that_generates(capsys):
    build("llama").save_pretrained("dense")
    tokenizer().save_pretrained("dense")
    Path("a.txt").write_text("\n".join(TEXTS))
    line = "prune dense --data a.txt --max-length 16 --params 0.7 --curve 0"
    found = command(capsys, f"{line} --hf-compatible --out run")
    assert (found["metric"], found["search"]) == ("perplexity", "sensitivity")
    assert found["params"] <= 0.7
    assert command(capsys, "export run small")["path"] == "small"
    (generated,) = hf.pipeline("text-generation", "small")("w5 w6", max_new_tokens=3)
    assert generated["generated_text"].startswith("w5 w6")
    for flags, message in {
        "--size 8": "--size is for images",
        "--text-column a": "has no columns",
        "--max-length 9999": "max_length=9999 must",
    }.items():
        assert message in command(capsys, f"{line} {flags}")[1]


def test_a_stray_quote_is_a_character_and_a_huge_cell_is_named():
    assert read("a.csv", 'text,label\ngood,1\n"Alien" wins,0') == [
        ("good", "1"),
        ('"Alien" wins', "0"),
    ]
    with pytest.raises(InputError, match="line 2: it has over 131,072"):
        read("a.csv", f"text,label\n{'a' * 140_000},1")


def test_a_bad_first_label_is_not_taken_for_a_header():
    assert read("a.tsv", "one\tNaN\ntwo\t0\nthree\t1\nfour\t1")[0] == ("one", "NaN")
