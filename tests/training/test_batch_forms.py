"""Every form of a batch trains the same model, and dev scores are those of the labels that the model gives."""

import copy
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader

import torchlinear as tl
from tests.training.problems import classification, flat, quiet, tagging
from torchlinear.text import metrics
from torchlinear.training.scoring import score_batches

SGD = tl.MiniBatch(partial(torch.optim.SGD, lr=0.3), shuffle=False)
NAMES = ["O", "B-X", "I-X"]


def packed(values, lengths):
    return pack_padded_sequence(values, lengths, batch_first=True, enforce_sorted=False)


class Recurrent(nn.Module):
    """A BiLSTM, whose answers depend on knowing where the padding starts."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.output = nn.LSTM(5, 4, bidirectional=True), nn.Linear(8, 3)

    def forward(self, sequences):
        states = self.lstm(sequences)[0]
        return states._replace(data=self.output(states.data))


class WithLengths(Recurrent):
    def forward(self, inputs, lengths):
        return super().forward(packed(inputs, lengths))


class WithMask(Recurrent):
    def forward(self, inputs, mask=None):
        return super().forward(packed(inputs, mask.sum(1)))


class TwoInputs(Recurrent):
    def forward(self, left, right, attention_mask):
        return super().forward(packed(torch.cat([left, right], -1), attention_mask.sum(1)))


class WholeDict(Recurrent):
    def forward(self, batch):
        return super().forward(batch["sequences"])


FORMS = {
    "mask": (WithMask, lambda x, y, mask: (x, y, mask)),
    "lengths for a mask": (WithMask, lambda x, y, mask: (x, y, mask.sum(1))),
    "a list of lengths": (WithLengths, lambda x, y, mask: (x, y, mask.sum(1).tolist())),
    "a mask for lengths": (WithLengths, lambda x, y, mask: (x, y, mask)),
    "padded with -100": (WithLengths, lambda x, y, mask: (x, y.masked_fill(~mask, -100))),
    "packed inputs": (Recurrent, lambda x, y, mask: (packed(x, mask.sum(1)), y)),
    "packed labels": (Recurrent, lambda x, y, mask: (packed(x, mask.sum(1)), packed(y, mask.sum(1)))),
    "two inputs": (TwoInputs, lambda x, y, mask: ((x[..., :2], x[..., 2:]), y, mask)),
    "dict": (WithLengths, lambda x, y, mask: {"inputs": x, "labels": y, "lengths": mask.sum(1)}),
    "whole dict": (WholeDict, lambda x, y, mask: {"sequences": packed(x, mask.sum(1)), "labels": y}),
    "dict of two inputs": (
        TwoInputs,
        lambda x, y, mask: {"right": x[..., 2:], "left": x[..., :2], "labels": y, "attention_mask": mask.long()},
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_and_scores_as_sentences_without_padding_do(form):
    encoder, shape = FORMS[form]
    model, by_hand, batches = tl.CRF(3, encoder=encoder()), tl.CRF(3, encoder=Recurrent()), tagging([6, 5])[1]
    head = tl.CRF(3)
    head.transitions = by_hand.transitions

    def sentences(inputs, labels, mask):
        for x, y, live in zip(inputs, labels, mask):
            yield by_hand.encoder.output(by_hand.encoder.lstm(x[live])[0])[None], y[live][None]

    for batch in batches:
        by_hand.zero_grad()
        (sum(head.loss(*sentence) for sentence in sentences(*batch)) / 4).backward()
        torch.optim.SGD(by_hand.parameters(), lr=0.3).step()
    formed = [shape(*batch) for batch in batches]
    scores = quiet(SGD, max_iter=1).fit(model, formed, dev=formed, label_names=NAMES).dev_scores
    torch.testing.assert_close(flat(model), flat(by_hand))
    pairs = [(gold, head.decode(x)) for batch in batches for x, gold in sentences(*batch)]
    report = metrics.evaluate(*([[NAMES[label] for label in row[0]] for row in side] for side in zip(*pairs)))
    assert list(scores) == ["f1", "precision", "recall", "accuracy", "log_likelihood"]
    assert list(scores.values())[:4] == [report.f1, report.precision, report.recall, report.accuracy]


def test_an_encoder_sees_the_pieces_that_have_no_label_in_scoring_too():
    seen = []

    class Watching(nn.Linear):
        def forward(self, inputs, mask):
            seen.append(mask)
            return super().forward(inputs)

    ((inputs, labels, mask),) = tagging([6])[1]
    labels[:, 0] = -100
    model = tl.CRF(3, encoder=tl.Sum(Watching(5, 3), nn.Linear(5, 3)))
    batches = [((inputs, inputs), labels, mask)]
    quiet(SGD, max_iter=1).fit(model, batches, dev=batches)
    assert len(seen) == 3 and all(one.equal(mask) for one in seen)


def test_torchs_transformer_gets_the_padding_and_a_masked_encoder_compiles():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    model = tl.CRF(4, encoder=nn.TransformerEncoder(layer, 1, enable_nested_tensor=False))
    inputs, labels, mask = torch.randn(1, 5, 4), torch.ones(1, 5).long(), torch.arange(5)[None] < 3
    alone = model.loss(inputs[:, :3], labels[:, :3])
    torch.testing.assert_close(model.loss(inputs, labels, mask), alone)
    torch.testing.assert_close(torch.compile(model.loss, fullgraph=True, backend="eager")(inputs, labels, mask), alone)


@pytest.mark.parametrize("solver", [None, SGD])
def test_the_documented_loss_trains_on_pairs(solver):
    class Documented(nn.Linear):
        def loss(self, inputs, labels, mask, reduction):
            losses = (functional.cross_entropy(self(inputs).mT, labels, reduction="none") * mask).sum(1)
            return losses.sum() if reduction == "sum" else losses

        def decode(self, inputs, mask):
            return self(inputs).argmax(-1).masked_fill(~mask, -100)

    pairs = [batch[:2] for batch in tagging()[1]]
    model = Documented(5, 3)
    same = tl.Softmax(3, encoder=copy.deepcopy(model))
    results = [quiet(solver, max_iter=3).fit(one, pairs, dev=pairs) for one in (model, same)]
    assert results[0].dev_scores == pytest.approx(results[1].dev_scores, rel=1e-4)


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(5, 5)
        self.spans, self.topic = tl.CRF(3, encoder=nn.Linear(5, 3)), tl.LogLinear(2, encoder=nn.Linear(5, 2))

    def loss(self, inputs, labels, mask, reduction):
        states = self.encoder(inputs)
        spans = self.spans.loss(states, labels["spans"], mask, reduction=reduction)
        return spans + self.topic.loss(states[:, 0], labels["topic"], reduction=reduction)

    def decode(self, inputs, mask):
        states = self.encoder(inputs)
        return {"spans": self.spans.decode(states, mask), "topic": self.topic.decode(states[:, 0])}


def test_several_label_sets_are_trained_together_and_scored_apart():
    model, ((inputs, labels, mask),) = TwoTasks(), tagging([9])[1]
    batches = [(inputs, {"spans": labels, "topic": (inputs[:, 0, 0] > 0).long()}, mask.sum(1))]
    result = quiet(l2=0.01).fit(model, batches, dev=batches, label_names={"spans": NAMES})
    assert next(iter(result.dev_scores)) == "spans_f1" and result.dev_scores["topic_accuracy"] == 1
    right = (model.decode(inputs, mask)["spans"] == labels)[mask]
    assert result.dev_scores["spans_accuracy"] == pytest.approx(right.double().mean().item())
    with pytest.raises(ValueError, match="label_names must be a dict"):
        quiet().fit(model, batches, dev=batches, label_names=NAMES)


class ReturnsLoss(nn.Linear):
    """As transformers' token classifiers: the mean over the labels that are not -100."""

    def forward(self, features, attention_mask, labels):
        logits = super().forward(features * attention_mask[..., None])
        return {"loss": functional.cross_entropy(logits.mT, labels), "logits": logits}


@pytest.mark.parametrize("form", [dict, lambda batch: tuple(batch.values())])
def test_a_forward_that_returns_a_mean_loss_trains_as_in_a_plain_loop_and_accumulates(form):
    batches = [
        {"features": inputs, "attention_mask": mask.long(), "labels": labels.masked_fill(~mask, -100)}
        for inputs, labels, mask in tagging([6] * 4)[1]
    ]
    batches[1]["labels"][:] = -100
    model = ReturnsLoss(5, 3)
    by_hand = copy.deepcopy(model)
    for step in batches[:2], batches[2:]:
        by_hand.zero_grad()
        by_hand(**{key: torch.cat([batch[key] for batch in step]) for key in step[0]})["loss"].backward()
        torch.optim.SGD(by_hand.parameters(), lr=0.3).step()
    solver = tl.MiniBatch(partial(torch.optim.SGD, lr=0.3), shuffle=False, accumulate=2)
    scores = quiet(solver, max_iter=1).fit(model, [form(batch) for batch in batches], dev=batches[:1]).dev_scores
    torch.testing.assert_close(flat(model), flat(by_hand))
    output, labels = by_hand(**batches[0]), batches[0]["labels"]
    accuracy = (output["logits"].argmax(-1) == labels)[labels >= 0].double().mean().item()
    assert scores == pytest.approx({"accuracy": accuracy, "log_likelihood": -output["loss"].item()})


def test_a_transformers_model_is_fine_tuned_from_dicts_with_f1_by_step():
    transformers = pytest.importorskip("transformers")
    from torchlinear.huggingface import CRFConfig, CRFForTokenClassification

    torch.manual_seed(0)
    bert = transformers.BertConfig(
        vocab_size=4, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16
    )
    model = CRFForTokenClassification(CRFConfig(bert, id2label=dict(enumerate(NAMES))))
    pieces = torch.tensor([[3, 1, 2, 0, 3, 1], [3, 0, 1, 3, 2, 0], [3, 1, 0, 1, 2, 2]])
    rows = [{"input_ids": row, "labels": row.masked_fill(row == 3, -100)} for row in pieces]
    loader = DataLoader(rows, batch_size=2, shuffle=True)
    solver = tl.MiniBatch(partial(torch.optim.AdamW, lr=0.03))
    result = quiet(solver, max_steps=30, eval_steps=15).fit(model, loader, dev=loader)
    assert [row["step"] for row in result.history if "dev_f1" in row] == [15, 30] and result.dev_scores["f1"] == 1


def test_examples_show_whole_words_and_not_a_tokenizers_pieces():
    from tests.encoders import tiny_tokenizer
    from torchlinear.huggingface import encode_words

    batch = encode_words(tiny_tokenizer(), [["ada", "lovelace", "wrote"]], [[1, 2, 0]])
    model = tl.CRF(3, encoder=nn.Embedding(12, 3))
    batch.pop("token_type_ids", None)
    assert score_batches(model, [batch], NAMES).examples[""][0][:2] == (["ada", "lovelace", "wrote"], [*NAMES[1:], "O"])


def test_loss_options_reach_the_loss_in_training_only():
    model, batches = tagging()
    by_hand, costs = copy.deepcopy(model), torch.tensor([0.0, 1.0, 3.0])
    by_hand.loss(*batches[0], costs=costs).backward()
    torch.optim.SGD(by_hand.parameters(), lr=0.3).step()
    trainer = tl.Trainer(SGD, max_iter=1, loss_options={"costs": costs}, run_dir="run", resume=True)
    scores = trainer.fit(model, batches[:1], dev=batches[:1]).dev_scores
    torch.testing.assert_close(flat(model), flat(by_hand))
    assert scores["log_likelihood"] == pytest.approx(-model.loss(*batches[0], reduction="token_mean").item())
    with pytest.raises(ValueError, match=r"loss_options\.costs"):
        trainer.replace(loss_options={"costs": 2 * costs}).fit(model, batches[:1], dev=batches[:1])
    with pytest.raises(ValueError, match="Perceptron has a loss of its own"):
        quiet(tl.Perceptron(), loss_options={"costs": costs}).fit(model, batches)


def test_tensorboard_gets_each_types_score_the_confusions_and_examples_as_plain_text():
    from tensorboard.plugin_util import markdown_to_safe_html

    words = ["<b>Ada</b>", "**x**\n\n# y", "![](a.png)", "|`"]
    names, gold, predicted = ["O", "B-<i>", "B-Y"], [1, 0, 2, 2], [1, 0, 2, 0]
    batch = {"inputs": 9.0 * functional.one_hot(torch.tensor([predicted])), "labels": torch.tensor([gold])}
    tl.Trainer(SGD, max_iter=1, run_dir="run").fit(tl.CRF(3), [batch], [batch | {"words": [words]}], label_names=names)
    events = EventAccumulator(str(Path("run"))).Reload()
    assert [events.Scalars(f"per-type f1, dev/{name}")[0].value for name in ("<i>", "Y")] == pytest.approx([1, 2 / 3])
    texts = {
        name: events.Tensors(f"dev/{name}")[0].tensor_proto.string_val[0].decode()
        for name in ("scores", "confusions", "examples")
    }
    assert [line.split() for line in texts["confusions"].splitlines()[1:]] == [
        ["O", "(1)", "1", ".", "."],
        ["B-<i>", "(2)", ".", "1", "."],
        ["B-Y", "(3)", "1", ".", "1"],
    ]
    assert texts["examples"].splitlines()[-1].split() == ["|`", "B-Y", "O", "wrong"]
    page = markdown_to_safe_html("\n\n".join(texts.values()))
    assert "&lt;b&gt;Ada&lt;/b&gt;" in page and "**x**??# y" in page and "![](a.png)" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<img", "<h1", "<strong"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("gold", "predicted", "f1"), [([1, 0, 1], [1, 3, 3], 2 / 3), ([0, 0, 0], [0, 0, 0], 0)])
def test_span_f1_survives_a_predicted_padding_label_and_dev_data_with_no_span(gold, predicted, f1):
    batches = [(9.0 * functional.one_hot(torch.tensor([predicted]), 4), torch.tensor([gold]))]
    result = quiet(SGD, max_iter=1).fit(tl.CRF(4), batches, batches, label_names=[*NAMES, "<pad>"])
    assert result.dev_scores["f1"] == pytest.approx(f1)


@pytest.mark.parametrize("problem", [classification, tagging])
def test_soft_targets_that_are_certain_train_and_score_as_labels_do(problem):
    (model, batches), (other, _) = problem(), problem()
    if problem is classification:
        batches = [(inputs, labels, torch.ones(len(labels), 3).bool()) for inputs, labels in batches]
    soft = [(inputs, functional.one_hot(labels, 3).float(), mask) for inputs, labels, mask in batches]
    expected = quiet(SGD, max_iter=1).fit(other, batches, batches, label_names=NAMES).dev_scores
    assert quiet(SGD, max_iter=1).fit(model, soft, soft, label_names=NAMES).dev_scores == pytest.approx(expected)


def test_token_weights_in_a_batch_and_label_smoothing_reach_the_loss():
    model, ((inputs, labels, mask),) = tagging([5])
    by_hand, weights = copy.deepcopy(model), torch.rand(4, 5)
    by_hand.loss(inputs, labels, mask, token_weights=weights, label_smoothing=0.1).backward()
    torch.optim.SGD(by_hand.parameters(), lr=0.3).step()
    batch = {"inputs": inputs, "labels": labels, "mask": mask, "token_weights": weights}
    quiet(SGD, max_iter=1, loss_options={"label_smoothing": 0.1}).fit(model, [batch])
    torch.testing.assert_close(flat(model), flat(by_hand))


def test_a_classifier_with_label_names_is_judged_by_accuracy():
    model, batches = classification()
    result = quiet(max_iter=2).fit(model, batches, dev=batches, label_names=["B-52", "O", "I-95"])
    assert list(result.dev_scores) == ["accuracy", "log_likelihood"]


def test_bad_batches_are_refused_by_name():
    model, ((inputs, labels, mask),) = tagging([4])
    for error, message, batch in [
        (TypeError, '"labels".*got inputs: Tensor, gold: Tensor', {"inputs": inputs, "gold": labels}),
        (ValueError, r"lengths must hold a number from 0 to 4.*\[4, 5, 1, 1\]", (inputs, labels, [4, 5, 1, 1])),
        (TypeError, r"got \(Tensor, list\)", (inputs, labels.tolist())),
    ]:
        with pytest.raises(error, match=message):
            quiet(SGD).fit(model, [batch])
    with pytest.raises(ValueError, match="label_names has 2 names"):
        quiet(SGD).fit(model, [(inputs, labels)], dev=[(inputs, labels)], label_names=NAMES[:2])
    with pytest.raises(TypeError, match=r"must return a loss.*tensor \[4, 4, 3\]"):
        quiet(SGD).fit(nn.Linear(5, 3), [(inputs,)])
    with pytest.raises(ValueError, match="PackedSequence needs its mask"):
        model.decode(packed(inputs, mask.sum(1)))


class BothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True, bidirectional=True)

    def forward(self, inputs, lengths):
        return self.lstm(pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False))[0]


@pytest.mark.parametrize("head", [tl.CRF, tl.MEMM, tl.Softmax])
def test_labels_of_minus_100_hide_the_padding_from_the_encoder_in_a_loop_of_ones_own(head):
    torch.manual_seed(0)
    model, inputs = head(4, encoder=BothWays()), torch.randn(1, 6, 2)
    labels = torch.tensor([[1, -100, 0, -100, -100, -100]])
    torch.testing.assert_close(model.loss(inputs, labels), model.loss(inputs[:, :3], labels[:, :3]))
