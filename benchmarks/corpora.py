"""Training and tagging on real corpora, against CRFsuite and scikit-learn.

A slow peer runs once. This library first runs untimed, to find where it reaches the peer's result and to have its
kernels compiled, and is then timed up to three times.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pycrfsuite

import torchlinear as tl
from benchmarks.features import CHUNKING, SPELLING, ngram_dict, token_dicts
from benchmarks.measuring import Comparison, Figure, medians, require, timed
from torchlinear.text.readers import read

NEAR = 1 + 1e-4  # "within 0.01% of the optimum"
QUICK_SENTENCES = 150
REPEAT_SECONDS = 12


class CRFsuite(pycrfsuite.Trainer):
    """One training run, from reading the file on. `trace` has the seconds and the objective at each iteration."""

    def __init__(self, file, features, algorithm, **options):
        super().__init__(algorithm, options, verbose=False)
        self.trace, self.features, self.started = [], features, time.perf_counter()
        for block in file.read_text(encoding="utf-8").strip("\n").split("\n\n"):
            rows = [line.split("\t") for line in block.split("\n")]
            sentence = [row[0] if len(row) == 2 else row[:-1] for row in rows]
            self.append(features.function(sentence), [row[-1] for row in rows])
        model = str(file.with_suffix(".crfsuite"))
        self.training_seconds, _ = timed(lambda: self.train(model))
        self.seconds = time.perf_counter() - self.started
        self.tagger = pycrfsuite.Tagger()
        self.tagger.open(model)

    def message(self, message):
        if self.logparser.feed(message) == "iteration":
            self.trace.append((time.perf_counter() - self.started, self.logparser.last_iteration["loss"]))

    def tag(self, sentence):
        return self.tagger.tag(self.features.function(sentence))


def _load(name, split, quick, **columns):
    corpus, count = tl.datasets.load(name, split, **columns), QUICK_SENTENCES if quick else None
    return corpus.inputs[:count], corpus.labels[:count]


def _write(folder, sentences, labels):
    """A plain column file, which both sides then read."""
    file = Path(folder, "train.tsv")
    with file.open("w", encoding="utf-8") as stream:
        for tokens, tags in zip(sentences, labels):
            for token, tag in zip(tokens, tags):
                print(*([token] if isinstance(token, str) else token), tag, sep="\t", file=stream)
            print(file=stream)
    return file


def _train(file, features, solver=None, **options):
    """Train the model that CRFsuite trains: seen pairs, and no start or stop weights."""
    tagger = tl.Tagger("crf", features=tl.Template(features.template), pairs="seen", boundaries=False, min_count=1)
    return tagger.fit(read(file), trainer=tl.Trainer(solver, run_dir=None, progress=False, **options))


def _repeated(call, quick):
    """The median seconds of up to three calls, and the last result."""
    times = []
    while len(times) < (1 if quick else 3) and sum(times) < REPEAT_SECONDS:
        seconds, result = timed(call)
        times.append(seconds)
    return statistics.median(times), result


def _command(*arguments):
    """Run the command line in a new process, and return its report."""
    command = [sys.executable, "-m", "torchlinear", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _train_command(folder, corpus, quick, *options):
    """The seconds of `torchlinear train` from start to exit, its report and the model. It logs and checkpoints."""
    model = Path(folder, "command.model")

    def train(*more):
        run = tempfile.mkdtemp(dir=folder)
        return _command("train", corpus, "-o", model, "--run-dir", run, *options, *more)

    train("--max-iter", 2)
    return *_repeated(train, quick), model


def _same_weights(tagger, peer):
    expected = peer.logparser.featgen_num_features
    require(abs(tagger.num_weights - expected) <= 1e-4 * expected, f"{tagger.num_weights} weights, not {expected}")


def _accuracy(predicted, labels):
    return statistics.fmean(one == other for pair in zip(predicted, labels) for one, other in zip(*pair))


def _to_the_optimum(file, quick):
    peer = CRFsuite(file, CHUNKING, "lbfgs", c1=0, c2=1)
    exact = _train(file, CHUNKING, tl.LBFGS(tolerance=1e-6), l2=1)
    _same_weights(exact, peer)
    optimum = min(exact.result.objective, peer.trace[-1][1])
    seconds, tagger = _repeated(lambda: _train(file, CHUNKING, l2=1), quick)
    require(tagger.result.objective <= optimum * NEAR, f"objective {tagger.result.objective}, optimum {optimum}")
    require(peer.trace[-1][1] <= optimum * NEAR**10, f"CRFsuite's objective {peer.trace[-1][1]}, optimum {optimum}")
    near = [number for number, (_, objective) in enumerate(peer.trace) if objective <= optimum * NEAR]
    reached = min(near, default=len(peer.trace) - 1)
    note = f"optimum {optimum:,.1f}; {tagger.result.iterations} iterations against {reached + 1}"
    work = "CoNLL-2000, l2 = 1, from the file to"
    yield Comparison(f"{work} within 0.01% of the optimum", "CRFsuite", seconds, peer.trace[reached][0], 8, note)
    note = f"objective {tagger.result.objective:,.1f} against {peer.trace[-1][1]:,.1f}"
    yield Comparison(f"{work} each one's own stop", "CRFsuite", seconds, peer.seconds, 3, note)
    template = file.with_name("template")
    template.write_text(CHUNKING.template)
    options = "--template", template, "--pairs", "seen", "--no-boundaries", "--l2", 1
    seconds, report, _ = _train_command(file.parent, file, quick, *options)
    require(report["objective"] <= optimum * NEAR, f"objective {report['objective']}, optimum {optimum}")
    work, note = "CoNLL-2000, l2 = 1, the whole process of `torchlinear train`", f"{report['iterations']} iterations"
    yield Comparison(work, "CRFsuite's training call", seconds, peer.training_seconds, 12, note)
    return tagger, peer


def _elastic_net(name, file, features, quick):
    iterations = 20 if quick else 100
    peer = CRFsuite(file, features, "lbfgs", c1=0.1, c2=0.1, max_iterations=iterations)
    goal = peer.trace[-1][1]

    def train(most):
        return _train(file, features, tl.LBFGS(tolerance=0), l1=0.1, l2=0.1, max_iter=most)

    for most in iterations, 4 * iterations:
        if reached := [row["iteration"] for row in train(most).result.history if row["objective"] <= goal]:
            break
    require(reached, f"CRFsuite's objective {goal} was not reached in {most} iterations")
    seconds, tagger = _repeated(lambda: train(int(reached[0])), quick)
    _same_weights(tagger, peer)
    require(tagger.result.objective <= goal, f"objective {tagger.result.objective}, not {goal}")
    work = f"{name}, l1 = l2 = 0.1, to CRFsuite's objective at {iterations} iterations"
    yield Comparison(
        work, "CRFsuite", seconds, peer.trace[-1][0], 5, f"objective {goal:,.1f} in {reached[0]:.0f} iterations"
    )
    return tagger, peer


def _perceptron(file, sentences, labels, quick):
    peer = CRFsuite(file, CHUNKING, "ap", max_iterations=10, epsilon=0)
    _train(file, CHUNKING, tl.Perceptron(tolerance=0), max_iter=1)
    seconds, tagger = _repeated(lambda: _train(file, CHUNKING, tl.Perceptron(tolerance=0), max_iter=10), quick)
    ours, theirs = _accuracy(tagger.predict(sentences), labels), _accuracy(map(peer.tag, sentences), labels)
    require(ours > theirs - (0.03 if quick else 0.002), f"accuracy {ours}, against {theirs}")
    note = f"test accuracy {ours:.2%} against {theirs:.2%}"
    yield Comparison("CoNLL-2000, averaged perceptron, 10 epochs", "CRFsuite", seconds, peer.seconds, 1.5, note)


def _tagging(name, tagger, peer, sentences, quick):
    agreement = _accuracy(tagger.predict(sentences), map(peer.tag, sentences))
    require(agreement > (0.9 if quick else 0.98), f"only {agreement:.1%} of the labels are the same")
    seconds, against = 0.02 if quick else 1.0, "Python features + CRFsuite"
    note = f"{sum(map(len, sentences)):,} tokens; {agreement:.2%} of the labels are the same"
    for work, call, count, target in [
        ("the test set from raw tokens", lambda: tagger.predict(sentences), 1, 10),
        ("one sentence", lambda: list(map(tagger.tag, sentences)), len(sentences), 2),
    ]:
        calls = [lambda call=call: (_forget_words(tagger), call()), call, lambda: list(map(peer.tag, sentences))]
        new, met, theirs = (time / count for time in medians(calls, seconds))
        yield Comparison(f"{name}, tagging {work}, first pass", against, new, theirs, target, note)
        yield Comparison(f"{name}, tagging {work}, words met before", against, met, theirs, target)
        note = f"{statistics.fmean(map(len, sentences)):.0f} tokens on average"


def _forget_words(tagger):
    """Make every word new to the tagger, as it is after loading."""
    for finder in tagger.parts.featurizer._finders[0]:
        finder._words = None


def conll2000(quick):
    test = _load("conll2000", "test", quick)
    with tempfile.TemporaryDirectory() as folder:
        file = _write(folder, *_load("conll2000", "train", quick))
        tagger, peer = yield from _to_the_optimum(file, quick)
        yield from _tagging("CoNLL-2000", tagger, peer, test[0], quick)
        yield from _elastic_net("CoNLL-2000", file, CHUNKING, quick)
        yield from _perceptron(file, *test, quick)


def ewt(quick):
    train, test = (_load("ud-english-ewt", split, quick, label_column="xpos") for split in ("train", "test"))
    with tempfile.TemporaryDirectory() as folder:
        tagger, peer = yield from _elastic_net("EWT XPOS", _write(folder, *train), SPELLING, quick)
        yield from _tagging("EWT XPOS", tagger, peer, test[0], quick)


def defaults(quick):
    for corpus in ["sample"] if quick else ["conll2002", "conll2000"]:
        with tempfile.TemporaryDirectory() as folder:
            seconds, report, model = _train_command(folder, corpus, quick)
            f1 = _command("evaluate", model, corpus)["f1"]
        value = f"{seconds:.1f} s; {report['iterations']} iterations; test F1 {100 * f1:.2f}"
        yield Figure("defaults", f"`torchlinear train {corpus}`", value)


def second_order(quick):
    train, test = (_load("ud-english-ewt", split, quick, label_column="xpos") for split in ("train", "test"))
    for name, tagger in [
        ("HMM in the manner of TnT", tl.Tagger("hmm", order=2)),
        ("MEMM, preset toutanova", tl.Tagger("memm", features="toutanova", order=2)),
    ]:
        trainer = tl.Trainer(run_dir=None, progress=False, max_iter=3 if quick else None)
        training, _ = timed(lambda tagger=tagger, trainer=trainer: tagger.fit(*train, trainer=trainer))
        accuracy = _accuracy(tagger.predict(test[0]), test[1])
        rate = sum(map(len, test[0])) / medians([lambda tagger=tagger: tagger.predict(test[0])], 0)[0]
        value = f"{float(f'{rate:.2g}'):,.0f} tokens a second; accuracy {accuracy:.2%}; trained in {training:.1f} s"
        yield Figure("second order", name, value, "20,000 tokens a second", rate >= 20_000)


def drop_in(quick):
    import sklearn_crfsuite

    from torchlinear.compat.sklearn_crfsuite import CRF

    sentences, labels = _load("conll2002", "train", quick)
    dicts = [token_dicts(sentence) for sentence in sentences]
    options = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "all_possible_transitions": True}
    theirs, peer = timed(lambda: sklearn_crfsuite.CRF(**options).fit(dicts, labels))
    CRF(**options | {"max_iterations": 2}).fit(dicts, labels)
    seconds, model = _repeated(lambda: CRF(**options).fit(dicts, labels), quick)
    objective, goal = (fitted.training_log_.last_iteration["loss"] for fitted in (model, peer))
    require(objective <= goal * NEAR**10, f"objective {objective}, against {goal}")
    work, note = "Spanish NER, `fit` of the drop-in on feature dicts", f"objective {objective:,.1f} against {goal:,.1f}"
    yield Comparison(work, "sklearn-crfsuite", seconds, theirs, 4, note)


def trec(quick):
    from sklearn.feature_extraction import DictVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss

    texts, labels = _load("trec-qc", "train", quick)
    dicts = [ngram_dict(text) for text in texts]

    def ours(solver=None):
        trainer = tl.Trainer(solver, l2=0.5, run_dir=None, progress=False)
        return tl.Classifier("maxent", pairs="all", min_count=1).fit(dicts, labels, trainer=trainer).result.objective

    def theirs(tolerance):
        matrix = DictVectorizer().fit_transform(dicts)
        return matrix, LogisticRegression(C=1, tol=tolerance, max_iter=5000).fit(matrix, labels)

    optimum = ours(tl.LBFGS(tolerance=1e-6))
    seconds, objective = _repeated(ours, quick)
    require(objective <= optimum * NEAR, f"objective {objective}, optimum {optimum}")
    # The peer gets the loosest tolerance that brings it as near.
    for tolerance in 1e-4, 3e-5, 1e-5, 1e-6:
        peer_seconds, (matrix, model) = timed(lambda tolerance=tolerance: theirs(tolerance))
        reached = log_loss(labels, model.predict_proba(matrix), normalize=False) + 0.5 * (model.coef_**2).sum()
        if reached <= optimum * NEAR:
            break
    require(optimum / NEAR <= reached <= optimum * NEAR, f"scikit-learn's objective {reached}, optimum {optimum}")
    work = f"TREC, {len(model.classes_)} classes, to within 0.01% of the optimum"
    yield Comparison(
        work, "scikit-learn", seconds, peer_seconds, 5, f"optimum {optimum:,.1f}; its `tol` is {tolerance:g}"
    )
