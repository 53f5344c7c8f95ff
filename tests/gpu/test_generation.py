"""Bursts, drafts and FP8 on vLLM's CUDA graphs, against plain transformers."""

import nodes
import plain
import pytest
import tiny
import torch
from harness import PLUGINS

pytestmark = pytest.mark.gpu
TEMPERATURE = 0.4
WIDE = {"head_dim": 64, "hidden_size": 256}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With one stop token, so that most replies cross several blocks of the cache."""
    folder, made = tmp_path_factory.mktemp("model"), tiny.model("qwen2", **WIDE)
    made.generation_config.eos_token_id = 0
    made.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def train(small, model, tmp_path):
    def run(*overrides):
        settings = f"model.path={model}", "rollout.engine=vllm", "run.keep_checkpoints=0"
        return nodes.train(tmp_path / "run", *small, *settings, *overrides)

    return run


@pytest.mark.parametrize(
    "settings",
    ["", "rollout.engine_args.enforce_eager=true", "rollout.speculative_tokens=3"],
    ids=["bursts", "eager-bursts", "drafts"],
)
def test_replies_have_the_models_distribution(train, model, settings):
    sizes = "rollout.samples_per_prompt=35", "rollout.max_new_tokens=61", "run.steps=2"
    sampling = f"rollout.temperature={TEMPERATURE}", "actor.lr=0"
    result = train(f"run.loop={PLUGINS}/recording.py:replies", *sizes, *sampling, *settings.split())
    log = (result.folder / "logs/rollout-0.log").read_text()
    assert ("leaves scheduling to vLLM" in log) == ("speculative" in settings)
    assert ("own attention kernel in 2 layers" in log) != ("speculative" in settings)
    assert "must use the `spawn`" not in log, "vLLM's processes import anew"
    exact, gaps, surprises, variance = plain.load(model), [], 0, 0
    records = [torch.load(result.folder / f"step-{step}.pt") for step in (1, 2)]
    for sample in records[0]["samples"] + records[1]["samples"]:
        ids, live = torch.tensor(sample["ids"]), torch.tensor(sample["mask"])
        with torch.no_grad():
            expected = (exact(ids[None]).logits[0, :-1][live[1:]] / TEMPERATURE).log_softmax(-1)
        chosen = expected.gather(1, ids[live][:, None])[:, 0]
        gaps.append((chosen - torch.tensor(sample["logprobs"])).abs())
        mean = (expected.exp() * expected).sum(1)
        surprises += (chosen - mean).sum()
        variance += ((expected.exp() * expected**2).sum(1) - mean**2).sum()
    gaps, deviations = torch.cat(gaps), surprises / variance.sqrt()
    print(f"{len(gaps)} tokens: gap {gaps.mean():.3f}, at most {gaps.max():.2f}; {deviations:.1f}")
    assert len(gaps) > 8000 and gaps.mean() < 0.1 and gaps.max() < 1
    assert abs(deviations) < 4, "the log-probs are right, but tokens were drawn otherwise"


def test_fp8_follows_the_actor_and_notices_faults(train):
    """At this rate, an engine that kept its old weights would have a gap above 1."""
    loop = f"run.loop={PLUGINS}/sync_faults.py:in_any_engine"
    result = train("rollout.quantization=fp8", loop, "run.steps=4", "actor.lr=1e-2")
    gaps, errors = [r["rollout/logprob_gap"] for r in result.steps], result.folder / "errors.pt"
    print(gaps, errors := torch.load(errors))
    assert gaps[0] > 0.03 and max(gaps) < 0.3  # In bf16, it is under 0.03.
    assert "checksum is wrong" in errors["flip"]
    assert "have had 0 updates" in errors["missed update"]
    assert "differ from those that it loaded from disk" in errors["changed weights"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [320, 151936])
def test_log_probs_are_those_of_log_softmax(dtype, width):
    from rlhf.rollout.engines.vllm_worker import token_logprobs

    logits = (8 * torch.randn(5, width + 64, device="cuda", dtype=dtype))[:, :width]
    logits[1, :-7] = -torch.inf  # As top-k leaves them.
    ids = torch.tensor([[0], [width - 1], [7], [300], [width - 1]], device="cuda")
    expected = logits.double().log_softmax(1).gather(1, ids)
    assert (token_logprobs(logits, ids) - expected).abs().max() < 1e-4


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(12, 2, 128), (3, 3, 64), (16, 1, 256)])
@pytest.mark.parametrize(
    "lengths",
    [[1], [30_000], [17, 16, 15, 0, 0], [9000, *range(1, 700, 3), 0]],
    ids=["first", "long", "padded", "uneven"],
)
def test_decoding_attention_is_that_of_each_whole_context(heads, kv_heads, size, lengths):
    """The cache is NaN wherever no request has written."""
    from rlhf.rollout.engines.vllm_attention import attend

    torch.manual_seed(0)
    with torch.device("cuda"):
        counts = [-(-length // 16) for length in lengths]
        owned = (torch.randperm(sum(counts)) + 1).int().split(counts)
        pages = torch.nn.utils.rnn.pad_sequence(owned, batch_first=True)
        cache = torch.full((sum(counts) + 1, 16, kv_heads, 2 * size), torch.nan).bfloat16()
        q = torch.randn(len(lengths), heads + 4, size).bfloat16()[:, :heads]
        expected = torch.zeros_like(q).float()
        for row, length in enumerate(lengths):
            states, tokens = (
                torch.randn(length, kv_heads, 2 * size).bfloat16(),
                torch.arange(length),
            )
            cache[pages[row, tokens // 16], tokens % 16] = states
            k, v = states.float().repeat_interleave(heads // kv_heads, 1).split(size, 2)
            weights = (0.2 * torch.einsum("hd,khd->hk", q[row].float(), k)).softmax(1)
            expected[row] = torch.einsum("hk,khd->hd", weights, v)
        found = torch.full_like(q, torch.nan)
        attend(q, cache.transpose(1, 2), pages, torch.tensor(lengths).int(), 0.2, found)
    assert ((found - expected).norm(dim=2) <= 0.01 * expected.norm(dim=2)).all()
