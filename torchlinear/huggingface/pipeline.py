"""`transformers.pipeline("token-classification")` for the CRF head.

transformers' own pipeline labels each piece by its softmax and cuts off a long text. This one splits the text into
words, decodes them as one chain, and answers in the same form. Other models still get transformers' own.
"""

import itertools
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from transformers.pipelines import PIPELINE_REGISTRY
from transformers.pipelines.token_classification import AggregationStrategy, TokenClassificationPipeline

from torchlinear.huggingface.config import CRFConfig
from torchlinear.huggingface.words import encode_words
from torchlinear.inference.chain import Chain
from torchlinear.inference.entities import find_entities
from torchlinear.text.documents.tokenizer import split
from torchlinear.text.labels.posterior import Entity
from torchlinear.text.schemes import split_label


class CRFPipeline(TokenClassificationPipeline):  # type: ignore[misc]
    """Labels words, or with any `aggregation_strategy` finds entities, with their offsets and exact probabilities."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if "model" in options and not isinstance(options["model"].config, CRFConfig):
            return TokenClassificationPipeline(*arguments, **options)
        return super().__new__(cls)

    def preprocess(
        self, sentence: str | list[str], is_split_into_words: bool = False, delimiter: str = " ", **_: Any
    ) -> Iterator[dict[str, Any]]:
        """Yield the model's inputs for one text, with the place of each word in it."""
        if isinstance(sentence, str) == is_split_into_words:
            raise ValueError("give a string, or a list of words with is_split_into_words=True")
        if isinstance(sentence, str):
            text, parts = sentence, list(split(sentence))
            words = [word for part in parts for word in part.words]
            places = [place for part in parts for place in part.offsets]
        else:
            text, words = delimiter.join(sentence), sentence
            starts = itertools.accumulate((len(word) + len(delimiter) for word in words), initial=0)
            places = [(start, start + len(word)) for start, word in zip(starts, words)]
        inputs = encode_words(self.tokenizer, [words])
        yield {**inputs, "text": text, "places": places, "is_last": True}

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        kept = {key: inputs.pop(key) for key in ("text", "places", "is_last")}
        return {**kept, "word_starts": inputs["word_starts"], "scores": self.model(**inputs).scores}

    @torch.no_grad()
    def postprocess(
        self,
        outputs: list[dict[str, Any]],
        aggregation_strategy: AggregationStrategy = AggregationStrategy.NONE,
        ignore_labels: Collection[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Decode one text's scores."""
        [output] = outputs
        text, places, pieces = output["text"], output["places"], output["word_starts"][0].nonzero()[:, 0]
        chain = self.model.crf(output["scores"][:, pieces].to(self.device))
        names, best = self.model.label_names, chain.viterbi()[0]
        probabilities = chain.marginals()[0].gather(1, best[:, None])[:, 0].tolist()
        found = [Entity(word, word + 1, names[label], probabilities[word]) for word, label in enumerate(best.tolist())]
        by_word = aggregation_strategy == AggregationStrategy.NONE
        results = []
        for entity in found if by_word else _groups(found, chain, names):
            if entity.type not in (["O"] if ignore_labels is None else ignore_labels):
                start, end = places[entity.start][0], places[entity.end - 1][1]
                kind = {"entity": entity.type, "index": int(pieces[entity.start])}
                where = {"score": entity.probability, "word": text[start:end], "start": start, "end": end}
                results.append((kind if by_word else {"entity_group": entity.type}) | where)
        return results


def _groups(words: list[Entity], chain: Chain, names: Sequence[str]) -> list[Entity]:
    """Return the entities, and each run of other words that share a label, with their mean probability."""
    has_spans = all(split_label(name) for name in names)
    groups = find_entities(chain, names)[0] if has_spans else []
    for label, same in itertools.groupby(words, lambda word: word.type):
        if label == "O" or not has_spans:
            run = list(same)
            groups.append(Entity(run[0].start, run[-1].end, label, statistics.fmean(word.probability for word in run)))
    return sorted(groups)


def register_pipeline() -> None:
    """Make `transformers.pipeline` choose `CRFPipeline` for a model with the CRF head."""
    PIPELINE_REGISTRY.supported_tasks["token-classification"]["impl"] = CRFPipeline
