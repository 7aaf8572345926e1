"""`Classifier`: from texts, rows of columns or feature dicts to labels."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import nn

from torchlinear.pipeline import inspection, kinds, rivals
from torchlinear.pipeline.inspection import Contribution, Explanation
from torchlinear.pipeline.predictor import AUTO, Dev, Predictor
from torchlinear.runtime.classifying import Candidates, Classifying, Label, class_examples
from torchlinear.text.errors import quote
from torchlinear.text.features import FeatureSpec
from torchlinear.text.features.presets import TABLE_PRESETS, table_features
from torchlinear.text.readers.corpus import SCHEMA_KEY, Schema
from torchlinear.text.readers.rows import frame_schema
from torchlinear.text.streams import is_frame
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
        class_weights: how many times the examples of each label count; or "balanced", for the same total for each.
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
        reference: Label = None,
        class_weights: str | Mapping[Label, float] | None = None,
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
        given |= {"reference": reference, "class_weights": class_weights, **settings}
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
        labels: Iterable[Label] | None = None,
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
            inputs: may be a data frame, whose columns hold numbers, categories or text, and may have missing values.
            labels: strings, whole numbers or bools.
            dev: may also be `(inputs, labels, candidates)`. The weights with the best accuracy are kept.
            candidates: for each example, the labels among which it chooses. Not given: all.
        """
        own = self if warm_start and self._parts is not None else self._for_data(inputs, labels)
        own._fit(
            own._examples(inputs, labels, weights=weights, allowed=candidates), trainer, dev, warm_start, cache_dir
        )
        self._parts, self.result, self.metadata = own._parts, own.result, own.metadata
        return self

    def explain(self, example: Any, *, candidates: Iterable[Label] | None = None, why_not: Label = None) -> Explanation:
        """The predicted label of one example, its probability, and the features that make up its score.

        With `why_not`, it is that label, and each feature's weight is that for it less that for the predicted one.
        """
        [read] = class_examples(
            self.metadata, [example], labelled=False, allowed=None if candidates is None else [candidates]
        )
        [row] = self.predict_proba([read])
        best, labels = max(row, key=row.__getitem__), {str(label): label for label in row}
        if why_not is None:
            return Explanation(best, row[best], self._terms(read.input, best))
        if (label := labels.get(str(why_not))) is None:
            raise ValueError(f"{quote(why_not)} is not among the labels to choose from, {quote(list(row))}")
        return Explanation(
            label, row[label], rivals.less(self._terms(read.input, label), self._terms(read.input, best))
        )

    def _terms(self, example: Any, label: Label) -> list[Contribution]:
        if (function := self.options.joint_features) is not None:
            return inspection.contributions(self.parts, function(example, label), [0])[0]
        return inspection.contributions(self.parts, example, [self.labels.index(label)])[0]

    def _for_data(self, inputs: Iterable[Any], labels: Iterable[Any] | None) -> Self:
        """A data frame brings its columns, and the features that suit them. Those of earlier training are forgotten."""
        own, features = copy.copy(self), self._options.features
        if self._parts is not None and Schema.from_metadata(self.metadata) is not None:
            own.metadata = {key: value for key, value in self.metadata.items() if key != SCHEMA_KEY}
        if is_frame(inputs):
            if SCHEMA_KEY in own.metadata and Schema.from_metadata(own.metadata) is None:
                raise ValueError(f"a table's columns are kept in metadata[{SCHEMA_KEY!r}]; give your own another key")
            schema = frame_schema(inputs, labels)
            own.metadata = own.metadata | {SCHEMA_KEY: schema.to_dict()}
            if features in TABLE_PRESETS and not schema.takes_text and self._options.joint_features is None:
                own._options = self._options.replace(features=table_features(schema, features))
        return own
