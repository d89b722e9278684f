"""Sites with quadratic losses, and what a masked job of them should hold, worked out plainly."""

from dataclasses import dataclass

import numpy as np

RATE, SIZE = 0.1, 3


@dataclass(frozen=True)
class Quadratic:
    """Its loss is ½ Σ a · (w − b)²."""

    a: np.ndarray
    b: np.ndarray
    steps: int
    examples: int
    gives_variate: bool

    def descend(self, x, correction):
        """The trained weights, and the mean raw gradient."""
        y, gradients = x.copy(), []
        for _ in range(self.steps):
            gradients.append(self.a * (y - self.b))
            y -= RATE * (gradients[-1] + correction)
        return y, np.mean(gradients, 0)

    def answer(self, round):
        y, mean = self.descend(round.weights["w"], round.correction["w"])
        form = {"variate": {"w": mean}} if self.gives_variate else {"lr_sum": RATE * self.steps}
        return round.submit({"w": y}, examples=self.examples, **form)


def quadratics(names, *, gives_variate="", steps=(5, 2, 20, 6)):
    """The sites differ in their curvature, their optimum, their steps and their size."""
    random = np.random.default_rng(0)
    return {
        name: Quadratic(
            random.uniform(1, 3, SIZE),
            random.normal(0, 5, SIZE),
            steps=steps[number % 4],
            examples=10 * (number + 1),
            gives_variate=name in gives_variate,
        )
        for number, name in enumerate(names)
    }


def optimum(sites):
    a = np.array([site.examples * site.a for site in sites.values()])
    return (a * [site.b for site in sites.values()]).sum(0) / a.sum(0)


def replay(sites, job, c0=0.0):
    """The model and `c` that the job's history calls for, by the equations in masking.proto.

    Here `c` is always the mean of every `c_i`, which the service never sees.
    """
    options = job.status().options
    weights = {n: 1 if options.weighting == "uniform" else s.examples for n, s in sites.items()}
    initial = dict.fromkeys(sites, np.zeros(SIZE) + c0)
    x, momentum, variates, models = np.zeros(SIZE), 0.0, initial, {0: np.zeros(SIZE)}

    def mean(values):
        return np.average(list(values.values()), 0, [weights[name] for name in values])

    for summary in job.history():
        if summary.variates_restarted:
            variates = initial
        if summary.rolled_back_to is not None:
            x, momentum, variates = models[summary.rolled_back_to], 0.0, initial
        elif summary.counted:
            c = mean(variates)
            steps = {n: sites[n].descend(x, c - variates[n])[0] - x for n in summary.counted}
            rates = {name: RATE * sites[name].steps for name in steps}
            common = 1 / mean({name: 1 / rate for name, rate in rates.items()})
            common /= 1 + mean({n: max(common / rate - 1, 0) for n, rate in rates.items()}) ** 2
            variates = variates | {n: variates[n] - c - steps[n] / rates[n] for n in steps}
            steps = {name: step * common / rates[name] for name, step in steps.items()}
            if summary.number:
                momentum = options.server_momentum * momentum + mean(steps)
                x = x + options.server_learning_rate * momentum
        models[summary.number] = x
    return x, mean(variates)


def assert_agrees(sites, job, c0=0.0):
    x, c = replay(sites, job, c0)
    np.testing.assert_allclose(job.weights()["w"], x, rtol=0, atol=1e-11)
    np.testing.assert_allclose(job.variates()["w"], c, rtol=0, atol=1e-11)
