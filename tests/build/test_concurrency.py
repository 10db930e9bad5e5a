import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_ops._build import BuildTimeoutError, process

# On its first run the compiler starts a child that hangs, holding the pipe `alive` open.
HANG_ONCE = "if [ ! -e pid ]; then touch pid; sleep 60 > alive; exit 1; fi"


def start_hanging_build(project):
    project.source(5)
    project.wrap_compiler(before=HANG_ONCE)
    os.mkfifo("alive")
    return project.build_in_child()


def assert_closes(pipe):
    reader = threading.Thread(target=pipe.read)
    reader.start()
    reader.join(20)
    assert not reader.is_alive()


def test_threads_compile_once(project):
    project.source(5)
    with ThreadPoolExecutor(8) as pool:
        libraries = set(pool.map(lambda _: project.build(), range(8)))
    assert [project.call(library) for library in libraries] == [5]
    assert len(project.runs) == 1


def test_processes_compile_once_after_a_killed_build(project):
    victim = start_hanging_build(project)
    with open("alive"):
        victim.kill()
        victim.communicate()
    assert os.listdir(project.cache / "scratch")
    children = [project.build_in_child() for _ in range(8)]
    libraries = {child.communicate(timeout=50)[0].strip() for child in children}
    assert [project.call(library) for library in libraries] == [5]
    assert len(project.runs) == 2
    assert not os.listdir(project.cache / "scratch")


def test_interrupt_ends_the_compiler_and_its_children(project):
    child = start_hanging_build(project)
    with open("alive") as alive:
        time.sleep(0.05)
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]
        assert_closes(alive)
    assert not os.listdir(project.cache / "scratch")
    assert project.result() == 5


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_compiler_ends_with_python(project, ending):
    child = start_hanging_build(project)
    with open("alive") as alive:
        child.send_signal(ending)
        child.communicate(timeout=30)
        assert child.returncode == -ending
        assert_closes(alive)


def test_time_limit_ends_the_compiler(project):
    project.source(5)
    project.wrap_compiler(before=HANG_ONCE)
    os.mkfifo("alive")
    with ThreadPoolExecutor(1) as pool:
        late = pool.submit(project.build, timeout=2)
        with open("alive") as alive:
            with pytest.raises(BuildTimeoutError, match=r"wait for another build.*0\.1 s"):
                project.build(timeout=0.1)
            with pytest.raises(BuildTimeoutError, match=r"f\.cc within the time limit of 2 s"):
                late.result(30)
            assert_closes(alive)
    assert project.result(timeout=600) == 5


def test_sources_compile_side_by_side(project, monkeypatch):
    monkeypatch.setattr(process, "usable_cores", lambda: 2)
    both_started = "[ $(wc -l < runs.log) -ge 2 ]"
    wait = f"for i in $(seq 400); do {both_started} && break; sleep 0.05; done"
    project.wrap_compiler(before=f"{wait}; {both_started} || exit 1")
    project.source("g()", "int g();", name="a/same.cc")
    project.write("b/same.cc", "int g() { return 4; }")
    assert project.result(["a/same.cc", "b/same.cc"]) == 4
    assert len(project.runs) == 3
