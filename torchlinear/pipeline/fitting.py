"""From examples to trained weights: one pass that encodes the corpus and builds the model, then the Trainer."""

import copy
import json
import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from torchlinear.pipeline import fine_tuning, storing
from torchlinear.pipeline.batches import Batches, shard
from torchlinear.pipeline.choosing import with_label_code
from torchlinear.pipeline.dataset import ChunkStream, Dataset
from torchlinear.pipeline.encodings.base import Encoding, Pass
from torchlinear.pipeline.growth import copy_weights
from torchlinear.pipeline.kinds import kind_of
from torchlinear.pipeline.parts import Parts
from torchlinear.pipeline.tables import allowed_pairs, free_pairs
from torchlinear.runtime.prediction import Prepared, best_labels, label_code, main_scores, prepare, prepare_all, score
from torchlinear.store.description import Json, Tables
from torchlinear.store.options import Options
from torchlinear.text.chunks import Chunk
from torchlinear.text.documents.alignment import split_documents
from torchlinear.text.documents.tokenizer import tokens_of
from torchlinear.text.errors import InputError, naming_data
from torchlinear.text.examples import Example
from torchlinear.text.features import Gazetteer
from torchlinear.text.labels import nested
from torchlinear.text.labels.partial import PartialLabels
from torchlinear.text.lexicon import Lexicon, words_of
from torchlinear.text.streams import Examples
from torchlinear.training.batches import checksum_of
from torchlinear.training.distributed import Ranks
from torchlinear.training.randomness import Randomness
from torchlinear.training.result import Result
from torchlinear.training.scoring import DevScores, TaggedExample
from torchlinear.training.trainer import Trainer

Folder = str | os.PathLike[str]
Scores = dict[str, float]

DEV_DATA = "the dev data"
_EXAMPLES_SHOWN = 5


@dataclass(frozen=True)
class Problem:
    """A model and this process's share of its training data.

    Attributes:
        tokens: those of the whole corpus.
        identity: what a run must have in common with the one that it resumes.
    """

    parts: Parts
    batches: Batches
    tokens: int
    identity: Json
    ranks: Ranks
    cache_dir: Folder | None


def set_up(
    start: Options | Parts, examples: Examples, trainer: Trainer, device: torch.device, cache_dir: Folder | None = None
) -> Problem:
    """Read the examples once. `start` is a new model's options, or a trained model, which is left as it is."""
    earlier, options = (start, start.options) if isinstance(start, Parts) else (None, start)
    stream = ChunkStream(examples, options.tokenizer, choose=earlier is None, whole=options.across_sentences)
    if isinstance(start, Options):
        options = _with_tokenizer(start, stream.tokenizer)
        paired = new_encoding(options).sees_previous_label
        encoding = new_encoding(with_label_code(options, stream, trainer.solver, paired=paired))
    elif kind_of(start.options).grows:
        encoding = copy.deepcopy(start.encoding)
    else:
        raise ValueError(f"a {start.options.kind!r} model cannot be trained further; fit it on all the data at once")
    encoding.to(device)
    ranks = Ranks(device, together=trainer.distributed)
    with closing(Dataset(examples, cache_dir)) as dataset:
        with encoding.passing(Pass("the training data", stream.count, ranks, trainer.progress, cache_dir)):
            _read(stream, encoding, dataset)
        if stream.tokenizer and encoding.code.names == ["O"]:
            raise InputError("there is nothing to train on: the documents have no entity that can be learnt")
        with Randomness(torch.device("cpu")).seeded(trainer.seed):  # A network starts with random weights.
            parts = _build(encoding, dataset, earlier).to(device)
    return _share_out(parts, dataset, trainer, ranks, cache_dir)


def train(problem: Problem, trainer: Trainer, dev: list[Example] | Callable[[], Scores] | None = None) -> Result:
    """Train the problem's model from its present weights. `dev` is examples to score it on, or what scores it."""
    parts, identity = problem.parts, dict(problem.identity)
    if isinstance(dev, list):
        with naming_data(DEV_DATA):
            chunks = prepare_held_out(problem, trainer, dev)
        labels = [example.label for each in chunks for example in each.chunk.examples]
        identity["dev"] = checksum_of(([each.inputs.columns for each in chunks], labels), 0)
        first = Chunk(chunks[0].chunk.examples[:_EXAMPLES_SHOWN], sequences=True) if parts.lexicon.words else None
        dev = partial(_dev_scores, parts, chunks, None if first is None else prepare(parts, first))
    scorer = None if dev is None else lambda model: dev()
    names = parts.code.state_names
    trainer = fine_tuning.fit_to(trainer, parts.model, max(problem.ranks.gather(len(problem.batches))))
    result = trainer.fit(parts.model, problem.batches, score=scorer, label_names=names, metadata=identity)
    # It holds no time or path, so that the same run always writes the same file.
    parts.training = {
        "solver": type(trainer.solver).__name__,
        "l1": trainer.l1,
        "l2": trainer.l2,
        "tokens": problem.tokens,
        "iterations": result.iterations,
        "objective": result.objective if math.isfinite(result.objective) else None,
        "stop_reason": result.stop_reason,
    }
    return result


def prepare_held_out(problem: Problem, trainer: Trainer, examples: list[Example]) -> list[Prepared]:
    """Encode data that the model is to be scored on again and again."""

    def count() -> int:
        return sum(1 for _ in split_documents(examples, problem.parts.options.tokenizer))

    work = Pass(DEV_DATA, count, problem.ranks, trainer.progress, problem.cache_dir)
    with problem.parts.encoding.passing(work):
        return list(prepare_all(problem.parts, examples))


def new_encoding(options: Options) -> Encoding:
    """An encoding that has seen no data. Making it checks the features."""
    return kind_of(options).encoding(options, label_code(options), Lexicon())


def _dev_scores(parts: Parts, chunks: list[Prepared], to_show: Prepared | None) -> DevScores:
    """The scores, with the one that chooses the best weights first."""
    with naming_data(DEV_DATA):
        report = score(parts, chunks, scheme=parts.code.data_scheme)
    scores = {name: value for name, value in main_scores(parts, report).items() if isinstance(value, float)}
    shown = []
    if to_show is not None:
        for example, labels in zip(to_show.chunk.examples, best_labels(parts, to_show)):
            shown.append(TaggedExample(list(map(str, words_of([example.input]))), example.label, labels))
    return DevScores({"f1": scores["f1"], **scores} if "f1" in scores else scores, {"": report}, {"": shown})


def _with_tokenizer(options: Options, tokenizer: str | None) -> Options:
    """A model of raw text names its tokenizer, and its gazetteers match the tokens that this gives."""
    if tokenizer is None:
        return options

    def fitted(source: object) -> object:
        if isinstance(source, list | tuple):
            return list(map(fitted, source))
        return source.also_split(partial(tokens_of, tokenizer=tokenizer)) if isinstance(source, Gazetteer) else source

    return options.replace(
        tokenizer=tokenizer, features=fitted(options.features), gazetteers=fitted(options.gazetteers)
    )


def _read(stream: ChunkStream, encoding: Encoding, dataset: Dataset) -> None:
    options, partial_labels = encoding.options, PartialLabels(encoding.code)
    encoding.look_ahead(stream)
    for chunk in stream:
        with chunk:
            states, allowed = encoding.code.learn(chunk)
            states = partial_labels.add(chunk, states)
            if partial_labels and not kind_of(options).head.takes_partial_labels:
                raise partial_labels.error(f"{options.kind!r} needs a label for every token; 'crf' and 'memm' do not")
            dataset.add(chunk, encoding.observe(chunk), states, allowed)
        if chunk.sequences:
            encoding.lexicon.add(chunk.inputs, states)
    if options.class_weights is not None:
        dataset.weigh_classes(options.class_weights, encoding.code.names)
    dataset.finish()
    encoding.code.finish()
    if (numbers := encoding.code.renumbered) is not None:
        dataset.renumber(numbers)
        encoding.lexicon.renumber(numbers)
    if partial_labels:
        for block, rows in zip(dataset.blocks, partial_labels.allowed(block.labels for block in dataset.blocks)):
            block.allowed = dataset.keep(rows)
    encoding.lexicon.finish()


def _build(encoding: Encoding, dataset: Dataset, earlier: Parts | None) -> Parts:
    kind, free = kind_of(encoding.options), None
    if kind.head.learns_pairs:
        free = free_pairs(encoding, dataset, None if earlier is None else earlier.head.tables.free)
    head = kind.head(encoding.options, Tables(allowed_pairs(encoding, dataset), free))
    encoding.finish(dataset)
    model = head.module(encoding).eval()
    encoding.initialise(model, dataset)
    if earlier is not None:
        copy_weights(earlier.model, model)
    return Parts(encoding, head, model)


def _share_out(parts: Parts, dataset: Dataset, trainer: Trainer, ranks: Ranks, cache_dir: Folder | None) -> Problem:
    identity = {"kind": parts.options.kind, **storing.stored_options(parts.options)}
    if ranks.size > 1 or trainer.run_dir is not None:
        identity["vocabulary"] = storing.vocabulary_checksum(parts)
    if len(set(ranks.gather(json.dumps([identity, dataset.tokens])))) > 1:
        raise ValueError("the ranks have different data or options; give each the whole corpus, and fit shares it out")
    share = shard(dataset.blocks, ranks.rank, ranks.size)
    sizes = ranks.gather(sum(len(block.lengths) for block in share))
    assert trainer.solver is not None
    batches = Batches(
        parts,
        share,
        dataset.origins,
        first=sum(sizes[: ranks.rank]),
        batch_size=trainer.solver.batch_size,
        seed=trainer.seed,
        in_memory=cache_dir is None,
        margins=nested.margins(parts.code, parts.options.margin) if parts.options.margin else None,
    )
    return Problem(parts, batches, dataset.tokens, identity, ranks, cache_dir)
