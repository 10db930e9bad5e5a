"""The script behind `make test-gpu`, with shell scripts in place of Python and the sanitizer."""

import os
import subprocess

import pytest
from support import ROOT


@pytest.fixture
def run(tmp_path):
    def run(python, sanitizer, *stages):
        for name, body in (("python", python), ("compute-sanitizer", sanitizer)):
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o700)
        settings = dict(PATH=f"{tmp_path}:{os.environ['PATH']}", RESULTS="a b", STAGE_SECONDS="1")
        command = ["bash", ROOT / ".ci/gpu", tmp_path / "python", *stages]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True)
        return done.returncode, {path.name: path.read_text() for path in tmp_path.glob("a b/*")}

    return run


def test_a_sanitizer_that_refuses_is_reported_and_the_rest_goes_on(run):
    status, files = run("true", "echo Device not supported; exit 1", "sanitizer", "opcheck")
    assert status == 0 and "Device not supported" in files["sanitizer.log"]
    assert "sanitizer: did not run" in files["summary.txt"]
    assert "opcheck: passed" in files["summary.txt"]


def test_a_failure_or_a_hang_fails_the_run_but_not_later_stages(run):
    python = 'case "$*" in *sweep.py) echo begun; exec sleep 60;; *"-k cuda"*) exit 1;; esac'
    status, files = run(python, "true", "kernels", "opcheck", "other_tests")
    verdicts = [line.split(" (")[0] for line in files["summary.txt"].splitlines()]
    assert verdicts == ["kernels: failed", "opcheck: ran out of time", "other_tests: passed"]
    assert status == 1 and files["opcheck.log"] == "begun\n"


def test_no_stage_runs_without_a_gpu(run):
    assert run("echo no CUDA; exit 1", "true") == (1, {"summary.txt": "no CUDA\n"})


def test_an_unknown_stage(run):
    assert run("true", "true", "benchmark") == (2, {})
