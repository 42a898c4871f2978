"""Files that a released version wrote open whole, and answer as they did then.

Each directory here holds one release's files, with that release's own answers in answers.json.
Never write them again with later code.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import qmosaic
from qmosaic.cli.main import main

STORED = {
    answers.parent / name: expected
    for answers in Path(__file__).parent.glob("format-*/answers.json")
    for name, expected in json.loads(answers.read_text()).items()
}
POLICIES = [path for path, expected in STORED.items() if "predict" in expected]
CONTROLLERS = [path for path, expected in STORED.items() if "steps" in expected]
TABLES_WITHOUT_SCORES = ("plant-study.csv", "readings.csv")
FRAMES = [path for path, expected in STORED.items() if "frame" in expected]


def get_test_id(path):
    return f"{path.parent.name}/{path.name}"


def test_every_kind_of_the_first_format_is_stored():
    kinds = {expected["summary"]["kind"] for expected in STORED.values()}
    policies = {"region policy", "tile policy", "feedback policy", "estimator policy"}
    assert kinds >= {"estimator region policy", "plant log", "plant model"}
    assert kinds >= policies | {"transitions", "trials", "ceiling", "tile runs", "table"}


@pytest.mark.parametrize("path", STORED, ids=get_test_id)
def test_inspect_says_all_that_it_said_and_draws(path, capsys, tmp_path):
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert STORED[path]["summary"].items() <= summary.items()
    exit_code = main(["inspect", str(path), "--plot", str(tmp_path / "picture.png")])
    if path.name in TABLES_WITHOUT_SCORES:
        assert exit_code == 2 and "has a picture" in capsys.readouterr().err
    else:
        assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", POLICIES, ids=get_test_id)
def test_a_policy_answers_alike_also_after_being_saved_again(path, tmp_path):
    expected = STORED[path]
    qmosaic.load(path).save(tmp_path / "again.npz")
    for policy in map(qmosaic.load, [path, tmp_path / "again.npz"]):
        assert policy.predict(expected["states"]).tolist() == expected["predict"]
        assert policy.outside(expected["states"]).tolist() == expected["outside"]
        if "q_values" in expected:
            q_values = policy.q_values(expected["states"])
            np.testing.assert_allclose(q_values, expected["q_values"], 1e-12)
        if "estimate" in expected["summary"]:
            assert policy.info["estimate"] == expected["summary"]["estimate"]


@pytest.mark.parametrize("path", CONTROLLERS, ids=get_test_id)
def test_a_controller_takes_over_alike(path):
    expected, policy = STORED[path], qmosaic.load(path)
    controller = policy.controller(action=expected["take_over"])
    for state, actions in zip(expected["states"], expected["steps"], strict=False):
        inputs = dict(zip(policy.features, state, strict=True))
        assert list(controller.step(inputs).values()) == actions


@pytest.mark.parametrize("path", FRAMES, ids=get_test_id)
def test_a_data_frame_loads_whole(path):
    expected, frame = STORED[path]["frame"], qmosaic.load(path)
    assert list(frame.shape) == expected["shape"] and list(frame) == expected["columns"]
    assert frame.select_dtypes("number").sum().to_dict() == pytest.approx(expected["sums"])
