"""Call the kernels that only torch's side uses, in float32 and on small input, so that they are compiled and cached."""

import warnings

import torch

from torchlinear.models.crf import CRF
from torchlinear.models.memm import MEMM
from torchlinear.pipeline.classifier import Classifier
from torchlinear.pipeline.tagger import Tagger
from torchlinear.text.datasets.loading import load
from torchlinear.training.trainer import Trainer


def warm_layers() -> None:
    """The losses and questions of `CRF`, `MEMM` and `Softmax` that prediction does not ask."""
    for batch, length in (1, 2), (256, 8):
        scores, labels = torch.zeros(batch, length, 9, requires_grad=True), torch.zeros(batch, length, dtype=torch.long)
        crf = CRF(9)
        crf(scores).sample()
        torch.autograd.backward(
            [
                crf.loss(scores, labels, class_weights=torch.ones(9)),
                crf.loss(scores, torch.ones_like(scores, dtype=torch.bool)),
                crf(scores).entropy().sum(),
                MEMM(9).loss(scores, labels),
            ]
        )


def warm_training() -> None:
    """Training `Tagger` and `Classifier` on features, with the default solver."""
    data = load("sample")
    texts, labels = [" ".join(words) for words in data.inputs], [tags[0] for tags in data.labels]
    with warnings.catch_warnings(action="ignore"):
        for l1 in None, 0.1:
            trainer = Trainer(l1=l1, max_iter=3, run_dir=None, progress=False)
            Tagger().fit(data.inputs, data.labels, trainer=trainer)
            Classifier().fit(texts, labels, trainer=trainer)
