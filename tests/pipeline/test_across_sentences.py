"""The non-Markov CRF over whole documents. A title tells a name's type at its first mention, and nothing later does."""

import itertools
import random
from pathlib import Path

import pytest
import torch
from pytest import approx

import torchlinear as tl
from tests.cli.running import run
from tests.pipeline.toy import trainer
from torchlinear.text import chunks
from torchlinear.text.readers import read


def story(name, kind, later=2):
    opening = [("mr" if kind == "PER" else "in", "O"), (name, f"B-{kind}")]
    return [opening, *[[(name, f"B-{kind}"), ("again", "O")]] * later]


def column_file(name, stories, marker="-DOCSTART- O\n\n"):
    blocks = (["".join(f"{word} {tag}\n" for word, tag in row) + "\n" for row in rows] for rows in stories)
    Path(name).write_text("".join(marker + "".join(block) for block in blocks))
    return [record for record in read(name).records() if record.input is not None]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    chance = random.Random(0)
    stories = [story(chance.choice(["Ada", "Bo"]), chance.choice(["PER", "LOC"])) for _ in range(60)]
    data = column_file(tmp_path_factory.mktemp("stories") / "train", stories)
    untrained = tl.Tagger(
        "non_markov", features=tl.Template("U0:%x[0,0]\nU1:%x[-1,0]\nB"), beam=9, across_sentences=True
    )
    return untrained.fit(data, trainer=trainer(max_iter=12))


@pytest.mark.parametrize("marker", ["-DOCSTART- O\n\n", "-DOCSTART- O\n", "# newdoc id = 1\n"])
def test_a_name_keeps_its_label_within_a_document_wherever_chunks_and_batches_end(tagger, marker, monkeypatch):
    data = column_file("test", [story("Bo", "PER", 4), story("Bo", "LOC", 4), story("Bo", "PER")], marker)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 3)
    monkeypatch.setattr("torchlinear.cli.tag.BATCH_LINES", 3)
    assert tagger.evaluate(data)["f1"] == 1
    tagger.save("m")
    assert run("evaluate - --json", run("tag m test").out).json()["f1"] == 1
    # Lists of tokens are in no document, and nothing passes from one document to the next.
    alone = tagger.predict_marginals([["Bo", "again"]] * 2 + [["mr", "Bo"], ["Bo", "again"]])
    after = tagger.predict_marginals(column_file("two", [story("Bo", "PER"), story("Bo", "PER")[1:]], marker))
    assert (
        alone[3][0] == approx(alone[0][0]) and after[3][0] == approx(alone[0][0]) and after[1][0] != approx(alone[0][0])
    )


def test_each_sentence_has_the_probabilities_that_enumeration_gives_after_the_best_labels_before_it(tagger):
    random_tagger, chance = tl.load(tagger.save("m") or "m"), random.Random(1)
    torch.manual_seed(0)
    for parameter in random_tagger.model.parameters():
        torch.nn.init.normal_(parameter.data)
    model, sentences = random_tagger.model, [chance.choices(["Ada", "Bo", "bo", "in"], k=2) for _ in range(12)]
    found = random_tagger.predict_nbest(column_file("test", [[[(word, "O") for word in row] for row in sentences]]), 9)
    moves, weights, earlier = model.transitions(), model.history_weight, []
    for sentence, ranked in zip(sentences, found, strict=True):
        scores, totals = model.encode(random_tagger.encode([sentence])[0][0]), {}
        for path in itertools.product(range(3), repeat=2):
            total = moves[3, path[0]] + moves[path] + moves[path[1], 3] + weights[8 + 15, path[0]]
            total = total + weights[8 + 12 + path[0], path[1]]
            for at, (word, label) in enumerate(zip(sentence, path)):
                same = [pair for pair in zip(sentence[:at], path) if pair[0].lower() == word.lower()]
                capitalised = [pair for pair in [*earlier, *same] if pair[0] == word and word.istitle()]
                contexts = [pairs[-1][1] if pairs else 3 for pairs in (same, capitalised)]
                total = total + scores[at, label] + weights[contexts[0], label] + weights[4 + contexts[1], label]
            totals[path] = total.item()
        shares = dict(zip(totals, torch.tensor(list(totals.values())).softmax(0).tolist()))
        numbered = {tuple(map(random_tagger.labels.index, labels)): share for labels, share in ranked}
        assert numbered == approx(shares, abs=1e-5)
        earlier += zip(sentence, max(shares, key=shares.get))


def test_raw_text_is_read_across_its_sentences(tagger):
    tokens = [["in", "Ada"], ["Ada", "again"]], [["mr", "Ada"], ["Ada", "again"]]
    found = tagger.annotate(tl.Document(" ".join(itertools.chain(*rows)), tokens=rows) for rows in tokens)
    assert [[entity.type for entity in document.entities] for document in found] == [["LOC", "LOC"], ["PER", "PER"]]


def test_training_data_without_documents_is_refused():
    with pytest.raises(ValueError, match="needs to know where documents begin"):
        tl.Tagger("non_markov", across_sentences=True).fit([["a"], ["b"]], [["X"], ["Y"]])
