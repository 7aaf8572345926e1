import errno
import itertools
import mmap
import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import torchlinear as tl
from tests.pipeline.toy import entities, trainer, window
from torchlinear.pipeline import batches, spill
from torchlinear.pipeline.blocks import Block
from torchlinear.pipeline.dataset import Origins
from torchlinear.text import chunks
from torchlinear.text.examples import Example
from torchlinear.text.features import Template
from torchlinear.text.lexicon import distinct

X, Y = entities()
PAIRED = Template("U0:%x[0,0]\nU1:%x[-1,0]\nB1:%x[0,0]\nB\n")


def all_weights(tagger):
    return tagger.feature_weights() | tagger.transition_weights()


@pytest.mark.parametrize(
    ("kind", "options"), [("crf", {"features": PAIRED}), ("memm", {"features": window, "min_count": 2}), ("cmm+", {})]
)
@pytest.mark.parametrize("cache_dir", [None, "cache"])
def test_small_chunks_give_the_model_of_the_whole_corpus(kind, options, cache_dir, monkeypatch):
    weights = [1 + number % 3 for number in range(len(X))]
    whole = tl.Tagger(kind, **options).fit(X, Y, weights=weights, trainer=trainer(max_iter=3))
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 20)
    monkeypatch.setattr(batches, "BATCH_SCORES", 200)
    monkeypatch.setattr(spill, "_SEGMENT_BYTES", 1000)
    cut = tl.Tagger(kind, **options).fit(zip(X, Y), weights=weights, trainer=trainer(max_iter=3), cache_dir=cache_dir)
    assert all_weights(cut) == approx(all_weights(whole), abs=1e-4)
    assert cache_dir is None or os.listdir(cache_dir) == []


def test_an_error_in_a_late_chunk_names_the_sentence_in_the_whole_corpus(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 4)
    sentences = [[{"a": 1.0}]] * 30 + [[{"a": float("nan")}]]
    with pytest.raises(ValueError, match="30"):
        tl.Tagger().fit(sentences, [["O"]] * 31, trainer=trainer())


def test_spilled_arrays_are_mapped_files_and_a_full_disk_is_named(monkeypatch):
    store, array = spill.Spill("cache"), np.arange(10, dtype=np.int32)
    base = kept = store.keep(array)
    store.close()
    while not isinstance(base, mmap.mmap):
        base = base.obj if isinstance(base, memoryview) else base.base
    assert kept.tolist() == array.tolist()

    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(OSError, match=r"No space left on device; choose another cache_dir: 'cache'"):
        store.keep(array)


def test_hashing_keeps_the_model_to_its_size():
    tagger = tl.Tagger(features=window, hash_size=4096, pairs="all", boundaries=False).fit(X, Y, trainer=trainer())
    plain = tl.Tagger(features=window, pairs="all", boundaries=False).fit(X, Y, trainer=trainer())
    assert tagger.num_weights == 4096 * 4 + 16
    assert tagger.result.objective == approx(plain.result.objective, rel=1e-3)


def test_tagging_reads_only_a_chunk_ahead():
    tagger, drawn = tl.Tagger(features="word").fit(X, Y, trainer=trainer()), itertools.count()
    endless = (X[next(drawn) % len(X)] for _ in itertools.count())
    assert list(itertools.islice(tagger.predict_stream(endless), len(X))) == tagger.predict(X)
    assert next(drawn) <= chunks.CHUNK_TOKENS


def numbered_blocks(shapes):
    """Blocks in which a token's label and only feature are its number in the corpus."""
    blocks, first = [], 0
    for lengths in shapes:
        tokens = np.arange(first, first + sum(lengths))
        blocks.append(Block({"numbers": tokens}, tokens, np.array(lengths)))
        first += len(tokens)
    return blocks, first


SHAPES = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1, max_size=4).filter(
    lambda s: sum(map(sum, s))
)


@given(SHAPES, st.integers(1, 5))
def test_shards_share_out_all_tokens_evenly(shapes, ranks):
    blocks, total = numbered_blocks(shapes)
    shares = [batches.shard(blocks, rank, ranks) for rank in range(ranks)]
    assert [n for share in shares for block in share for n in block.columns["numbers"]] == list(range(total))
    for share in shares:
        assert abs(sum(len(block.labels) for block in share) - total / ranks) <= max(map(max, shapes))


PASS_THROUGH = SimpleNamespace(
    encoding=SimpleNamespace(
        collate=lambda columns, lengths: torch.from_numpy(columns["numbers"]), padded_sizes=lambda block: None
    ),
    head=SimpleNamespace(chained=True, scores_in_training=lambda encoding: batches.BATCH_SCORES // 10),
    device=torch.device("cpu"),
)


@given(SHAPES, st.none() | st.integers(1, 5), st.booleans())
def test_batches_hold_each_sequence_once_and_whole(shapes, size, held):
    blocks, total = numbered_blocks(shapes)
    found = []
    origins = Origins(sequences=True)
    origins.add(chunks.Chunk([Example([])] * 30, sequences=True))
    cut = batches.Batches(PASS_THROUGH, blocks, origins, batch_size=size, first=5, in_memory=held)
    for number, batch in enumerate(cut):
        assert batch.inputs.tolist() == batch.labels.tolist()
        assert size is None or len(batch.mask) <= size
        parts = batch.labels.split(batch.mask.offsets.diff().tolist())
        found += [(cut.origin(number, row), part.tolist()) for row, part in enumerate(parts)]
    expected = torch.arange(total).split([length for lengths in shapes for length in lengths])
    assert sorted(found) == sorted((f"sentence {n}", part.tolist()) for n, part in enumerate(expected, 5))


@given(st.lists(st.lists(st.integers(0, 30))))
def test_distinct_merges_like_a_set(parts):
    assert distinct(np.array(part, np.int64) for part in parts).tolist() == sorted(set().union(*parts))


@pytest.mark.parametrize(
    "options",
    [{"features": PAIRED}, {"features": PAIRED, "pairs": "all"}, {"features": window, "order": 2, "scheme": "bioes"}],
)
def test_further_training_starts_from_the_trained_weights_and_takes_new_features_and_labels(options):
    tagger = tl.Tagger(**options).fit(X, Y, trainer=trainer(max_iter=5))
    tagger.save("model")
    more = [["met", "Acme", "Inc"]] * 3, [["O", "B-ORG", "I-ORG"]] * 3
    still = trainer(tl.MiniBatch(lambda parameters: torch.optim.SGD(parameters, lr=0.0)), l2=0, max_iter=1)
    grown = tl.load("model", functions=[window] if options["features"] is window else []).fit(
        *more, trainer=still, warm_start=True
    )
    assert grown.model_labels[: len(tagger.model_labels)] == tagger.model_labels
    assert grown.num_weights > tagger.num_weights
    kept = {key: weight for key, weight in all_weights(grown).items() if not any("ORG" in part for part in key)}
    assert kept == approx(all_weights(tagger))
    grown.fit(*more, trainer=trainer(max_iter=10), warm_start=True)
    assert grown.tag(more[0][0]) == more[1][0]
    assert grown.known(["Ada", "Acme", "Zed"]) == [True, True, False]


def test_resuming_reaches_the_unbroken_result_and_refuses_other_data():
    def train(iterations, sentences=X, labels=Y, **options):
        run = tl.Trainer(max_iter=iterations, run_dir="run", resume=True)
        return tl.Tagger(features="word", **options).fit(sentences, labels, trainer=run)

    train(3)
    with pytest.raises(ValueError, match=r"cannot resume.*data"):
        train(6, X[1:], Y[1:])
    with pytest.raises(ValueError, match=r"cannot resume.*vocabulary"):
        train(6, [[word.replace("Ada", "Adb") for word in sentence] for sentence in X])
    with pytest.raises(ValueError, match=r"cannot resume.*tag_dictionary"):
        train(6, tag_dictionary=3)
    unbroken = tl.Tagger(features="word").fit(X, Y, trainer=trainer(max_iter=6))
    assert all_weights(train(6)) == all_weights(unbroken)


def train_on_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/rendezvous", rank=rank, world_size=2)
    for name, count in ("whole", len(X)), ("one", 1):
        tl.Tagger(features=PAIRED).fit(X[:count], Y[:count], trainer=trainer(max_iter=4)).save(f"{folder}/{name}{rank}")
    with pytest.raises(ValueError, match="the ranks have different data"):
        tl.Tagger(features=PAIRED).fit(X[rank::2], Y[rank::2], trainer=trainer())
    dist.destroy_process_group()


@pytest.mark.heavy
def test_two_ranks_share_one_vocabulary_and_reach_the_model_of_one(tmp_path, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    mp.spawn(train_on_rank, (tmp_path,), nprocs=2)
    for name, count in ("whole", len(X)), ("one", 1):
        alone = tl.Tagger(features=PAIRED).fit(X[:count], Y[:count], trainer=trainer(max_iter=4))
        assert (tmp_path / f"{name}0").stat().st_size == (tmp_path / f"{name}1").stat().st_size
        assert all_weights(tl.load(f"{name}0")) == all_weights(tl.load(f"{name}1"))
        assert all_weights(tl.load(f"{name}0")) == approx(all_weights(alone), abs=1e-4)


def test_further_training_keeps_the_scheme_and_refuses_another():
    tagger = tl.Tagger(features="word").fit(X, Y, trainer=trainer(max_iter=1))
    with pytest.raises(ValueError, match="trained on labels in scheme 'bio', and these are in 'bioes'"):
        tagger.fit(*entities(scheme="bioes"), trainer=trainer(max_iter=1), warm_start=True)
    tagger.fit([["in"]], [["O"]], trainer=trainer(max_iter=1), warm_start=True)
    assert tagger.evaluate(X, Y)["scheme"] == "bio"
