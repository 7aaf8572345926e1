"""Work that the tests run on a card and on the simulated device."""

from pathlib import Path

import torch

import torchlinear as tl

ROOT = Path(__file__).parents[3]
SENTENCES = [text.split() for text in ["Ana saw Rome", "Rome is old", "we met Ana Silva", "hello"]]
LABELS = [text.split() for text in ["B-PER O B-LOC", "B-LOC O O", "O O B-PER I-PER", "O"]]


def problem(num_labels, device, dtype=torch.float32, batch=8, length=40, kind=tl.CRF):
    """A model and a batch with holes. Values are sixteenths, so every precision settles ties in the same way."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return (torch.randn(shape, generator=generator) * 16).round() / 16

    model = kind(num_labels)
    model.transitions.weight.detach().copy_(draw(num_labels + 1, num_labels + 1))
    scores = draw(batch, length, num_labels).to(device, dtype).requires_grad_()
    labels = torch.randint(num_labels, (batch, length), generator=generator)
    return model.to(device), scores, labels.to(device), (draw(batch, length) > -1).to(device)


def on_meta(kind=tl.CRF, constrained=True, dtype=torch.float32, num_labels=5, **options):
    allowed = torch.ones(num_labels + 1, num_labels + 1, dtype=torch.bool)
    allowed[0, 1] = allowed[1, -1] = False
    model = kind(num_labels, constraints=allowed if constrained else None, **options).to("meta", dtype)
    for module in model.modules():
        if hasattr(module, "_placed"):  # beside real weights these are on the device; beside meta ones, on the CPU
            module._placed = tuple(table.to("meta") for table in module._placed)
    return model


def step(model, scores, labels, mask, reduction="mean"):
    """The loss, its two gradients and the best labels."""
    loss = model.loss(scores, labels, mask, reduction=reduction)
    return loss.detach(), *torch.autograd.grad(loss, (scores, model.transitions.weight)), model.decode(scores, mask)


def _trained(value):
    value.backward(torch.ones_like(value))


QUESTIONS = {
    "loss": lambda model, scores, labels, mask: _trained(model.loss(scores, labels, mask)),
    "decode": lambda model, scores, labels, mask: model.decode(scores, mask),
    "marginals": lambda model, scores, labels, mask: _trained(model(scores, mask).marginals().square()),
    "log marginals": lambda model, scores, labels, mask: _trained(model(scores, mask).log_marginals().exp()),
    "entropy": lambda model, scores, labels, mask: _trained(model(scores, mask).entropy()),
    "KL": lambda model, scores, labels, mask: _trained(model(scores, mask).kl(model(2 * scores, mask))),
    "top 5": lambda model, scores, labels, mask: _trained(model(scores, mask).topk(5)[1]),
    "5 samples": lambda model, scores, labels, mask: model(scores, mask).sample(5),
    "partial labels": lambda model, scores, labels, mask: _trained(
        model.loss(scores, labels[..., None] <= torch.arange(model.num_labels, device=labels.device), mask)
    ),
}
"""What can be asked of a model, each with its backward pass if it has one."""


def train_tagger(device, kind="crf", iterations=12, l1=0.0, **options):
    tagger = tl.Tagger(kind, device=device, **options)
    trainer = tl.Trainer(tl.LBFGS(memory=2), l1=l1, l2=0.01, max_iter=iterations, run_dir="run")
    return tagger.fit(SENTENCES, LABELS, trainer=trainer)
