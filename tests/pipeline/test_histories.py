import itertools
import math
from collections import Counter

import numpy as np
import pytest
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, marginal, normalised, trainer
from torchlinear.text.histories import Histories

X, Y = entities(60)
SENTENCE = ["Bo", "Ada", "Paris", "in", "Bo"]


def fitted(data=(X, Y), **options):
    return tl.Tagger("hmm", **options).fit(*data, trainer=trainer())


def test_probabilities_equal_enumeration_with_witten_bell_worked_out_from_the_labels():
    tagger = fitted(histories=15)
    names = [*tagger.labels, "<start>"]
    kept = {tuple(names[label] for label in run) for run in tagger.parts.encoding.histories.runs}
    assert len(kept) == len(names) + 15 and max(map(len, kept)) > 2

    def state(past):
        return next(past[first:] for first in range(len(past)) if past[first:] in kept)

    steps = [(("<start>", *tags[:at]), [*tags, "<stop>"][at]) for tags in Y for at in range(len(tags) + 1)]

    def mixed(followers, label, shorter):
        counts = Counter(followers)
        return (counts[label] + max(len(counts), 1) * shorter) / (counts.total() + max(len(counts), 1))

    def after_history(history, label):
        followers = [following for past, following in steps if past[len(past) - len(history) :] == history]
        if not history:
            return (followers.count(label) + 1) / (len(followers) + len(names))
        return mixed(followers, label, after_history(history[1:], label))

    table = {(history, label): after_history(history, label) for history in kept for label in [*names[:-1], "<stop>"]}
    for history, label in table:
        if any(other[1:] == history for other in kept):
            own = [following for past, following in steps if state(past) == history]
            table[history, label] = mixed(own, label, table[history, label])
    emissions, scores = fitted().probabilities().emissions, {}
    for path in itertools.product(tagger.labels, repeat=len(SENTENCE)):
        moves = (table[state(("<start>", *path[:at])), label] for at, label in enumerate([*path, "<stop>"]))
        scores[path] = math.prod(moves) * math.prod(emissions[f"word={w}", tag] for w, tag in zip(SENTENCE, path))
    paths = normalised(scores)
    best = sorted(paths, key=paths.get, reverse=True)[:3]
    assert tagger.predict_nbest([SENTENCE], 3) == [[(list(path), approx(paths[path], abs=1e-5)) for path in best]]
    assert tagger.log_probability([SENTENCE], [best[1]]) == approx([math.log(paths[best[1]])], abs=1e-4)
    for position, row in enumerate(tagger.predict_marginals([SENTENCE])[0]):
        assert row == approx({label: marginal(paths, position, label) for label in tagger.labels}, abs=1e-5)


def test_a_long_history_is_kept_where_it_alone_tells_the_next_label():
    data = [["w"] * 5] * 20, [list("AxxxB"), list("CxxxD")] * 10
    pins = [["A", None, None, None, None], ["C", None, None, None, None]]
    assert fitted(data, histories=12).predict(data[0][:2], pinned=pins) == data[1][:2]
    assert fitted(data, order=2).predict(data[0][:2], pinned=pins) != data[1][:2]


def test_a_weight_counts_a_sentence_so_many_times_and_empty_sentences_count_for_nothing():
    weights = [number % 3 for number in range(len(X))]
    repeated = [[row for row, weight in zip(part, weights) for _ in range(weight)] for part in (X, Y)]
    weighted = tl.Tagger("hmm", histories=8).fit([[], *X], [[], *Y], weights=[1, *weights], trainer=trainer())
    assert weighted.probabilities().labels == approx(fitted(repeated, histories=8).probabilities().labels)


def test_gradients_train_it_too():
    tagger = tl.Tagger("hmm", histories=8).fit(X, Y, trainer=trainer(tl.LBFGS(), max_iter=30, l2=0.01))
    assert sum(tagger.log_probability(X, Y)) > sum(fitted(histories=8).log_probability(X, Y))


def test_bad_options_and_damaged_histories_are_refused():
    with pytest.raises(ValueError, match="leave out order"):
        tl.Tagger("hmm", histories=5, order=2)
    with pytest.raises(ValueError, match="from 0 to 2,000"):
        tl.Tagger("hmm", histories=10**6)
    with pytest.raises(ValueError, match="'witten-bell' or a number"):
        fitted(histories=5, transition_smoothing="deleted-interpolation")
    for row in ([0, 3], [4, 0], [0, 1, 2], [0]):
        with pytest.raises(ValueError, match="does not list histories"):
            Histories.from_array(3, 5, np.array([row + [-1] * (6 - len(row))], np.int32))
