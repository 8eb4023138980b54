"""The measurements of speed.py that need a new process, with nothing compiled or allocated."""

import functools
import json
import os
import re
import resource
import subprocess
import sys
import time
import timeit
from pathlib import Path


def in_new_process(function, package=None, **keywords):
    """The seconds to import jaxswarm and then to call the function, and the peak memory."""
    command = [sys.executable, __file__, function.__name__, json.dumps(keywords)]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    environment |= {"PYTHONPATH": package} if package else {}
    return json.loads(subprocess.check_output(command, env=environment))


def one_search(jaxswarm, dimension, **options):
    result = jaxswarm.minimize(jaxswarm.objectives.rosenbrock, [(-5, 5)] * dimension, **options)
    return {"best value": float(result.fun)}


def many_searches(jaxswarm, **options):
    result = jaxswarm.minimize_batch(jaxswarm.objectives.rosenbrock, [(-5, 5)] * 2, **options)
    return {"succeeded": int(result.success.sum())}


def warm_batch(jaxswarm, work, float64, policy):
    """The default policy's least time of five, in this release or in 0.1."""
    import curves
    import jax

    years, rates = curves.fertility_rates()
    options = {"dtype": "float64" if float64 else "float32"} if hasattr(jaxswarm, "Move") else {}
    options["policy"] = policy
    if work == "fertility":
        call = functools.partial(curves.fit_fertility, years, rates, **options)
    else:
        problem = jaxswarm.objectives.rosenbrock, [(-5, 5)] * 10
        call = functools.partial(
            jaxswarm.minimize_batch, *problem, runs=512, max_evals=6400, **options
        )
    with jax.enable_x64(float64):
        return {"warm, s": min(timeit.repeat(call, number=1, repeat=6))}


def _peak_megabytes():
    if sys.platform == "linux":  # There, getrusage reports the parent's peak if that is higher.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


if __name__ == "__main__":
    started = time.perf_counter()
    import jaxswarm

    imported = time.perf_counter()
    found = globals()[sys.argv[1]](jaxswarm, **json.loads(sys.argv[2]))
    seconds = {"import, s": imported - started, "call, s": time.perf_counter() - imported}
    seconds = {name: round(value, 2) for name, value in seconds.items()}
    print(json.dumps(seconds | {"peak MB": round(_peak_megabytes())} | found))
