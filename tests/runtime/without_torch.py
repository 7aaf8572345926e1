"""Run by `make wheel-check`, in an environment that has the wheel and no torch, on a model of the sample corpus."""

import importlib.util
import subprocess
import sys
from pathlib import Path

from torchlinear.runtime import load

assert importlib.util.find_spec("torch") is None, "this environment has torch"
path, sentence = Path(sys.argv[1]), ["Maria", "Keller", "flew", "to", "Lisbon", "."]
tagger = load(path.read_bytes())
assert tagger.tag(sentence) == ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]
[found] = tagger.annotate(["Maria Keller flew to Lisbon."])
assert [(entity.text, entity.type) for entity in found.entities] == [("Maria Keller", "PER"), ("Lisbon", "LOC")]
assert all(0.5 < entity.probability <= 1 for entity in found.entities)


def command(*words):
    return subprocess.run(
        [sys.executable, "-m", "torchlinear", *words], input=" ".join(sentence), capture_output=True, text=True
    )


assert "B-PER" in command("tag", path).stdout
assert '"Lisbon"' in command("annotate", path).stdout
refusal = command("train", "sample", "-o", "trained.safetensors")
assert refusal.returncode and "this needs torch" in refusal.stderr and "Traceback" not in refusal.stderr
