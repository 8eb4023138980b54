import gc
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import pytest

# The tests spend most of their time compiling, and this saves a third of that.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Searches use one CPU device unless told otherwise; the others are for the tests of `devices`.
jax.config.update("jax_num_cpu_devices", 3)

hypothesis.settings.register_profile(
    "quick", max_examples=50, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(autouse=True)
def small_heap():
    """Each pass over the heap would otherwise walk the traces of all the tests before."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def compilations():
    """A list that grows by one for each program that XLA compiles."""
    names = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def start_python(tmp_path):
    """Starts a script in a new interpreter, in `tmp_path`. None outlives the test."""
    processes = []
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "JAX_PLATFORMS": "cpu"}

    def start(script, *arguments):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()
        process.stderr.close()
