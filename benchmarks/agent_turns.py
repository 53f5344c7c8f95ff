"""Generation for agents with several turns and slow tools, against the one-turn workload.

Usage: python benchmarks/agent_turns.py MODEL DATA [key=value ...]

MODEL is one from make_model.py, and DATA is GSM8K's training set. Each step has 512 episodes in
flight. An agent takes args.turns turns, and waits args.tool_s between them. Nothing is trained.
The first step forks the processes, and is not counted.
"""

import contextvars
import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

STEPS = 3


def agent(prompt, base_url, api_key, args):
    """With a bare client, so that the time beyond the engine's is the endpoint's."""
    server, added = http.client.HTTPConnection(urlsplit(base_url).netloc), {}
    messages = [{"role": "user", "content": prompt.content}]
    for turn in range(args.turns):
        time.sleep(args.tool_s * bool(turn))
        began = time.perf_counter()
        body = json.dumps({"messages": messages}).encode()
        server.request("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
        response = server.getresponse()
        message = json.load(response)["choices"][0]["message"]
        added[f"added{turn}"] = time.perf_counter() - began - float(response.headers["Engine-S"])
        messages += [message, {"role": "user", "content": f"The tool says {turn}. " * 8}]
    server.close()
    return {"score": 0, **added}


async def watch(replica):
    """Count the engine's tokens, and have each response say how long the engine took."""
    from rlhf.agents.endpoint import Endpoint

    counts = replica.counts = {"read": 0, "cached": 0}
    generate, handle, spent = replica.engine.generate, Endpoint._handle, contextvars.ContextVar("s")

    async def timed(ids, *rest):
        began, reply = time.perf_counter(), await generate(ids, *rest)
        spent.get([]).append(time.perf_counter() - began)
        return reply

    async def stamped(endpoint, request):
        spent.set([])
        response = await handle(endpoint, request)
        response.headers["Engine-S"] = str(sum(spent.get()))
        return response

    async def counted(*arguments, **options):
        first = True
        async for output in stream(*arguments, **options):
            counts["read"] += first * len(output.prompt_token_ids)
            counts["cached"] += first * output.num_cached_tokens
            first = False
            yield output

    replica.engine.generate, Endpoint._handle = timed, stamped
    if type(replica.engine).__module__.endswith("vllm"):
        stream, replica.engine._llm.generate = replica.engine._llm.generate, counted


async def counts_of(replica):
    return replica.counts


def loop(run):
    replicas, tokens, seconds, added = run.replicas, 0, 0, []
    replicas.wait(replicas.call(watch))
    for step in run.steps():
        began = time.perf_counter()
        samples = [sample for batch in run.rollout.batches(step) for sample in batch]
        if step > 1:
            seconds += time.perf_counter() - began
            tokens += sum(sample.live for sample in samples)
            added += [v for s in samples for name, v in s.scores.items() if "added" in name]
        run.update()
        run.sync()
    counts = replicas.wait(replicas.call(counts_of))
    read, cached = (sum(own[name] for own in counts) for name in ("read", "cached"))
    result = {
        "tokens_a_second": round(tokens / seconds),
        "prefix_cache_hits": round(cached / read, 3) if read else None,
        "endpoint_ms_median": round(1000 * statistics.median(added), 2) if added else None,
    }
    Path(run.config.run.dir, "result.json").write_text(json.dumps(result))


def measure(*settings):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rlhf.train", f"run.dir={folder}", *settings]
        subprocess.run(command, stdout=sys.stderr, check=True)
        return json.loads(Path(folder, "result.json").read_text())


if __name__ == "__main__":
    model, data, *overrides = sys.argv[1:]
    shared = [f"recipe={Path(__file__).with_name('workload.yaml')}", f"run.loop={__file__}:loop"]
    shared += [f"model.path={model}", f"data.train={data}", f"run.steps={STEPS}"]
    turns = [f"rollout.agent={__file__}:agent", "args.turns=4", "args.tool_s=0.5"]
    turns += ["rollout.max_turn_tokens=128", "rollout.concurrent_episodes=512"]
    plain = [setting for setting in overrides if not setting.startswith("rollout.max_turn")]
    one, several = measure(*shared, *plain), measure(*shared, *turns, *overrides)
    print(f"One turn: {one}\nAgents:   {several}")
    print(f"{several['tokens_a_second'] / one['tokens_a_second']:.2f} times one turn's rate")
