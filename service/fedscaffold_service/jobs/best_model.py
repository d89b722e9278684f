"""Finds a job's best model, reading only the results that are new since it last looked."""

import asyncio
from functools import partial

from fedscaffold_service.jobs.runtime import Runtime
from fedscaffold_service.rules.ranking import KeptModels, Ranking
from fedscaffold_service.store.results import Results

_MODELS_PER_QUERY = 256


class BestModel:
    def __init__(self, results: Results, runtime: Runtime) -> None:
        self._results, self._query = results, runtime.query
        self._looking = asyncio.Lock()
        self._ranking: Ranking | None = None
        self._serial = 0

    async def of(self, kept: KeptModels) -> int | None:
        if kept.criterion is None:
            return None
        async with self._looking:
            if (ranking := self._ranking) is None or ranking.criterion != kept.criterion:
                ranking = Ranking(kept.criterion)
                serial = await self._query(self._results.last_serial)
                changed = await self._query(self._results.evaluated_models)
            else:
                serial, changed = await self._query(partial(self._results.since, self._serial))
            models = [number for number in changed if not kept.rules_out(number)]
            for start in range(0, len(models), _MODELS_PER_QUERY):
                page = models[start : start + _MODELS_PER_QUERY]
                ranking.update(await self._query(partial(self._results.of_models, page)))
            self._ranking, self._serial = ranking, serial
            return ranking.best(kept)
