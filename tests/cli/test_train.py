import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import torchlinear as tl
from tests.cli.running import CHUNKS, attempt, refusal, run
from torchlinear import datasets
from torchlinear.text.features import PRESETS
from torchlinear.text.readers import read

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(tl.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
QUICK = "-o m --no-run-dir --json"


def test_the_result_is_that_of_the_python_api(chunks):
    Path("template").write_text("U0:%x[0,0]\nU1:%x[-1,1]\nB\n")
    flags = "--template template --min-count 4 --pairs all --no-boundaries --l1 0.1 --l2 0.5"
    report = run(f"train {chunks} {flags} -o m --json").json()
    tagger = tl.Tagger(features=tl.Template.read("template"), min_count=4, pairs="all", boundaries=False)
    tagger.fit(read(chunks), trainer=tl.Trainer(l1=0.1, l2=0.5, run_dir=None))
    assert report["objective"] == pytest.approx(tagger.result.objective)
    assert (report["iterations"], report["stop_reason"]) == (tagger.result.iterations, "converged")
    # "books", and the start and PRP as previous tags, and VBZ: four attributes for three labels, and nine label pairs.
    assert report["weights"] == 4 * 3 + 9
    assert report["seconds"] > 0 and (Path(report["run_dir"]) / "metrics.jsonl").exists()
    assert tl.load("m").feature_weights() == pytest.approx(tagger.feature_weights())


@pytest.mark.parametrize("kind", tl.Tagger.KINDS)
def test_every_kind_of_tagger_trains_and_tags(chunks, kind):
    features = "--features word" if kind in ("mccallum", "feature_hmm") else ""
    assert run(f"train {chunks} --model {kind.replace('_', '-')} {features} {QUICK}").json()["model"] == kind
    assert run(f"evaluate m {chunks} --json").json()["accuracy"] >= 6 / 7


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("gis --tolerance 0.01", "GIS"),
        ("sgd --batch-size 2", "MiniBatch"),
        ("adam --learning-rate 0.1", "MiniBatch"),
        ("adagrad", "MiniBatch"),
        ("l2sgd", "L2SGD"),
        ("perceptron", "Perceptron"),
        ("pa", "PassiveAggressive"),
        ("arow", "AROW"),
        ("counting --model hmm --order 2", "Counting"),
    ],
)
def test_every_solver_learns(chunks, flags, name):
    assert run(f"train {chunks} --solver {flags} --max-iter 10 {QUICK}").json()["solver"] == name
    assert run(f"evaluate m {chunks} --json").json()["accuracy"] == 1


def test_the_help_names_every_kind_and_needs_no_torch():
    script = (
        "import sys; from torchlinear.__main__ import main\n"
        "for command in ('', 'train', 'tag', 'annotate', 'evaluate', 'inspect'):\n"
        "    assert main([*command.split(), '--help']) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True, text=True, check=True)
    kinds = [kind.replace("_", "-") for kind in (*tl.Tagger.KINDS, *tl.Classifier.KINDS)]
    assert {*kinds, *PRESETS} - {"tuples"} <= set(re.findall(r"[\w+-]+", shown.stdout))


def test_model_options_reach_the_model():
    Path("towns.txt").write_text("São Paulo\nOslo\n", "utf-16")
    run(f"train sample --scheme BIOES --gazetteer towns.txt --set transition_pairs=all --max-iter 5 {QUICK}")
    tagger = tl.load("m")
    assert (tagger.options.scheme, tagger.options.settings["transition_pairs"]) == ("bioes", "all")
    assert tagger.feature_weights()["gazetteer:towns=end", "E-LOC"] > 0
    assert {row[-1][0] for row in run("tag m sample").rows()} == {"B", "I", "O"}


def test_a_memory_mapped_corpus_and_a_pipe_give_the_same_model(chunks):
    whole = run(f"train {chunks} --hash-size 512 {QUICK}").json()
    mapped = run(f"train - --hash-size 512 --cache-dir cache {QUICK}", CHUNKS * 3).json()
    assert mapped["objective"] == pytest.approx(whole["objective"], rel=1e-5)
    assert tl.load("m").options.hash_size == 512


def test_crfsuite_weights_count_as_copies():
    first, second = "A\tw=a\nB\tw=b\n\n", "B\tw=a\n\n"
    weighted = run(f"train - {QUICK}", "@weight:2\n" + first + second).json()
    assert weighted["objective"] == pytest.approx(run(f"train - {QUICK}", first * 2 + second).json()["objective"], 1e-4)


def test_dev_data_choose_the_weights():
    report = run(f"train sample --dev sample:test --patience 2 {QUICK}").json()
    assert report["stop_reason"] == "early_stopping"
    assert report["dev"]["f1"] == run("evaluate m sample --json").json()["f1"]


def test_cross_validation_and_search(chunks):
    data = datasets.load("sample")
    folds = tl.cross_validate(tl.Tagger("hmm"), data.inputs, data.labels, folds=2, seed=3)
    found = run("train sample --model hmm --folds 2 --seed 3 --json").json()["cross_validation"]
    assert found["mean"]["f1"] == pytest.approx((folds[0]["f1"] + folds[1]["f1"]) / 2)
    report = run(f"train {chunks} --l1 0.01,1000 --l2 0.1 --folds 2 {QUICK}").json()
    assert (len(report["search"]["rows"]), report["l1"], report["l2"]) == (2, 0.01, 0.1)
    assert "The best is l1 = 0.1, l2 = 0" in run(f"train {chunks} --l1 0.1,1e6 --dev {chunks} -o m --no-run-dir").out


def test_a_model_is_trained_further_on_new_labels(chunks):
    run(f"train {chunks} -o old --no-run-dir")
    run(f"train - --continue-from old {QUICK}", CHUNKS + "now RB B-ADVP\n")
    assert tl.load("m").labels == [*tl.load("old").labels, "B-ADVP"]
    assert run("tag m", "now RB\n").rows() == [["now", "RB", "B-ADVP"]]
    assert "leave out --order" in refusal(f"train {chunks} --continue-from old --order 2 -o m")


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("absent.txt", "", "absent.txt: no such file"),
        ("wnut", "", "did you mean wnut17"),
        (".", "", "is a folder"),
        ("data", "a X O\nb X O\nc O\n", "data, line 3: expected 3 columns"),
        ("data", "\n# text = x\n\n", "data is empty"),
        ("data", "x,label\n1,a\nnan,b\n", "data, line 3: 'nan'"),
        ("data", '{"tokens": [{"a": 1}], "tags": ["O"]}\n\n{"tokens": [{"a": [[]]}], "tags": ["O"]}', "data, line 3: "),
        ("data --model crf", '{"text": "a b", "label": "x"}', "expected one list named 'tokens'"),
        ("data --model svm", CHUNKS, "--model must be one of crf, memm"),
        ("data --solver newton", CHUNKS, "--solver must be one of lbfgs"),
        ("data --solver gis --l1 1", CHUNKS, "GIS does not support l1"),
        ("data --learning-rate 1", CHUNKS, "need a --solver among"),
        ("data --l2 nan", CHUNKS, "--l2 must be a number that is 0 or more"),
        ("data --max-iter many", CHUNKS, "--max-iter"),
        ("data --template absent", CHUNKS, "absent: No such file"),
        ("data --template data --features word", CHUNKS, "give one of them"),
        ("data --set colour=red", CHUNKS, "no option 'colour'"),
        ("data --dev absent", CHUNKS, "absent: no such file"),
        ("data --device abacus", CHUNKS, "cannot use the device"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_input_gets_one_line_and_spares_the_older_model(arguments, content, message):
    Path("data").write_text(content)
    older = (Path(__file__).parents[1] / "pipeline/stored/crf.safetensors").read_bytes()
    Path("m").write_bytes(older)
    assert message in refusal(f"train {arguments} -o m")
    assert Path("m").read_bytes() == older


def test_the_output_is_checked_before_the_data_are_read(chunks):
    assert "absent/m: No such file" in refusal("train also-absent -o absent/m")
    assert "the model would replace it" in refusal(f"train {chunks} -o {chunks}")
    assert "--output" in refusal(f"train {chunks}")


@pytest.mark.heavy
def test_sigterm_keeps_the_model_and_resume_reaches_the_unbroken_result(chunks):
    command = f"train {chunks} --solver adam --batch-size 1 --max-iter 60 -o m --json"
    process = subprocess.Popen(
        [sys.executable, "-m", "torchlinear", *command.split(), "--checkpoint-every", "0"],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
    )
    try:
        while process.poll() is None and not list(Path("runs").glob("*/checkpoint.safetensors")):
            time.sleep(0.005)
        process.terminate()
        assert b'"interrupted"' in process.communicate(timeout=120)[0]
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert tl.load("m").labels == ["B-NP", "B-VP", "I-NP"]
    assert "l2" in refusal(f"{command} --resume --l2 3")
    resumed = run(f"{command} --resume")
    assert "no checkpoint" not in resumed.err and len(list(Path("runs").iterdir())) == 1
    assert resumed.json()["objective"] == run(f"{command} --no-run-dir").json()["objective"]


def test_resuming_nothing_starts_afresh_with_a_note(chunks):
    assert "there is no checkpoint" in attempt(f"train {chunks} -o m --resume").err


@pytest.mark.heavy
def test_torchrun_reaches_the_objective_of_one_process():
    launcher = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = "train sample --features word --l2 0.5 -o m --json"
    arguments = [sys.executable, *launcher.split(), "--local-addr", "127.0.0.1", "-m", "torchlinear", *command.split()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(arguments, env=ENVIRONMENT | loopback, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == len(list(Path("runs").iterdir())) == 1
    shared = tl.load("m").describe()["training"]["objective"]
    assert shared == pytest.approx(run(command).json()["objective"], rel=1e-4)
