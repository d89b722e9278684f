import math

import numpy as np
import pytest

from fedscaffold import InvalidRequest
from fedscaffold_service.report.page import comparison_page, page_saved_to
from tests.support.pages import Html, curves_of

MARKUP = "</script><img src=x>東京"


def test_the_file_holds_the_table_and_the_curves_with_names_as_text(tmp_path):
    curves = {
        "loss": {"FedAvg": {1: 2.0, 2: math.nan}, MARKUP: {np.int64(1): np.float32(0.5)}},
        "auc": {MARKUP: {1: 0.75}},
    }
    rows = [("FedAvg", None), (MARKUP, 0.123456)]
    path = tmp_path / "a.html"
    with page_saved_to(path) as save:
        save(comparison_page(MARKUP, ["setting", "loss"], rows, curves))
    page = Html(path.read_text("utf-8"))
    assert page.rows == [["setting", "loss"], ["FedAvg", "-"], [MARKUP, "0.1235"]]
    assert "img" not in page.tags
    loss, auc = page.drawings.values()
    assert curves_of(loss) == {"FedAvg": {1: 2}, MARKUP: {1: 0.5}}
    assert auc["lines"][0]["colour"] == loss["lines"][1]["colour"] != loss["lines"][0]["colour"]


def test_another_suffix_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match=r"ends in \.html"), page_saved_to(tmp_path / "a.pdf"):
        pass
    assert list(tmp_path.iterdir()) == []
