import csv

import pytest

from support import straight


def test_history_exports():
    history = straight(6, metrics={'=a,"b"': "accuracy"}).history
    frame = history.to_dataframe()
    assert frame["train/loss"].tolist() == history["train/loss"]
    assert frame["eval/loss"].dropna().index.tolist() == [5]
    history.to_csv("history.csv")
    with open("history.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row['train/=a,"b"']) for row in rows] == history['train/=a,"b"']
    assert [bool(row["eval/loss"]) for row in rows] == [False] * 4 + [True, False]
    with pytest.raises(KeyError, match="Did you mean .*train/loss"):
        history["train/los"]
