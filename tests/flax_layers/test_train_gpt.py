import re
import subprocess
import sys

import pytest
from support import EXAMPLES

pytest.importorskip("flax.nnx", exc_type=ImportError)


def train_gpt(*args):
    command = [sys.executable, EXAMPLES / "train_gpt.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
def test_it_learns_a_text_as_its_plain_twin_does(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 20)
    done = train_gpt(tmp_path / "text", "--layers=1", "--width=64", "--length=32", "--steps=40")
    assert done.returncode == 0, done.stderr
    losses = [float(x) for x in re.findall(r"loss at step \d+ +(\S+)", done.stdout)]
    assert losses[-1] < losses[0] / 2
    assert float(re.search(r"at most (\S+)\.", done.stdout)[1]) < 1e-3
    assert re.search(r"step time \(ms\)( +[\d.]+){2}\npeak memory \(MB\)( +\d+){2}", done.stdout)
