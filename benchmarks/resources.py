"""Start-up time, compile time, peak memory and growth. Each is measured in a new process."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.features import CHUNKING
from benchmarks.measuring import Figure, duration, medians, memory, timed

ROOT = Path(__file__).parents[1]


def _in_new_process(function, *arguments, **environment):
    """Call a function of this module there, and return its result."""
    code = f"import json; from {__name__} import {function.__name__} as f; print(json.dumps(f(*{arguments!r})))"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _import_times():
    import torch  # noqa: F401

    seconds, module = timed(lambda: __import__("torchlinear"))
    return seconds, seconds + timed(lambda: module.CRF)[0]


def _run_command(arguments):
    from torchlinear.__main__ import main

    try:
        main(arguments)
    except SystemExit as stop:
        if stop.code:
            raise


def _help_imports_torch():
    _run_command(["--help"])
    return "torch" in sys.modules


def _first_calls():
    import torch

    import torchlinear as tl

    crf, scores, labels = tl.CRF(9), torch.randn(2, 5, 9), torch.zeros(2, 5, dtype=torch.long)
    return timed(lambda: crf.loss(scores, labels).backward())[0], timed(lambda: crf.decode(scores))[0]


def _first_predictions(path):
    from torchlinear.runtime import load

    def predict():
        tagger, sentence = load(path), ["Maria", "Keller", "flew", "to", "Lisbon", "."]
        tagger.tag(sentence)
        tagger.predict_entities([sentence])
        tagger.predict([sentence] * 2000)
        tagger.predict_nbest([sentence], 3)

    return timed(predict)[0]


def _training_peak(corpus):
    with tempfile.TemporaryDirectory() as folder:
        template, model = Path(folder, "template"), Path(folder, "model")
        template.write_text(CHUNKING.template if corpus == "conll2000" else "U:%x[0,0]\nB\n")
        options = ["--template", str(template), "--pairs", "seen", "--no-boundaries", "--l2", "1", "--json"]
        _run_command(["train", corpus, "-o", str(model), "--run-dir", str(Path(folder, "run")), *options])
    return memory("VmHWM")


def _cost(batch, length, seconds):
    """Seconds for loss + backward and for decoding, and the bytes they need at their peak, the scores included."""
    import torch

    import torchlinear as tl

    crf = tl.CRF(17)

    def calls(*shape):
        scores, labels = torch.randn(*shape, 17, requires_grad=True), torch.randint(17, shape)
        return [lambda: torch.autograd.grad(crf.loss(scores, labels), scores), lambda: crf.decode(scores)]

    medians(calls(2, 2), 0, rounds=1)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, large = memory("VmRSS"), calls(batch, length)
    medians(large, 0, rounds=1)
    return memory("VmHWM") - before, *medians(large, seconds)


def startup(quick):
    repeats = 1 if quick else 3
    bare, ready = map(statistics.median, zip(*(_in_new_process(_import_times) for _ in range(repeats))))
    yield Figure("startup", "`import torchlinear`, after torch", duration(bare), "under 0.3 s", bare < 0.3)
    yield Figure("startup", "the same, and reaching `tl.CRF`", duration(ready))
    command = [sys.executable, "-m", "torchlinear", "--help"]
    seconds = medians([lambda: subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)], 0, repeats)[0]
    imported = _in_new_process(_help_imports_torch)
    value = f"{duration(seconds)}; torch is {'' if imported else 'not '}imported"
    yield Figure("startup", "`torchlinear --help`", value, "without torch", not imported)
    with tempfile.TemporaryDirectory() as cache:
        for state in "empty", "filled":
            times = _in_new_process(_first_calls, NUMBA_CACHE_DIR=cache)
            for task, seconds in zip(("first loss + backward", "then first decode"), times):
                target = "under 10 s" if state == "empty" else ""
                yield Figure("startup", f"{task}, kernel cache {state}", duration(seconds), target, seconds < 10)
    with tempfile.TemporaryDirectory() as folder:
        model, cache = Path(folder, "model"), str(Path(folder, "cache"))
        command = [
            sys.executable,
            "-m",
            "torchlinear",
            "train",
            "sample",
            "-o",
            model,
            "--run-dir",
            Path(folder, "run"),
        ]
        subprocess.run([*command, "--json"], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        for state in "empty", "filled":
            seconds = _in_new_process(_first_predictions, str(model), NUMBA_CACHE_DIR=cache)
            what = f"load, tag, entities, a batch and n-best, kernel cache {state}"
            yield Figure("startup", what, duration(seconds), "under 10 s" * (state == "empty"), seconds < 10)


def _tagging_peak(model, sentence):
    _run_command(["tag", model, sentence])
    return memory("VmHWM"), "torch" in sys.modules


def serving(quick):
    compileall.compile_dir(ROOT / "torchlinear", quiet=2)  # As pip does, and did for torch.
    with tempfile.TemporaryDirectory() as folder:
        sentence, program = Path(folder, "sentence.txt"), [sys.executable, "-m", "torchlinear"]
        for corpus in ["sample"] if quick else ["sample", "conll2002"]:
            model = Path(folder, corpus)
            # The file's size does not depend on the number of iterations.
            options = ["-o", model, "--run-dir", Path(folder, f"{corpus}-run"), "--max-iter", "5", "--json"]
            subprocess.run([*program, "train", corpus, *options], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
            words = ["Maria NP", "Keller NP", "llegó VMI", "a SP", "Lisboa NP", ". Fp"]
            sentence.write_text("\n".join(words) if corpus != "sample" else "Maria flew to Lisbon .", encoding="utf-8")
            _in_new_process(_tagging_peak, str(model), str(sentence))
            peak, imported = _in_new_process(_tagging_peak, str(model), str(sentence))  # now with its kernels cached
            calls = [
                partial(subprocess.run, command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
                for command in ([*program, "tag", model, sentence], [sys.executable, "-c", "import torch"])
            ]
            ours, torch = medians(calls, 0, 1 if quick else 5)
            what = (
                f"`torchlinear tag`, one sentence, the default model of {corpus} ({model.stat().st_size / 1e6:.1f} MB)"
            )
            value = f"{duration(ours)}, {ours / torch:.2f} of `import torch`; {peak / 1e6:.0f} MB"
            met = ours <= torch / 2 and peak <= 200e6 and not imported
            yield Figure("serving", what, value, "0.5; 200 MB", met)


def growth(quick):
    batch, length = (16, 32) if quick else (1024, 512)
    base = None
    for name, shape in [("", (batch, length)), ("tokens", (10 * batch, length)), ("length", (batch, 10 * length))]:
        cost = _in_new_process(_cost, *shape, 0.01 if quick else 0.5)
        base = base or cost
        parts = [f"{cost[0] / 1e6:.0f} MB", f"loss + backward {duration(cost[1])}", f"decode {duration(cost[2])}"]
        if name:
            parts = [f"{part} ({now / max(first, 1e-9):.1f}x)" for part, now, first in zip(parts, cost, base)]
        what = f"B={shape[0]:,}, T={shape[1]:,}, K=17" + f": ten times the {name}" * bool(name)
        yield Figure("growth", what, "; ".join(parts))
    corpus = "sample" if quick else "conll2000"
    peak = _in_new_process(_training_peak, corpus)
    what = f"peak of `torchlinear train {corpus}`, template with seen pairs, l2 = 1"
    yield Figure("growth", what, f"{peak / 1e6:.0f} MB", "under 1 GB", peak < 1e9)
