import io
import pty
import re
import sys
import termios
import threading
import time

import pytest

from jax_ops._build import notices, progress


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(notices, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(notices, "_TICK_SECONDS", 0.01)
    monkeypatch.delenv("JAX_OPS_PROGRESS", raising=False)


def wait_for(pattern, stream):
    """Until the last line that was drawn matches."""
    limit = time.monotonic() + 30
    while not re.search(pattern + r" *[\r\n]\Z", stream.getvalue()):
        assert time.monotonic() < limit, stream.getvalue()
        time.sleep(0.005)


def test_nested_blocks_share_one_line_in_a_notebook(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := Notebook())
    with progress("outer") as stage:
        stage("tracing")
        wait_for(r"building outer, \d+ s: tracing", shown)
        with progress("inner") as inner_stage:
            inner_stage("compiling at length")
            wait_for(r"building outer, \d+ s: compiling at length", shown)
        wait_for("tracing {12}", shown)
    assert re.fullmatch(r"[^\n]*\rjax_ops: building outer took \d+ s *\n", shown.getvalue())


def test_blocks_may_end_in_any_order_as_those_of_threads_do(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := Notebook())
    with pytest.raises(KeyError), progress("first"):
        (second := progress("second")).__enter__()
        raise KeyError
    wait_for(r"building second, \d+ s: starting", shown)
    second.__exit__(None, None, None)
    assert "jax_ops progress" not in [thread.name for thread in threading.enumerate()]


def test_a_terminal_gets_lines_that_fit_it(monkeypatch):
    screen, device = pty.openpty()
    termios.tcsetwinsize(device, (24, 40))
    with open(device, "w") as terminal, open(screen, "rb") as shown:
        monkeypatch.setattr(sys, "stderr", terminal)
        with progress("f" * 50):
            assert shown.read(80) == 2 * (b"jax_ops: building " + b"f" * 21 + b"\r")


def test_a_log_gets_one_line(project, capfd):
    project.wrap_compiler(before="sleep 0.3")
    project.build([project.source(1)])
    assert re.fullmatch(r"jax_ops: building f: .*use the cache\.\n", capfd.readouterr().err)


def test_a_build_names_its_stages(project, monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := Notebook())
    project.wrap_compiler(before="while [ ! -e go ]; do sleep 0.01; done")
    project.source(1)
    builds = []
    try:
        for stage in ("compiling", "waiting for the cache"):
            builds.append(threading.Thread(target=project.build))
            builds[-1].start()
            wait_for(stage, shown)
    finally:
        project.write("go", "")
        for build in builds:
            build.join()


def test_a_short_build_is_quiet(monkeypatch, capfd):
    monkeypatch.setattr(notices, "_QUIET_SECONDS", 600)
    with progress("f"):
        time.sleep(0.05)
    assert capfd.readouterr() == ("", "")


def test_it_can_be_silenced(monkeypatch, capfd):
    monkeypatch.setenv("JAX_OPS_PROGRESS", "0")
    with progress("f") as stage:
        stage("compiling")
        time.sleep(0.1)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("JAX_OPS_PROGRESS", "off")
    with pytest.raises(ValueError, match="must be 0, 1 or unset"), progress("f"):
        pass
