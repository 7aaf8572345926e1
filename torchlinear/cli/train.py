"""`torchlinear train`: its options. `session` does the work."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from torchlinear.cli import options
from torchlinear.cli.options import READING, option, split_columns

MODEL, FEATURES, TRAINING, RUNNING = "Model", "Features", "Training", "Running"

_KINDS = (
    "For sentences: crf (the default), memm, maxent, mccallum, ratnaparkhi, cmm, cmm+, hmm, token-hmm, feature-hmm, "
    "non-markov, bidirectional. For examples: maxent (the default), naive-bayes."
)
_PRESETS = "For sentences: auto, word, chunking, ratnaparkhi, toutanova, lines, lines+. For texts: unigrams, bigrams."
_SOLVERS = "lbfgs, gis, sgd, adam, adagrad, l2sgd, perceptron, pa, arow or counting. Default: the model's own."


def train(
    source: Annotated[
        str,
        typer.Argument(
            metavar="TRAIN", help="A file, a brat folder, or a corpus by name such as conll2000.", show_default=False
        ),
    ],
    output: Annotated[Path | None, option("-o", "--output", metavar="MODEL", help="The model file to write.")] = None,
    dev: Annotated[
        str | None, option("--dev", metavar="FILE", help="Data to score while training; the best weights are kept.")
    ] = None,
    as_json: options.Json = False,
    device: options.Device = "cpu",
    kind: Annotated[str | None, option("--model", panel=MODEL, metavar="KIND", help=_KINDS)] = None,
    encoder: Annotated[
        str | None,
        option(
            "--encoder",
            panel=MODEL,
            metavar="NAME",
            help="A transformer to fine-tune, by its name on the Hugging Face hub or its folder; or bilstm.",
        ),
    ] = None,
    freeze: Annotated[
        bool, option("--freeze", panel=MODEL, help="Do not fine-tune: use the encoder's vectors beside the features.")
    ] = False,
    vectors: Annotated[
        str | None,
        option(
            "--vectors",
            panel=MODEL,
            metavar="FILE|NAME",
            help="Static word vectors: a word2vec, GloVe or fastText text file, or a transformer's input embeddings.",
        ),
    ] = None,
    order: Annotated[
        int | None, option("--order", panel=MODEL, metavar="1|2", help="How many previous labels the model sees.")
    ] = None,
    boundaries: Annotated[
        bool | None,
        option("--boundaries/--no-boundaries", panel=MODEL, help="Whether first and last labels have weights."),
    ] = None,
    scheme: Annotated[
        str | None,
        option(
            "--scheme",
            panel=MODEL,
            metavar="NAME",
            help="Train in bio, bioes, iob1 or another. Files stay in their own scheme.",
        ),
    ] = None,
    constraints: Annotated[
        bool | None, option("--constraints/--no-constraints", panel=MODEL, help="Forbid illegal pairs of span labels.")
    ] = None,
    tag_dictionary: Annotated[
        int | None,
        option("--tag-dictionary", panel=MODEL, metavar="N", help="Words seen N times keep to their labels; 0 is off."),
    ] = None,
    beam: Annotated[int | None, option("--beam", panel=MODEL, metavar="N", help="Decode with this beam width.")] = None,
    class_weights: Annotated[
        str | None,
        option(
            "--class-weights", panel=MODEL, metavar="W", help="For a classifier: balanced, or such as spam=5,ham=1."
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        option("--set", panel=MODEL, metavar="NAME=VALUE", help="An option of one kind, such as smoothing=0.5."),
    ] = None,
    continue_from: Annotated[
        Path | None,
        option(
            "--continue-from", panel=MODEL, metavar="MODEL", help="Train this model further, on data that may be new."
        ),
    ] = None,
    preset: Annotated[str | None, option("--features", panel=FEATURES, metavar="PRESET", help=_PRESETS)] = None,
    template: Annotated[
        Path | None, option("--template", panel=FEATURES, metavar="FILE", help="A CRF++ or Wapiti template.")
    ] = None,
    gazetteers: Annotated[
        list[str] | None,
        option(
            "--gazetteer",
            panel=FEATURES,
            metavar="FILE",
            help="A list with a name on each line, or first-names, countries or nationalities. May be repeated.",
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        option(
            "--tokenizer",
            panel=FEATURES,
            metavar="NAME",
            help="For raw text: words, compounds, paragraphs, compound-paragraphs, whitespace or characters.",
        ),
    ] = None,
    min_count: Annotated[
        int | None, option("--min-count", panel=FEATURES, metavar="N", help="Drop attributes seen fewer times.")
    ] = None,
    pairs: Annotated[
        str | None,
        option(
            "--pairs", panel=FEATURES, metavar="seen|all", help="Which attribute-label and label pairs have weights."
        ),
    ] = None,
    hash_size: Annotated[
        int | None, option("--hash-size", panel=FEATURES, metavar="N", help="Hash attributes, and keep no vocabulary.")
    ] = None,
    solver: Annotated[str | None, option("--solver", panel=TRAINING, metavar="NAME", help=_SOLVERS)] = None,
    l1: Annotated[
        str | None, option("--l1", panel=TRAINING, metavar="X[,X]", help="CRFsuite's c1. Several are searched.")
    ] = None,
    l2: Annotated[
        str | None, option("--l2", panel=TRAINING, metavar="X[,X]", help="CRFsuite's c2. Several are searched.")
    ] = None,
    folds: Annotated[
        int | None, option("--folds", panel=TRAINING, metavar="N", help="Cross-validate; -o may then be left out.")
    ] = None,
    metric: Annotated[
        str | None,
        option(
            "--metric", panel=TRAINING, metavar="NAME", help="What a search raises, such as macro_f1 or recall:spam."
        ),
    ] = None,
    doubts: Annotated[
        int | None,
        option("--doubts", panel=TRAINING, metavar="N", min=1, help="List the N labels most likely to be wrong."),
    ] = None,
    max_iter: Annotated[
        int | None, option("--max-iter", panel=TRAINING, metavar="N", help="The most iterations, or epochs.")
    ] = None,
    patience: Annotated[
        int | None, option("--patience", panel=TRAINING, metavar="N", help="Stop after N dev scores without a gain.")
    ] = None,
    tolerance: Annotated[
        float | None, option("--tolerance", panel=TRAINING, metavar="X", help="When lbfgs or gis has converged.")
    ] = None,
    learning_rate: Annotated[
        float | None,
        option("--learning-rate", panel=TRAINING, metavar="X", help="For a network, sgd, adam and adagrad."),
    ] = None,
    batch_size: Annotated[
        int | None, option("--batch-size", panel=TRAINING, metavar="N", help="For a network, sgd, adam and adagrad.")
    ] = None,
    seed: Annotated[int, option("--seed", panel=TRAINING, metavar="N", help="Seeds shuffling. Default: 0.")] = 0,
    run_dir: Annotated[
        Path | None,
        option("--run-dir", panel=RUNNING, metavar="DIR", help="For logs and checkpoints. Default: new, under runs/."),
    ] = None,
    no_run_dir: Annotated[bool, option("--no-run-dir", panel=RUNNING, help="Keep no logs or checkpoints.")] = False,
    resume: Annotated[
        bool, option("--resume", panel=RUNNING, help="Continue the run in --run-dir, or the last one for this output.")
    ] = False,
    checkpoint_every: Annotated[
        float, option("--checkpoint-every", panel=RUNNING, metavar="SECONDS", help="Default: 60.")
    ] = 60.0,
    cache_dir: Annotated[
        Path | None,
        option("--cache-dir", panel=RUNNING, metavar="DIR", help="Keep the encoded corpus and frozen vectors here."),
    ] = None,
    format: options.Format = None,
    encoding: options.Encoding = None,
    word_column: options.WordColumn = None,
    label_column: options.LabelColumn = None,
    sentence_column: options.SentenceColumn = None,
    feature_columns: options.FeatureColumns = None,
    text_columns: Annotated[
        str | None, option("--text-columns", panel=READING, metavar="C,C", help="Columns of a table to read as text.")
    ] = None,
    categorical_columns: Annotated[
        str | None,
        option("--categorical-columns", panel=READING, metavar="C,C", help="Columns of a table to read as categories."),
    ] = None,
    header: options.Header = None,
    decimal: options.Decimal = None,
) -> int:
    """Train a tagger on sentences or documents, or a classifier on examples."""
    if output is None and folds is None and doubts is None:
        raise typer.BadParameter("name the model file to write.", param_hint="'-o' / '--output'")
    if no_run_dir and (run_dir is not None or resume):
        raise typer.BadParameter("it cannot go with --run-dir or --resume.", param_hint="'--no-run-dir'")

    from torchlinear.cli import building, session

    if not sys.stderr.isatty():  # The bars of transformers would fill a log.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    steps: dict[str, Any] = {"learning_rate": learning_rate, "batch_size": batch_size}
    # With no --solver, these two change the one that a network has by default.
    own = solver is None and (continue_from is not None or (encoder is not None and not freeze))
    job = session.Job(
        source=source,
        dev=dev,
        output=output,
        device=device,
        as_json=as_json,
        reading={
            "format": format,
            "encoding": encoding,
            "word_column": word_column,
            "label_column": label_column,
            "sentence_column": sentence_column,
            "feature_columns": split_columns(feature_columns),
            "text_columns": split_columns(text_columns) or (),
            "categorical_columns": split_columns(categorical_columns) or (),
            "header": header,
            "decimal": decimal,
        },
        model=building.ModelChoice(
            kind=kind,
            preset=preset,
            template=template,
            gazetteers=gazetteers or [],
            options={
                "encoder": encoder,
                "freeze": freeze or None,
                "vectors": vectors,
                "order": order,
                "boundaries": boundaries,
                "scheme": scheme and scheme.lower(),
                "constraints": constraints,
                "tag_dictionary": tag_dictionary,
                "beam": beam,
                "class_weights": building.parse_class_weights(class_weights),
                "tokenizer": tokenizer,
                "min_count": min_count,
                "pairs": pairs,
                "hash_size": hash_size,
                **building.parse_settings(settings or []),
            },
        ),
        continue_from=continue_from,
        solver=building.make_solver(solver, tolerance=tolerance, **({} if own else steps)),
        l1=building.parse_strengths("--l1", l1),
        l2=building.parse_strengths("--l2", l2),
        folds=folds,
        metric=metric,
        doubts=doubts,
        training={"max_iter": max_iter, "seed": seed, "resume": resume, "checkpoint_every": checkpoint_every}
        | (steps if own else {}),
        patience=patience,
        run_dir=run_dir,
        logged=not no_run_dir,
        cache_dir=cache_dir,
    )
    return session.run(job)
