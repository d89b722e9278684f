"""A `Trainer`'s evaluation as a site's."""

import warnings
from copy import copy
from typing import Any

from transformers import Trainer

from fedscaffold._contract.equations import mean_metrics
from fedscaffold._contract.records import Evaluation
from fedscaffold.torch._trainers.rounds import numbers_in, replaced

_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time", "_jit_compilation_time")


def evaluation_of(trainer: Trainer) -> Evaluation | None:
    """Runs the trainer's evaluation. The loss of several data sets is their mean by examples."""
    losses: list[tuple[int, dict[str, float]]] = []
    loop: Any = trainer.evaluation_loop

    # The metrics that `evaluate` returns do not count the examples.
    def counting_loop(*args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if (loss := (output.metrics or {}).get(f"{metric_key_prefix}_loss")) is not None:
            losses.append((output.num_samples or 0, {"loss": loss}))
        return output

    # These weights are the job's, so the user's callbacks and logs must not notice.
    state, control = copy(trainer.state), copy(trainer.control)
    state.log_history = []
    with (
        replaced(trainer, evaluation_loop=counting_loop, state=state, control=control),
        replaced(trainer.callback_handler, callbacks=[]),
    ):
        logged = numbers_in(trainer.evaluate())
    if not (mean := mean_metrics(part for part in losses if part[0])):
        warnings.warn(
            "the trainer's evaluation gives no loss, so the job gets none from this site; "
            "check eval_dataset and TrainingArguments(label_names=...)",
            stacklevel=1,
        )
        return None
    metrics = {
        name.removeprefix("eval_"): value
        for name, value in logged.items()
        if name.startswith("eval_") and name != "eval_loss" and not name.endswith(_TIMINGS)
    }
    return Evaluation(loss=mean["loss"], examples=sum(n for n, _ in losses), metrics=metrics)
