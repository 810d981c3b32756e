"""How well a model answers a synthetic task, and the words for it."""

from typing import Any

import torch

from headlab.data.tasks import TEST_EXAMPLES

SOLVED = 0.9  # the share of right answers that counts towards `capacity`


def score(module: Any) -> None:
    """The share of right answers at each difficulty. Every rank takes all the test examples."""
    task, shares = module.task, {}
    for index, difficulty in enumerate(task.difficulties):
        rows = range(index * TEST_EXAMPLES, (index + 1) * TEST_EXAMPLES)
        inputs, targets = map(torch.from_numpy, task.val_batch(module.settings.model.context, rows))
        parts = inputs.to(module.device).split(module.job.rows_at_once)
        with module.trainer.precision_plugin.forward_context():
            guesses = torch.cat([module.model(part).argmax(-1) for part in parts]).cpu()
        shares[str(difficulty)] = (guesses == targets)[targets >= 0].double().mean().item()
    capacity = max((int(n) for n, share in shares.items() if share >= SOLVED), default=0)
    module.progress.scores = {"accuracy": shares, "capacity": capacity}
    module.publish({f"val/accuracy_{n}": share for n, share in shares.items()})


def score_table(unit: str, summary: dict[str, Any]) -> str:
    shares = summary["accuracy"]
    return (
        f"{unit.capitalize()}{''.join(f'{n:>6}' for n in shares)}\n"
        f"Right{''.join(f'{share:>6.0%}' for share in shares.values())}\n"
        f"Capacity: {summary['capacity']} {unit}, the most that it answers {SOLVED:.0%} right"
    )
