import numpy as np
import pytest

import plait
from plait.cli import demo
from plait.cli.examples import Example, examples
from plait.cli.main import main


def test_the_demo_fuses_and_checks_every_example(capsys):
    assert main(["demo", "--quick"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for example in examples(rows=1):
        (row,) = [line for line in lines if line.split()[:1] == [example.function.__name__] and "x " in line]
        assert float(row.split()[-1]) < 1e-5


@pytest.mark.parametrize("fault", [1e-3, np.nan])
def test_the_demo_fails_on_a_wrong_result(fault, monkeypatch, capsys):
    def two_faced(x):
        return x + (0 if x.dtype == np.float64 else fault)  # The reference is computed in float64.

    monkeypatch.setattr(demo, "examples", lambda rows: [Example(two_faced, "float32", ((rows, 4),))])
    assert main(["demo", "--quick"]) == 1
    assert "differ from NumPy's: two_faced" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, f"plait {plait.__version__}"),
        (["--help"], 0, "demo"),
        (["demo", "--help"], 0, "--quick"),
        ([], 2, "required"),
        (["dance"], 2, "invalid choice"),
    ],
)
def test_usage(arguments, status, text, capsys):
    with pytest.raises(SystemExit) as exit:
        main(arguments)
    assert exit.value.code == status
    assert text in "".join(capsys.readouterr())
