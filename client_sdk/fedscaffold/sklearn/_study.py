"""What a job fits, and to which columns. It reaches the sites as a frozen tensor of JSON."""

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal, Self

import msgspec
import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge

from fedscaffold._contract.checks import listed, positive_number, quoted, real_number
from fedscaffold._contract.manifest import Array, Tensors
from fedscaffold.errors import InvalidRequest, WrongState

TENSOR = "study"
CLASS_COUNTS, SCATTER = "class_counts", "scatter"
CONFIG_KEY = "fedscaffold.columns"
"""The job's config lists the columns, since the service takes findings about no other names."""
OUTCOME = "(outcome)"
Value = str | bool | int | float

# Their Hessian, which travels in every round, then takes 32 MiB. A penalised classifier has no use
# for one that takes more than 2 MiB.
_MOST_IN_HESSIAN, _MOST_IN_USEFUL_HESSIAN = 2048, 512
_MOST_TERMS, _MOST_DESCRIBED_TERMS = 4000, 1024
_ESTIMATORS = (LogisticRegression, Ridge, LinearRegression, PoissonRegressor)
_KEPT_SETTINGS = ("C", "class_weight", "alpha")
# These say how scikit-learn would search for the optimum, and not where it lies.
_SEARCH_SETTINGS = ("copy_X", "max_iter", "n_jobs", "random_state", "solver", "tol", "verbose")


class Study(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    estimator: Literal["LogisticRegression", "Ridge", "LinearRegression", "PoissonRegressor"]
    features: list[str]
    categories: dict[str, list[Value]]
    """In the order of `features`."""
    classes: list[Value]
    """Sorted, as scikit-learn has them. A regression has none."""
    alpha: float = 0.0
    inverse_penalty: float | None = None
    """A logistic regression's `C`, unless that is infinite."""
    class_weights: list[float] | Literal["balanced"] | None = None
    reference: dict[str, Value] = {}
    drops_missing: bool = False
    describes_sites: bool = False
    gradients_only: bool = False

    @classmethod
    def of(
        cls,
        estimator: Any,
        features: Any,
        *,
        categories: Any,
        classes: Any,
        reference: Any,
        missing: Any,
        describe_sites: Any,
    ) -> Self:
        if missing not in ("impute", "drop"):
            raise InvalidRequest(f"missing must be 'impute' or 'drop', not {quoted(missing)}")
        if not isinstance(describe_sites, bool):
            raise InvalidRequest(f"describe_sites must be a bool, not {quoted(describe_sites)}")
        settings = _settings_of(estimator)
        names: Any = _distinct(features, "features")
        if not isinstance(names[0], str):
            raise InvalidRequest("features must be the names of columns, as text")
        if not isinstance(categories, Mapping):
            raise InvalidRequest("categories must map a column's name to a list of its values")
        if unknown := [name for name in categories if name not in names]:
            raise InvalidRequest(f"categories has {listed(unknown)}, and features does not")
        if isinstance(estimator, LogisticRegression):
            labels = sorted(_distinct((0, 1) if classes is None else classes, "classes", least=2))
        elif classes is None:
            labels = []
        else:
            raise InvalidRequest(f"{type(estimator).__name__} takes no classes")
        inverse_penalty = real_number(settings.get("C", math.inf), "C")
        if not 0 <= (alpha := real_number(settings.get("alpha", 0), "alpha")) < math.inf:
            raise InvalidRequest(f"alpha must be a finite number of at least 0, not {alpha}")
        if not inverse_penalty > 0:
            raise InvalidRequest(f"C must be above 0, not {inverse_penalty}")
        estimator_name: Any = type(estimator).__name__
        study = cls(
            estimator=estimator_name,
            features=names,
            categories={
                name: sorted(_distinct(categories[name], f"the categories of {quoted(name)}"))
                for name in names
                if name in categories
            },
            classes=labels,
            alpha=alpha,
            inverse_penalty=None if inverse_penalty == math.inf else inverse_penalty,
            class_weights=_class_weights(settings.get("class_weight"), labels),
            drops_missing=missing == "drop",
            describes_sites=describe_sites,
        )
        _distinct([*study.terms, OUTCOME], "the names of the one-hot columns and the features")
        most = _MOST_TERMS if labels else _MOST_IN_HESSIAN - 1
        if len(study.terms) > (most := _MOST_DESCRIBED_TERMS if describe_sites else most):
            raise InvalidRequest(
                f"this model has {len(study.terms)} numeric columns and categories, and the limit "
                f"{'with describe_sites ' * describe_sites}is {most}"
            )
        most = _MOST_IN_USEFUL_HESSIAN if labels and study.is_penalised else _MOST_IN_HESSIAN
        return msgspec.structs.replace(
            study,
            reference=_references(reference, study.categories),
            gradients_only=math.prod(study.shape) > most,
        )

    @classmethod
    def from_weights(cls, weights: Tensors, job: str) -> Self:
        if TENSOR not in weights:
            raise WrongState(f"job {job!r} was not created by fedscaffold.sklearn.create_job")
        try:
            return msgspec.json.decode(weights[TENSOR].tobytes(), type=cls)
        except msgspec.DecodeError as error:
            raise WrongState(f"job {job!r} needs a newer fedscaffold here: {error}") from None

    def as_tensor(self) -> Array:
        return np.frombuffer(msgspec.json.encode(self), np.uint8)

    @property
    def numeric(self) -> list[str]:
        return [name for name in self.features if name not in self.categories]

    @property
    def terms(self) -> list[str]:
        """The columns that get a coefficient: the numeric ones, and then the one-hot ones."""
        one_hot = (f"{name}_{each}" for name, values in self.categories.items() for each in values)
        return [*self.numeric, *one_hot]

    @property
    def category_terms(self) -> dict[str, slice]:
        """Where each column's categories are among the terms."""
        ends = accumulate(map(len, self.categories.values()), initial=len(self.numeric))
        return dict(zip(self.categories, starmap(slice, pairwise(ends)), strict=True))

    @property
    def quantities(self) -> dict[str, int]:
        """Where each numeric column, and a regression's outcome, is among the measured ones."""
        outcome = {} if self.classes else {OUTCOME: len(self.terms)}
        return {name: number for number, name in enumerate(self.numeric)} | outcome

    @property
    def is_penalised(self) -> bool:
        return bool(self.alpha or self.inverse_penalty)

    @property
    def has_likelihood(self) -> bool:
        """Whether the objective is the plain likelihood, so that there can be standard errors."""
        return not (self.is_penalised or self.class_weights)

    @property
    def measured_columns(self) -> int:
        """How many have counts and moments: the terms, and then a regression's outcome."""
        return len(self.terms) + (not self.classes)

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the coefficients. Each row ends with its intercept."""
        return len(self.classes) if len(self.classes) > 2 else 1, len(self.terms) + 1


def _settings_of(estimator: Any) -> dict[str, Any]:
    if (kind := type(estimator)) not in _ESTIMATORS:
        given = f"the class {estimator.__name__}" if isinstance(estimator, type) else kind.__name__
        offered = ", ".join(f"{each.__name__}()" for each in _ESTIMATORS)
        raise InvalidRequest(f"fedscaffold.sklearn does not fit {given}; give one of {offered}")
    settings: dict[str, Any] = estimator.get_params()
    defaults = kind().get_params()
    if kind is LogisticRegression and settings.get("penalty", "l2") in ("l2", None):
        settings["C"] = settings["C"] if settings.pop("penalty", "l2") else math.inf
    for name, value in settings.items():
        if name == "solver":  # liblinear penalises the intercept, and so has another optimum
            is_accepted = value != "liblinear"
        elif name == "tol" and kind is LinearRegression:  # it says which columns are collinear
            is_accepted = value == defaults[name]
        elif name == "l1_ratio":
            is_accepted = not value
        else:
            is_accepted = name in (*_KEPT_SETTINGS, *_SEARCH_SETTINGS) or value == defaults[name]
        if not is_accepted:
            raise InvalidRequest(
                f"fedscaffold.sklearn does not fit {kind.__name__}({name}={quoted(value)})"
            )
    return settings


def _distinct(values: Any, what: str, *, least: int = 1) -> list[Value]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | Set):
        raise InvalidRequest(f"{what} must be a list, not {quoted(values)}")
    plain = [each.item() if isinstance(each, np.generic) else each for each in values]
    are_texts = all(isinstance(each, str) and each for each in plain)
    are_numbers = all(isinstance(each, numbers.Real) and math.isfinite(each) for each in plain)
    if not (are_texts or are_numbers):
        raise InvalidRequest(
            f"{what} must be all text or all numbers, with none empty or NaN: {listed(plain)}"
        )
    if repeated := [each for each, count in Counter(plain).items() if count > 1]:
        raise InvalidRequest(f"{what} have {listed(repeated)} more than once")
    if len(plain) < least:
        raise InvalidRequest(f"{what} must have at least {least}, not {len(plain)}")
    return plain


def _references(given: Any, categories: dict[str, list[Value]]) -> dict[str, Value]:
    if not isinstance(given, Mapping):
        raise InvalidRequest("reference must map a column's name to one of its categories")
    if unknown := [name for name in given if name not in categories]:
        raise InvalidRequest(f"reference has {listed(unknown)}, and categories does not")
    for name, value in given.items():
        if not np.isscalar(value) or value not in categories[name]:
            raise InvalidRequest(
                f"the reference of {quoted(name)} is {quoted(value)}, and its categories are "
                f"{listed(categories[name], 20)}"
            )
    return {n: each[each.index(given[n])] for n, each in categories.items() if n in given}


def _class_weights(given: Any, classes: list[Value]) -> list[float] | Literal["balanced"] | None:
    if isinstance(given, Mapping):
        if unknown := [each for each in given if each not in classes]:
            raise InvalidRequest(f"class_weight has {listed(unknown)}, and classes does not")
        return [positive_number(given.get(each, 1), "a class_weight") for each in classes]
    if given is None:
        return None
    if isinstance(given, str) and given == "balanced":
        return "balanced"
    raise InvalidRequest(f"class_weight must be a dict or 'balanced', not {quoted(given)}")
