"""The coordinator comes back for the result."""

from create_job import coordinator

import fedscaffold.sklearn

job = coordinator.job("heart")
pipeline = fedscaffold.sklearn.fitted(job)
print(fedscaffold.sklearn.describe(job).round(1))
print(fedscaffold.sklearn.coefficients(pipeline, ratios=True).round(3))
fedscaffold.sklearn.save_coefficients(pipeline, "odds-ratios.csv", ratios=True)
final = job.evaluations()[-1]
print(f"{final.examples} test rows:", {name: round(x, 3) for name, x in final.metrics.items()})
print(job.status().detail)
