"""Time and peak memory of `torchlinear annotate` on one text file, and on one of ten times the length.

python -m benchmarks.annotating [--megabytes 100] [--jsonl]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torchlinear as tl
from benchmarks.measuring import memory
from torchlinear.__main__ import main as run_command


def measure(folder):
    """In a process of its own: the processor's seconds after a warm-up, and the peak of memory."""
    for name in ("warm-up.txt", "input"):
        started = time.process_time()
        if run_command(["annotate", f"{folder}/model", f"{folder}/{name}", "-o", f"{folder}/output"]):
            sys.exit(1)
    print(json.dumps([time.process_time() - started, memory("VmHWM")]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=100, help="the size of the longer input")
    parser.add_argument("--jsonl", action="store_true", help="many short documents in place of one long one")
    options = parser.parse_args()
    sample = tl.datasets.load("sample", "train")
    lines = [" ".join(words) for words in sample.inputs]
    block = "".join(json.dumps({"text": line}) + "\n" if options.jsonl else line + " " for line in lines).encode()
    with tempfile.TemporaryDirectory() as folder:
        tl.Tagger().fit(sample.inputs, sample.labels, trainer=tl.Trainer(run_dir=None)).save(Path(folder, "model"))
        Path(folder, "warm-up.txt").write_text(" ".join(lines), "utf-8")
        for megabytes in (options.megabytes / 10, options.megabytes):
            with open(Path(folder, "input"), "wb") as file:
                file.writelines([block] * round(megabytes * 1e6 / len(block)))
            code = f"from benchmarks.annotating import measure; measure({folder!r})"
            done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
            seconds, peak = json.loads(done.stdout)
            print(f"{megabytes:g} MB: {seconds:.1f} s of processor time, {peak / 1e6:.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    main()
