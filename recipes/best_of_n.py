"""Best-of-n fine-tuning: imitate the best reply of each group, if it beat any other."""

from rlhf.run import Run
from rlhf.samples import by_group


def train(run: Run) -> None:
    for step in run.steps():
        imitated = 0
        for batch in run.rollout.batches(step):
            winners = []
            for group in by_group(batch):
                best = max(group, key=lambda sample: (sample.reward, -sample.length))
                if best.reward > min(sample.reward for sample in group):
                    best.advantage = 1.0  # The policy gradient is then the likelihood's.
                    winners.append(best)
            run.learn(run.annotate(winners))
            imitated += len(winners)
        run.log({"best_of_n/imitated": imitated})
        run.update()
        run.sync()
