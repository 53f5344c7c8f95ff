"""The standard loop. Algorithm, placement, engine and staleness are config, not other loops."""

from rlhf.run import Run


def train(run: Run) -> None:
    for step in run.steps():  # Resumes, evaluates, logs and saves.
        for batch in run.rollout.batches(step):  # Scored groups; one batch if a barrier is needed.
            batch = run.annotate(batch)  # Reference and old log-probs, values.
            run.learn(run.advantages(batch))  # Actor and critic.
        run.update()  # Further mini-batches and epochs, and the optimizer step.
        run.sync()
