"""A module's validation as a site's evaluation."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.data import _extract_batch_size

from fedscaffold._contract.equations import mean_metrics
from fedscaffold._contract.records import Evaluation
from fedscaffold.torch._model.roles import is_metric
from fedscaffold.torch._processes import Processes
from fedscaffold.torch._trainers.rounds import numbers_in, replaced
from fedscaffold.torch._trainers.user_state import attributes_kept

_LOSS_NAMES = ("val_loss", "val/loss", "loss")
_LOGGED = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")


class Validation(Callback):  # type: ignore[misc]
    """The callback that turns a run of the validation loop into an `Evaluation`.

    Attributes:
        names: What the validation has logged.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()
        # For each data loader, its batches' sizes with the losses that the step returned.
        self._batches: dict[int, list[tuple[int, dict[str, float]]]] | None = None

    def run(self, trainer: Any, processes: Processes) -> Evaluation | None:
        """Runs the fit's own validation loop, since `trainer.validate` cannot run inside `fit`.

        These weights are the job's, so the user's callbacks and loggers must not notice.
        """
        batches: dict[int, list[tuple[int, dict[str, float]]]] = defaultdict(list)
        module, logs = trainer.lightning_module, trainer._logger_connector
        loop = trainer.fit_loop.epoch_loop.val_loop
        trainer.validating = True
        with (
            attributes_kept([module, *filter(is_metric, module.modules())]),
            replaced(
                trainer, callbacks=[self], **_copies(trainer, "should_stop", "_last_val_time")
            ),
            replaced(self, _batches=batches),
            replaced(loop, **_copies(loop, "_seen_batches_per_dataloader")),
            replaced(logs, _first_loop_iter=None, log_metrics=lambda *_, **__: None),
            replaced(logs, **_copies(logs, *_LOGGED)),
        ):
            outputs = loop.run()
        trainer.training = True
        parts = []
        for index, output in enumerate(outputs):
            logged = numbers_in(output)
            examples = sum(size for size, _ in batches[index])
            loss = _loss_in(logged, index) or mean_metrics(batches[index])
            parts.append((examples, loss, logged))
        parts = [part for own in processes.meet("the end of validation", parts) for part in own]
        if not (mean := mean_metrics((examples, loss) for examples, loss, _ in parts if examples)):
            warnings.warn(
                "the validation gives no loss, so the job gets no evaluation from this site; "
                "log 'val_loss' in the module, or return the loss from validation_step",
                stacklevel=1,
            )
            return None
        metrics = mean_metrics((examples, logged) for examples, _, logged in parts if examples)
        examples = sum(examples for examples, loss, _ in parts if loss)
        return Evaluation(loss=mean["loss"], examples=examples, metrics=metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self.names.update(trainer._results.metrics(on_step=False)["callback"])

    def on_validation_batch_end(
        self,
        trainer: Any,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._batches is not None:
            loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
            self._batches[dataloader_idx].append((size_of(batch), numbers_in({"loss": loss})))


def _copies(target: object, *names: str) -> dict[str, Any]:
    return {name: copy.copy(getattr(target, name, None)) for name in names}


def size_of(batch: Any) -> int:
    """The length of its first tensor, as Lightning counts it, or else 1."""
    # The public function warns, and to silence that would show every other warning again.
    sizes = (size for size in _extract_batch_size(batch) if size is not None)
    try:
        return int(next(sizes, 1))
    except Exception:  # it iterates whatever a batch holds, such as an array without dimensions
        return 1


def _loss_in(logged: Mapping[str, float], loader: int) -> dict[str, float]:
    own = {
        name.removesuffix(f"/dataloader_idx_{loader}").removesuffix("_epoch"): value
        for name, value in logged.items()
    }
    named = [name for name in _LOSS_NAMES if name in own]
    alike = [name for name in own if "loss" in name.lower() and "/dataloader_idx_" not in name]
    return {"loss": own[(named or alike)[0]]} if named or len(alike) == 1 else {}
