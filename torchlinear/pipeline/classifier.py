"""`Classifier`: from texts, rows of columns or feature dicts to labels."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import nn

from torchlinear.pipeline import inspection, kinds
from torchlinear.pipeline.inspection import Explanation
from torchlinear.pipeline.predictor import AUTO, Dev, Predictor
from torchlinear.runtime.classifying import Candidates, Classifying
from torchlinear.text.features import FeatureSpec
from torchlinear.text.streams import Examples
from torchlinear.training.trainer import Trainer

__all__ = ["Classifier"]


class Classifier(Predictor, Classifying):
    """Gives each example one label. An example is a text, a tuple of columns, or a dict or list of features.

    Once trained it can be pickled, and shared by threads. An option left at None takes the default of the kind.

    Args:
        kind: "maxent" (multinomial logistic regression) or "naive_bayes".
        features: a preset's name, a function of an example, or anything else that `text.features` offers.
        pairs: "all" gives a weight to every attribute with every label, "seen" to the pairs in the training data.
        min_count: leave out attributes that come fewer times than this in training.
        hash_size: keep no vocabulary, and hash attributes to this many numbers.
        reference: a label whose score is fixed at 0, so that other weights are log-odds against it.
        joint_features: instead of `features`, a function of an example and a candidate label that returns a dict or
            list of features. Each has one weight, whatever the label.
        encoder: a pretrained transformer, by its name on the Hugging Face hub or its folder; "bilstm"; or a module of
            your own. It is trained with the head, and has no named features beside it unless `features` is given.
        freeze: do not train the transformer, but compute its vectors once and use them beside the features.
        vectors: static word vectors to use beside the features: a word2vec, GloVe or fastText text file, or the name
            of a pretrained model, for its input embeddings.
        device: where the model trains and predicts.
        metadata: a JSON object to save with the model.
        **settings: options that only one kind has; docs/classifier.md lists them.
    """

    KINDS = tuple(kinds.CLASSIFIERS)
    _task = "classifier"

    def __init__(
        self,
        kind: str = "maxent",
        *,
        features: FeatureSpec = AUTO,
        pairs: str | None = None,
        min_count: int | None = None,
        hash_size: int | None = None,
        reference: str | None = None,
        joint_features: Callable[[Any, str], Any] | None = None,
        encoder: str | os.PathLike[str] | nn.Module | None = None,
        freeze: bool = False,
        vectors: str | os.PathLike[str] | None = None,
        device: torch.device | str = "cpu",
        metadata: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        given: dict[str, object] = {
            "features": features,
            "pairs": pairs,
            "min_count": min_count,
            "hash_size": hash_size,
        }
        given |= {"encoder": encoder, "freeze": freeze, "vectors": vectors}
        given |= {"reference": reference, **settings}
        if joint_features is not None and kind == "maxent":
            if not callable(joint_features):
                raise TypeError(f"joint_features must be a function of an example and a label, got {joint_features!r}")
            if odd := [name for name in ("features", "pairs", "reference") if given[name] not in (None, "auto")]:
                raise ValueError(
                    f"joint_features name every weight themselves, so {odd[0]} does not apply; leave it out"
                )
        super().__init__(kind, {**given, "joint_features": joint_features}, device, metadata)

    def fit(
        self,
        inputs: Iterable[Any],
        labels: Iterable[str] | None = None,
        *,
        trainer: Trainer | None = None,
        dev: Dev | None = None,
        weights: Iterable[float] | None = None,
        candidates: Candidates | None = None,
        warm_start: bool = False,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Train on the examples. The arguments are those of `Tagger.fit`, and:

        Args:
            dev: may also be `(inputs, labels, candidates)`. The weights with the best accuracy are kept.
            candidates: for each example, the labels among which it chooses. Not given: all.
        """
        examples = Examples(inputs, labels, sequences=False, weights=weights, allowed=candidates)
        return self._fit(examples, trainer, dev, warm_start, cache_dir)

    def explain(self, example: Any, *, candidates: Iterable[str] | None = None) -> Explanation:
        """The predicted label of one example, its probability, and the features that make up its score."""
        [[(label, probability)]] = self.predict_nbest(
            [example], 1, candidates=None if candidates is None else [candidates]
        )
        if (function := self.options.joint_features) is not None:
            [terms] = inspection.contributions(self.parts, function(example, label), [0])
        else:
            [terms] = inspection.contributions(self.parts, example, [self.labels.index(label)])
        return Explanation(label, probability, terms)
