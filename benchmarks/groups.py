"""The groups of benchmarks, and running one in a process of its own."""

import contextlib
import dataclasses
import importlib
import multiprocessing
import os
import signal
import time

from benchmarks import report

# Each group is a generator function of that name, in the module named beside it.
GROUPS = {
    "layer": "layer",
    "questions": "questions",
    "avx2": "questions",
    "second_order_crf": "questions",
    "conll2000": "corpora",
    "ewt": "corpora",
    "defaults": "corpora",
    "drop_in": "corpora",
    "trec": "corpora",
    "second_order": "corpora",
    "startup": "resources",
    "serving": "resources",
    "usaddress": "shipping",
    "sizes": "shipping",
    "growth": "resources",
    "struct": "layer",
    "segments": "segments",
    "compiled": "layer",
}
# Numba and torch read these when they are imported.
SETTINGS = {
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx2,+fma", "ATEN_CPU_CAPABILITY": "avx2"},
}


def _work(name, quick, pipe):
    os.setsid()  # so that a compiler that it starts can be stopped with it
    os.environ |= SETTINGS.get(name, {})
    try:
        for row in getattr(importlib.import_module(f"benchmarks.{GROUPS[name]}"), name)(quick):
            pipe.send(row)
    except Exception as error:
        pipe.send(" ".join(f"{type(error).__name__}: {error}".split()))
        raise


def run_group(name, quick, patience):
    """Return the rows that a group gave within `patience` seconds, if that is not None, and its error if it failed."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(name, quick, sender))
    worker.start()
    sender.close()
    rows, error, started = [], None, time.monotonic()
    try:
        while receiver.poll(patience and max(0, started + patience - time.monotonic())):
            row = receiver.recv()
            if isinstance(row, str):
                error = row
            else:
                rows.append(dataclasses.asdict(row))
                print(" ", report.describe(row), flush=True)
    except EOFError:
        worker.join()
        if worker.exitcode and not error:
            error = f"its process ended with status {worker.exitcode}"
    finally:
        if worker.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.kill()
            worker.join()
    return rows, error
