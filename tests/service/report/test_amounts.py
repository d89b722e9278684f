import pytest

from fedscaffold_service.report.amounts import number


@pytest.mark.parametrize(
    "text",
    [
        *("0.9996", "0.999996", "99.96", "1,969", "-1,969", "1,000", "0.813", "1", "100", "0"),
        *("1e-05", "1.7e+308", "inf", "nan"),
    ],
)
def test_a_number_is_written_as_a_reader_would(text):
    assert number(float(text.replace(",", ""))) == text


def test_needless_digits_go():
    values = (0.81349, 0.99961234, 1969.4, 999.7, 1.0004, 1 - 1e-16)
    assert list(map(number, values)) == ["0.813", "0.9996", "1,969", "1,000", "1", "1"]
