import runpy
from pathlib import Path

import pytest

main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))["main"]


@pytest.mark.parametrize(
    ("runs", "tolerance"),
    [
        (["torch_adamw:float32", "adamw:int8"], 0.01),
        (["torch_muon:float32", "muon_adamw:float32"], 0.002),
        (["upstream_soap:float32", "soap:float32"], 0.01),
    ],
)
def test_a_short_run_learns_as_its_upstream_does(runs, tolerance, tmp_path):
    theirs, ours = main([*runs, "--steps", "12", "--plot", str(tmp_path / "losses.png")]).values()
    assert ours[12] < 4.5  # from log(256) = 5.5
    assert ours[12] == pytest.approx(theirs[12], rel=tolerance)
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("run", ["adamw", "adamw:int4", "torch_adamw:int8"])
def test_refuses_a_run_that_does_not_exist(run, capsys):
    with pytest.raises(SystemExit):
        main([run])
    assert run in capsys.readouterr().err
