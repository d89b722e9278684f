"""Checks a site's update and lays it out for upload."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from fedscaffold._contract.arrays import (
    as_arrays,
    in_order,
    variates_in_order,
    without_aliases,
    zeros_for,
)
from fedscaffold._contract.checks import (
    finite_metrics,
    listed,
    optional_examples,
    quoted,
    real_number,
)
from fedscaffold._contract.manifest import Array, Manifest, Tensors
from fedscaffold._contract.records import PrivacySpent
from fedscaffold._contract.wire import sha256_of
from fedscaffold.errors import InvalidUpdate
from fedscaffold.v1 import aggregation_pb2


@dataclass(frozen=True, kw_only=True)
class Update:
    """The arguments of `Round.submit`."""

    weights: Mapping[str, Any]
    lr_sum: float | Mapping[str, float] | None = None
    variate: Mapping[str, Any] | None = None
    variate_delta: Mapping[str, Any] | None = None
    untrained: Collection[str] = ()
    examples: int | None = None
    metrics: Mapping[str, float] | None = None
    privacy: PrivacySpent | None = None

    def encode(
        self, manifest: Manifest, frozen: Tensors, corrected: bool
    ) -> tuple[aggregation_pb2.UpdateHeader, list[Array]]:
        """The header, less its addressing, and the arrays in wire order.

        The service checks the values; `frozen` are the tensors known to be unchanged.
        """
        forms = [f for f in ("lr_sum", "variate", "variate_delta") if getattr(self, f) is not None]
        if len(forms) > 1 or (corrected and not forms and manifest.variates):
            raise InvalidUpdate(
                "give exactly one of lr_sum, variate and variate_delta, "
                f"not {' and '.join(forms) or 'none'}"
            )
        arrays = in_order(
            self._uploaded(manifest, frozen), manifest.uploaded, "weights", InvalidUpdate
        )
        trainable = {spec.name: zeros_for(spec) for spec in manifest.trainable if self.untrained}
        untrained = checked_untrained(self.untrained, trainable)
        header = aggregation_pb2.UpdateHeader(
            tensors=manifest.uploaded_protos,
            examples=optional_examples(self.examples, 0, InvalidUpdate),
            metrics=finite_metrics(self.metrics, InvalidUpdate) or None,  # an empty map is slow
            untrained=[place for place, name in enumerate(trainable) if name in untrained],
        )
        if self.privacy is not None:
            if not isinstance(self.privacy, PrivacySpent):
                raise InvalidUpdate(f"privacy must be a PrivacySpent, not {quoted(self.privacy)}")
            header.privacy.epsilon = real_number(self.privacy.epsilon, "epsilon", InvalidUpdate)
            header.privacy.delta = real_number(self.privacy.delta, "delta", InvalidUpdate)
        for form in forms:
            if form == "lr_sum":
                header.lr_sum.values.extend(self._lr_sums(manifest, untrained))
            elif corrected:
                given = as_arrays(getattr(self, form), form, InvalidUpdate)
                given |= {name: trainable[name] for name in untrained}
                arrays += variates_in_order(given, manifest, form, InvalidUpdate)
                getattr(header, form).SetInParent()
        return header, arrays

    def _uploaded(self, manifest: Manifest, frozen: Tensors) -> Tensors:
        """The weights to send. Sites may hand back all of them, if that loses no change."""
        arrays = as_arrays(self.weights, "weights", InvalidUpdate)
        arrays = without_aliases(arrays, manifest.tied, InvalidUpdate)
        for spec in manifest.frozen:
            array = arrays.pop(spec.name, None)
            if array is None or array is frozen.get(spec.name):
                continue
            if array.shape != spec.shape or sha256_of(array) != spec.digest:
                raise InvalidUpdate(f"tensor {quoted(spec.name)} is frozen, but has changed")
        return arrays

    def _lr_sums(self, manifest: Manifest, untrained: set[str]) -> list[float]:
        if not isinstance(self.lr_sum, Mapping):
            return [_lr_sum(self.lr_sum, "lr_sum")]
        names = [spec.name for spec in manifest.trainable]
        known = untrained.union(self.lr_sum)
        if missing := [spec.name for spec in manifest.variates if spec.name not in known]:
            raise InvalidUpdate(f"lr_sum has no value for tensor {listed(missing)}")
        if extra := set(self.lr_sum).difference(names):
            raise InvalidUpdate(f"lr_sum names {listed(sorted(extra, key=str))}: not trainable")
        return [_lr_sum(self.lr_sum.get(n, 0), f"lr_sum of tensor {quoted(n)}") for n in names]


class UnreadCorrection(InvalidUpdate):
    """An update that lacks its correction. It has a type, since the coordinator sees no more."""


def check_needs_no_correction(correction: Tensors, update: Update) -> None:
    """Refuses the update of a site that never read its correction, unless that was zero."""
    untrained, rates = checked_untrained(update.untrained, correction), update.lr_sum
    for name, values in correction.items():
        rate = rates.get(name) if isinstance(rates, Mapping) else rates
        took_no_step = name in untrained or (isinstance(rate, Real) and rate == 0)
        if not took_no_step and values.any():
            raise UnreadCorrection(
                "this site trained without reading round.correction, which would lead the job to "
                "the wrong model; add the correction to every gradient, use "
                "fedscaffold.torch.train, or create the job with algorithm='fedavg'"
            )


def checked_untrained(names: Any, trainable: Collection[str]) -> set[str]:
    if isinstance(names, str) or not isinstance(names, Collection):
        raise InvalidUpdate(f"untrained must be a list of tensors' names, not {quoted(names)}")
    if unknown := [name for name in names if not isinstance(name, str) or name not in trainable]:
        raise InvalidUpdate(f"untrained names {listed(unknown)}: not trainable")
    return set(names)


def _lr_sum(value: object, what: str) -> float:
    number = real_number(value, what, InvalidUpdate)
    if not 0 <= number < math.inf:
        raise InvalidUpdate(f"{what} must be finite and at least 0, not {quoted(value)}")
    return number
