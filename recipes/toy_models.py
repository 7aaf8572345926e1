"""The lectures' small examples: overlapping features under GIS, traffic lights, "Hong Kong", and an additive model."""

import argparse

import torch
from torch import Tensor, nn

import torchlinear as tl
from recipes import common


def president(options: argparse.Namespace) -> None:
    """Three features of a document and its class. At the optimum, each is expected as often as it is seen."""
    # Whether a document has "President" and "conservation", and how many such documents are relevant and are not.
    documents = {(1, 1): (8, 2), (1, 0): (2, 8), (0, 1): (3, 7), (0, 0): (5, 5)}
    words = torch.tensor([kind for kind, counts in documents.items() for _ in range(sum(counts))]).float()
    labels = torch.tensor([label for yes, no in documents.values() for label in [1] * yes + [0] * no])
    relevant = torch.cat([words, words.prod(1, keepdim=True)], 1)
    features = torch.stack([torch.zeros_like(relevant), relevant], 1).to(options.device)  # f(x, c) as [B,K,F]

    model = tl.LogLinear(2, encoder=tl.JointLinear(3)).to(options.device)
    common.trainer(options, "president", tl.GIS(tolerance=1e-7)).fit(model, [(features, labels)])
    expected = (model(features).probs[..., None] * features).sum(1).mean(0)
    seen = (relevant * labels[:, None]).mean(0)
    names = ["President", "conservation", "President and conservation"]
    columns = zip(names, model.encoder.weight.tolist(), seen.tolist(), expected.tolist())
    rows = [
        {"feature, with c = 1": n, "weight": w, "in the data": f"{s:.4f}", "in the model": f"{e:.4f}"}
        for n, w, s, e in columns
    ]
    common.write_table(rows, options.run_dir / "president.md")


def traffic_lights(options: argparse.Namespace) -> None:
    """Working lights are opposite and broken ones both red, so they are not independent given the class."""
    red = torch.tensor([[0, 1]] * 3 + [[1, 0]] * 3 + [[1, 1]], device=options.device)
    broken, rows = torch.tensor([0] * 6 + [1], device=options.device), []
    for name, solver, smoothing in (("joint", tl.Counting(), 0), ("conditional", tl.LBFGS(), 1)):
        model = tl.NaiveBayes(2, ["bernoulli"] * 2, smoothing=smoothing).to(options.device)
        common.trainer(options, f"lights/{name}", solver, max_iter=50).fit(model, [(red, broken)])
        right = int((model.decode(red) == broken).sum())
        rows.append(
            {
                "training": name,
                "P(working, given red and red)": model(red).probs[-1, 0].item(),
                "accuracy": f"{right}/7",
            }
        )
    common.write_table(rows, options.run_dir / "traffic-lights.md")


def hong_kong(options: argparse.Namespace) -> None:
    """Three of the four documents with this name are about Asia. Written as two words, it is counted twice."""
    labels, rows = ["Asia"] * 4 + ["Europe"] * 4, []
    for name in ("HongKong", "Hong Kong"):
        mentions = [True, True, True, False, True, False, False, False]
        documents = [dict.fromkeys(name.split(), mentioned) for mentioned in mentions]
        row: dict[str, object] = {"P(Asia, given the name) written as": name}
        for title, model, penalty in (
            ("Naive Bayes", tl.Classifier("naive_bayes", smoothing=0, device=options.device), {}),
            ("logistic regression", tl.Classifier("maxent", device=options.device), {"l2": 0}),
        ):
            model.fit(documents, labels, trainer=common.trainer(options, f"{name}/{title}", **penalty))
            row[title] = model.predict_proba(documents[:1])[0]["Asia"]
        rows.append(row)
    common.write_table(rows, options.run_dir / "hong-kong.md")


def undergeneration(options: argparse.Namespace) -> None:
    """Logistic regression beside a P(x) that takes the words as independent: P(y | x) is right, P(x | y) not."""
    mentions = torch.tensor([1.0, 1, 1, 0, 1, 0, 0, 0])
    words, in_asia = mentions[:, None].repeat(1, 2), torch.tensor([1] * 4 + [0] * 4)
    model = tl.LogLinear(2, encoder=nn.Linear(2, 2))
    nn.init.zeros_(model.encoder.weight)
    common.trainer(options, "undergeneration", l2=0).fit(model, [(words, in_asia)])
    bayes = tl.NaiveBayes(2, ["bernoulli"] * 2, smoothing=0)
    common.trainer(options, None, tl.Counting()).fit(bayes, [(words, in_asia)])
    inputs = torch.tensor([[1.0, 1], [1, 0], [0, 1], [0, 0]])
    apart = torch.where(inputs > 0, words.mean(0), 1 - words.mean(0)).prod(1)
    joints = {
        "the data": (words[in_asia == 1, None] == inputs).all(2).sum(0),
        "Naive Bayes": bayes.log_joint(inputs, torch.ones(4, dtype=torch.long)).exp(),
        "logistic regression": apart * model(inputs).probs[:, 1],
    }
    names = ["Hong and Kong", "only Hong", "only Kong", "neither"]
    rows = [{"given Asia, in": name} | dict(zip(names, (p / p.sum()).tolist())) for name, p in joints.items()]
    common.write_table(rows, options.run_dir / "undergeneration.md")


class Curves(nn.Module):
    """The encoder of a generalised additive model: a label's score is a sum of one curve for each input column.

    A curve is straight between evenly spaced `knots`, and level beyond them. Its heights there are its weights, so the
    model is still log-linear, in features that say how near the input is to each knot.
    """

    def __init__(self, num_columns: int, num_labels: int, knots: Tensor) -> None:
        super().__init__()
        self.register_buffer("knots", knots)
        self.heights = nn.Parameter(torch.zeros(num_columns, len(knots), num_labels))

    def forward(self, numbers: Tensor) -> Tensor:
        """Return the scores [B,K] of `numbers` [B,F]."""
        distances = numbers.clamp(self.knots[0], self.knots[-1])[..., None] - self.knots
        nearness = (1 - distances.abs() / (self.knots[1] - self.knots[0])).relu()
        return torch.einsum("bfj,fjk->bk", nearness, self.heights)


def additive(options: argparse.Namespace) -> None:
    """Two numbers act independently on the log-odds, one as a wave and one as a bowl, which no line can follow."""
    torch.manual_seed(options.seed)
    numbers = 6 * torch.rand(12_000, 2) - 3
    log_odds = 2 * torch.sin(2 * numbers[:, 0]) + (numbers[:, 1] ** 2 - 3) / 2
    truth = torch.distributions.Categorical(logits=torch.stack([torch.zeros_like(log_odds), log_odds], 1))
    labels, found = truth.sample(), {}
    for name, encoder in (("linear", nn.Linear(2, 2)), ("additive", Curves(2, 2, torch.linspace(-3, 3, 13)))):
        model = tl.LogLinear(2, encoder=encoder).to(options.device)
        common.trainer(options, f"additive/{name}", l2=0.1).fit(model, [(numbers[:2000], labels[:2000])])
        found[name] = model(numbers.to(options.device)).logits.cpu()
    rows = [
        {
            "model": name,
            "accuracy": 100 * (logs.argmax(1) == labels)[2000:].float().mean().item(),
            "loss, nats": f"{nn.functional.nll_loss(logs[2000:], labels[2000:]):.3f}",
        }
        for name, logs in (found | {"the true log-odds": truth.logits}).items()
    ]
    common.write_table(rows, options.run_dir / "additive.md")


def main(arguments: list[str] | None = None) -> None:
    options = common.parser(__doc__, "toy_models").parse_args(arguments)
    options.quick = False  # the whole of it is quick
    for experiment in (president, traffic_lights, hong_kong, undergeneration, additive):
        experiment(options)


if __name__ == "__main__":
    main()
