"""The examples that download a model."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "last_line"),
    [
        ("export_distilgpt2", "The loaded program gives eager's logits."),
        ("generate_with_cache", "The same 40 tokens as model.generate."),
        ("generate_onnx", "The same 40 tokens as model.generate."),
    ],
)
def test_example(name, last_line):
    done = subprocess.run([sys.executable, EXAMPLES / f"{name}.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == last_line
