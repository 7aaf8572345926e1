"""The invariances of every model that is an nn.Module. An example is a pair of inputs and gold labels."""

import math

import torch

import torchlinear as tl
from recipes.toy_models import Curves
from tests.invariances.laws import Invariances, PaddingInvariance, ShiftInvariance

NAMES = ["O", "B-X", "I-X"]
GOLD = [[1, 2, 0, 1], [0], [0, 1, 2, 2, 0, 0, 1], [1, 1, 0]]


def bio():
    return tl.allowed_transitions(NAMES, "bio")


def coarse_scores(*shape):
    """Multiples of 1/256, to which 4096 can be added exactly. The middle token's are 0, and so take any constant."""
    scores = (torch.randn(shape) * 256).round() / 256
    scores[len(scores) // 2] = 0
    return scores


def laid_out(sequences, padding, filler):
    """Return a batch of `sequences` with `filler` in its padding, its mask, and the index of each one's tokens."""
    lengths = [len(sequence) for sequence in sequences]
    if padding == "packed":
        return torch.cat(sequences), tl.Layout.from_lengths(lengths), torch.arange(sum(lengths)).split(lengths)
    width = max(lengths) if padding == "on the right" else 2 * max(lengths) + 1
    batch = sequences[0].new_full((len(sequences), width, *sequences[0].shape[1:]), filler)
    mask, places = torch.zeros(len(sequences), width, dtype=torch.bool), []
    for row, sequence in enumerate(sequences):
        steps = torch.arange(len(sequence))
        places.append((row, {"on the left": steps + width - len(steps), "holes": 2 * steps + 1}.get(padding, steps)))
        batch[places[-1]], mask[places[-1]] = sequence, True
    return batch, mask, places


class ModuleInvariances(Invariances):
    def module(self):
        """Return a new model."""
        raise NotImplementedError

    def build(self):
        torch.manual_seed(0)
        model = self.module()
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter)
        return model

    def reloaded(self, subject, folder):
        torch.save(subject.state_dict(), folder / "weights.pt")
        model = self.module()
        model.load_state_dict(torch.load(folder / "weights.pt"))
        return model


class SequenceInvariances(ModuleInvariances, PaddingInvariance):
    """The questions that a `Chain` and a `Beam` both answer."""

    filler = math.nan

    def inputs(self, length):
        return coarse_scores(length, len(NAMES))

    def examples(self):
        torch.manual_seed(1)
        return [(self.inputs(len(labels)), torch.tensor(labels)) for labels in GOLD]

    def shifted(self, example, constant):
        scores, labels = example
        tokens = len(scores) // 2 if abs(constant) > 4096 else slice(None)
        scores = scores.clone()
        scores[tokens] += constant
        return scores, labels

    def model_inputs(self, batch, labels):
        return batch

    def ask(self, model, inputs, labels, mask):
        """Return the answers with an entry for each token, and those with an entry for each sequence."""
        found = model(inputs, mask)
        by_token = {"decode": model.decode(inputs, mask), "marginals": found.marginals()}
        by_sequence = {
            "loss": model.loss(inputs, labels, mask, reduction="none"),
            "log_prob": found.log_prob(labels),
            "topk": found.topk(2)[1],
            "entities": [[entity[2:] for entity in entities] for entities in tl.find_entities(found, NAMES)],
        }
        return by_token, by_sequence

    def answers(self, subject, examples):
        return self.padded_answers(subject, examples, "on the right")

    def padded_answers(self, subject, examples, padding):
        batch, mask, places = laid_out([inputs for inputs, _ in examples], padding, self.filler)
        labels = laid_out([labels for _, labels in examples], padding, -100)[0]
        batch.requires_grad_(batch.is_floating_point() and subject.encoder is None)
        by_token, by_sequence = self.ask(subject, self.model_inputs(batch, labels), labels, mask)
        if batch.requires_grad:
            for name in [name for name in by_sequence if "loss" in name]:
                by_token[f"gradient of {name}"] = torch.autograd.grad(by_sequence[name].sum(), batch)[0]
        return [
            {name: values[place] for name, values in by_token.items()}
            | {name: values[index] for name, values in by_sequence.items()}
            for index, place in enumerate(places)
        ]


class ChainInvariances(SequenceInvariances):
    def ask(self, model, inputs, labels, mask):
        by_token, by_sequence = super().ask(model, inputs, labels, mask)
        chain = model(inputs, mask)
        partial = (labels[..., None] == torch.arange(3)) | (torch.arange(3) == 1)
        by_token |= {"viterbi": chain.viterbi(), "pairs": chain.pairwise_marginals()}
        by_token |= {"log_marginals": chain.log_marginals(), "tempered": chain.tempered(0.7).marginals()}
        soft = (labels[..., None] == torch.arange(3)) * 0.4 + 0.2
        for name, targets, options in [
            ("smoothed loss", labels, {"label_smoothing": 0.1}),
            ("weighted loss", labels, {"token_weights": labels + 0.5}),
            ("soft loss", soft, {"class_weights": torch.tensor([0.5, 1.0, 2.0])}),
            ("max-margin loss", labels, {"max_margin": True, "costs": torch.arange(9).view(3, 3).sqrt()}),
        ]:
            by_sequence[name] = model.loss(inputs, targets, mask, reduction="none", **options)
        by_sequence |= {
            "many log_probs": chain.log_prob(chain.topk(3)[0])[:, 0],
            "entropy": chain.entropy(),
            "kl": chain.restrict(partial).kl(chain),
            "partial loss": model.loss(inputs, partial, mask, reduction="none"),
            "loss with costs": model.loss(inputs, labels, mask, reduction="none", costs=torch.tensor([0.3, 1.1, 2.0])),
        }
        return by_token, by_sequence


class TestCRF(ChainInvariances, ShiftInvariance):
    def module(self):
        return tl.CRF(3, constraints=bio())


class TestSecondOrderCRF(ChainInvariances, ShiftInvariance):
    def module(self):
        return tl.CRF(3, order=2)


class TestPairedCRF(TestCRF):
    def inputs(self, length):
        return coarse_scores(length, 4, 3)


class TestMEMM(ChainInvariances, ShiftInvariance):
    def module(self):
        return tl.MEMM(3, constraints=bio())


class TestSecondOrderPairedMEMM(ChainInvariances, ShiftInvariance):
    def module(self):
        return tl.MEMM(3, order=2)

    def inputs(self, length):
        return coarse_scores(length, 4, 3)


class TestDependencyNetwork(SequenceInvariances, ShiftInvariance):
    def module(self):
        return tl.DependencyNetwork(3, constraints=bio())


class TestPairedDependencyNetwork(TestDependencyNetwork):
    def inputs(self, length):
        return coarse_scores(length, 4, 3)


class TestSoftmax(ChainInvariances, ShiftInvariance):
    def module(self):
        return tl.Softmax(3)


class TestNonMarkovCRF(SequenceInvariances, ShiftInvariance):
    def module(self):
        return tl.NonMarkovCRF(3, width=4, constraints=bio())

    def model_inputs(self, batch, labels):
        return batch, labels % 2


class TestHMM(ChainInvariances):
    filler = 10**6

    def module(self):
        return tl.HMM(3, 5, order=2, constraints=bio())

    def inputs(self, length):
        return torch.randint(5, (length,))


class TestHMMOfColumns(ChainInvariances):
    def module(self):
        return tl.HMM(3, ["gaussian", "bernoulli"])

    def inputs(self, length):
        return torch.stack([torch.randn(length), torch.randint(2, (length,))], 1)


class ClassifierInvariances(ModuleInvariances):
    def answers(self, subject, examples):
        inputs, labels = (torch.stack(parts) for parts in zip(*examples))
        found = subject(inputs)
        losses = [subject.loss(inputs, labels, reduction="none", costs=costs) for costs in (None, torch.ones(3) / 3)]
        return list(zip(subject.decode(inputs), found.probs, found.log_prob(labels), found.entropy(), *losses))


class TestLogLinear(ClassifierInvariances, ShiftInvariance):
    def module(self):
        return tl.LogLinear(3)

    def examples(self):
        torch.manual_seed(1)
        return list(zip(coarse_scores(5, 3), torch.tensor([0, 1, 2, 1, 0])))

    def shifted(self, example, constant):
        scores, label = example
        return (scores if abs(constant) > 4096 and scores.any() else scores + constant), label


class TestNaiveBayes(ClassifierInvariances):
    def module(self):
        return tl.NaiveBayes(3, ["gaussian", "bernoulli", 3])

    def examples(self):
        rows = torch.tensor([[0.5, 1, 2], [-1.5, 0, 0], [math.nan, 1, 1], [2.0, 0, -1]])
        return list(zip(rows, torch.tensor([0, 1, 2, 1])))


class TestAdditiveModel(ClassifierInvariances):
    def module(self):
        return tl.LogLinear(3, encoder=Curves(2, 3, torch.linspace(-1, 1, 4)))

    def examples(self):
        torch.manual_seed(1)
        return list(zip(torch.randn(4, 2), torch.tensor([0, 1, 2, 1])))


class TestSemiCRF(SequenceInvariances):
    def module(self):
        return tl.SemiCRF(2, 3)

    def examples(self):
        torch.manual_seed(1)
        return [(torch.randn(len(labels), 3, 2), torch.tensor(labels)) for labels in ([1, 3, 0], [0], [0, 2, 2, 1, 3])]

    def ask(self, model, inputs, labels, mask):
        found = model(inputs, mask)
        by_token = {"decode": model.decode(inputs, mask), "marginals": found.marginals()}
        return by_token, {"loss": model.loss(inputs, labels, mask, reduction="none"), "topk": found.topk(2)[1]}
