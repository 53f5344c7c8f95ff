"""Evaluation's prompts stay apart from training's, and stored runs keep their data."""

import json

import pytest
import tiny

from rlhf import data
from rlhf.config.inputs import DataConfig
from rlhf.errors import InputError

TOKENIZER = tiny.tokenizer()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def load(tmp_path):
    def load(text, name="d.jsonl", **keys):
        (tmp_path / name).write_text(text)
        config = DataConfig(train=str(tmp_path / name), **keys)
        return data.load(config, data.Renderer(TOKENIZER, config), seed=0)

    return load


REPEATED = lines({"prompt": f"q{i % 20}", "id": i} for i in range(100))


@pytest.mark.parametrize("holdout", [5, 0.25])
def test_no_row_of_a_held_out_prompt_is_trained_on(load, holdout):
    loaded = load(REPEATED, holdout=holdout)
    held = [prompt.content for prompt in loaded.val]
    assert len(held) == len(set(held)) == 5
    assert [prompt.columns["id"] for prompt in loaded.train] == [
        i for i in range(100) if f"q{i % 20}" not in held
    ]
    with pytest.raises(InputError, match="leaves none of the 20 distinct prompts"):
        load(REPEATED, holdout=20)


def test_white_space_around_a_prompt_does_not_make_it_another(load):
    rows = ({"prompt": f"q{i}{end}"} for i in range(10) for end in ("", " ", "\n"))
    loaded = load(lines(rows), holdout=4)
    held, trained = ({p.content.strip() for p in part} for part in (loaded.val, loaded.train))
    assert (len(held), len(trained), held & trained) == (4, 6, set())


def test_rows_that_all_open_alike_are_told_apart_by_their_other_columns(load):
    loaded = load(lines({"prompt": "Guess.", "secret": i % 10} for i in range(30)), holdout=3)
    held, trained = ({p.columns["secret"] for p in part} for part in (loaded.val, loaded.train))
    assert (len(held), len(trained), held & trained) == (3, 7, set())


def test_an_overlap_with_the_training_data_is_named(load, tmp_path):
    val = tmp_path / "val.jsonl"
    val.write_text(lines([{"question": "new"}, {"question": [{"role": "user", "content": "q3"}]}]))
    warning = load(REPEATED, val=str(val)).notes[-1]
    assert f"1 of the 2 prompts of data.val are also in data.train, first {val} line 2" in warning
    assert not any("Warning" in note for note in load(lines([{"prompt": "a"}]), val=str(val)).notes)
    assert "5 of the 5 prompts" in load(REPEATED, holdout=5, holdout_by="row").notes[-1]


DISTINCT = lines({"prompt": f"q{i}", "context": "c"} for i in range(40))
STORED = {
    "distinct": ("d.jsonl", DISTINCT, {"holdout": 0.1}, {}),
    "no held row repeats": (
        "d.jsonl",
        DISTINCT + lines([{"prompt": "q0"}] * 9),
        {"holdout": 1},
        {},
    ),
    "latex": ("d.jsonl", DISTINCT, {"prompt_template": r"{prompt} \boxed{context}"}, {}),
    "csv": ("d.csv", 'Title\nprompt,answer\n"a, b",1\n', {}, {}),
    "quoted tsv": ("d.tsv", 'prompt\tanswer\n"a ""b"""\t1\n', {}, {}),
    "repeated": ("d.jsonl", REPEATED, {"holdout": 5}, {"holdout_by": "row"}),
    "system": (
        "d.jsonl",
        lines([{"prompt": "a", "system": "S"}]),
        {},
        {"hidden_columns": ["system"]},
    ),
    "template": (
        "d.jsonl",
        DISTINCT,
        {"prompt_template": "{context}{prompt}"},
        {"hidden_columns": ["context"]},
    ),
    "plain tsv": ("d.tsv", 'prompt\tanswer\n"a"\t1\n', {}, {"tsv_quoting": True}),
}
FIRST_RELEASE = {
    "distinct": "e1d9e44a1ea191dae6dc11e3",
    "no held row repeats": "892c12c7a283e16c60f7d043",
    "latex": "f1ae5f8caee6d487d2a601bd",
    "csv": "3baadd5629ec56025766d43f",
    "quoted tsv": "465375a36a076cc8ed1dca07",
    "repeated": "fe69927548f489b1f55829ff",
    "system": "5a9ad993a2561ef4ad989b99",
    "template": "f1ae5f8caee6d487d2a601bd",
    "plain tsv": "1b42ef1fe51ed8aee10c6770",
}
"""The fingerprints that runs of commit be90a08 recorded."""


@pytest.mark.parametrize("case", STORED)
def test_a_stored_runs_fingerprint_holds_or_names_the_setting_that_restores_it(load, case):
    name, text, keys, restoring = STORED[case]
    assert load(text, name, **keys, **restoring).train.fingerprint[:24] == FIRST_RELEASE[case]
    for key, value in restoring.items():
        setting = f"data.{key}={json.dumps(value)}".replace('"', "")
        assert load(text, name, **keys).train.fingerprint.endswith(f"as with {setting}")
