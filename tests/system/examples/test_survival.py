import re
import runpy

import pytest

from tests.support.repository import ROOT
from tests.system.examples.scripts import run

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/survival"


def test_the_hazard_ratios_are_those_of_lifelines_on_the_pooled_rows(tmp_path):
    import pandas as pd
    from lifelines import CoxPHFitter

    data, tables = runpy.run_path(EXAMPLE / "centres.py"), []
    for centre in data["CENTRES"]:
        X, time, died = data["patients"](centre)
        table = pd.DataFrame(X, columns=data["COVARIATES"])
        tables.append(table.assign(time=time, died=died, centre=centre))
    pooled = pd.concat(tables, ignore_index=True)
    expected = CoxPHFitter().fit(pooled, "time", "died", strata="centre").hazard_ratios_

    output = run(EXAMPLE / "train.py", tmp_path)
    ratios = {name: float(text) for name, text in re.findall(r"(.+): hazard ratio (.+)", output)}
    assert ratios == pytest.approx(expected.to_dict(), abs=1e-3)
