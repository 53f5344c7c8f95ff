"""The real model learns the bundled task, and plain transformers agrees about the export."""

import harness
import nodes
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf.config.compose import RECIPES


def plain_score(folder):
    model, tokenizer = (a.from_pretrained(folder) for a in (AutoModelForCausalLM, AutoTokenizer))
    rows, right = harness.read_lines(RECIPES / "data/facts_val.jsonl"), 0
    for row in rows:
        batch = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**batch, max_new_tokens=6, do_sample=False)[
            0, batch.input_ids.shape[1] :
        ]
        right += tokenizer.decode(ids, skip_special_tokens=True).strip() == row["answer"]
    return right / len(rows)


@pytest.mark.slow
def test_the_quick_start_learns(tmp_path):
    result = nodes.train(tmp_path, "run.keep_checkpoints=0")
    before, after = (result.metrics[row]["val/reward"] for row in (0, -1))
    assert before < 0.3 and after >= 0.8
    assert plain_score(result.folder / "model") == after


def test_the_held_out_rows_are_unseen():
    for path in (RECIPES / "data").glob("*_val.jsonl"):
        train = path.with_name(path.name.replace("val", "train"))
        assert not set(path.read_text().splitlines()) & set(train.read_text().splitlines())
