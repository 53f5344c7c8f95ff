"""Evaluation saves its replies, and its metrics follow from them."""

import json
import statistics

import harness
import pytest


def test_evaluating_alone_starts_no_trainer_and_reports_in_full(cluster, tiny_model, tmp_path):
    rows = [
        {"prompt": question, "answer": str(n)} | ({"data_source": "quiz"} if n < 2 else {})
        for n, question in enumerate(harness.QUESTIONS)
    ]
    path = tmp_path / "test.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = harness.train(
        tmp_path / "run",
        *(f"model.path={tiny_model}", f"data.val={path}", "run.steps=0"),
        f"reward.function=[exact,{harness.REWARD}]",
        *("eval.temperature=1", "eval.samples_per_prompt=2", "rollout.max_new_tokens=2"),
    )
    assert [log.name for log in result.folder.glob("logs/*")] == ["rollout-0.log"]
    replies = harness.read_lines(result.folder / "samples/val-0.jsonl")
    assert [(r["row"], r["answer"]) for r in replies[::2]] == [(n + 1, str(n)) for n in range(7)]
    assert [r["source"] for r in replies] == ["quiz"] * 4 + [str(path)] * 10
    assert all(rows[r["row"] - 1]["prompt"] in r["prompt"] for r in replies)
    rewards = [reply["reward"] for reply in replies]
    expected = {
        "val/reward": statistics.fmean(rewards),
        "val/std": statistics.pstdev(rewards),
        "val/quiz/reward": statistics.fmean(rewards[:4]),
        "val/varied": statistics.fmean(reply["scores"]["varied"] for reply in replies),
        "val/truncated": statistics.fmean(r["finish_reason"] == "length" for r in replies),
    }
    (metrics,) = result.metrics
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert 1 < metrics["val/length_mean"] <= 2
    page = (result.folder / "report.html").read_text()
    assert "Evaluation at step 0" in page and "Most evaluation replies" in page
    assert "Most evaluation replies" in result.output
