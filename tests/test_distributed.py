"""DTensors and collectives in two real gloo processes on loopback, against one-process eager."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.two_ranks import CHECKS


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    options = {
        "cwd": Path(__file__).parent.parent,
        "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    }
    ranks = [subprocess.Popen([sys.executable, "-m", "tests.two_ranks", folder, rank], **options) for rank in "01"]
    try:
        assert [process.wait(timeout=240) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("check", CHECKS)
def test_on_both_ranks(outcomes, check):
    for rank in outcomes:
        assert rank[check] is None, rank[check]
