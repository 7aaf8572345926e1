"""Getting a pretrained encoder and its tokenizer by name, and storing all but their weights as JSON.

This module needs the `huggingface` extra, so import it only when an encoder is asked for.
"""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

try:
    import tokenizers
    import transformers
    from transformers.initialization import no_init_weights
except ImportError as error:
    raise ImportError(
        "a pretrained encoder needs transformers 5, from torchlinear's `huggingface` extra: "
        "pip install 'torchlinear[huggingface]'"
    ) from error

from transformers.models.auto import modeling_auto

from torchlinear.networks.pieces import WordSplitter

# Only these are built from a stored description: other kinds of model may download their parts.
_TEXT_MODELS = {
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
# Settings whose names end so can name code to fetch and run, or a folder of the machine that saved them.
_NOT_STORED = ("auto_map", "_implementation", "_implementation_internal", "fusion_config", "name_or_path")


def encoder_class(config: transformers.PreTrainedConfig) -> type[transformers.AutoModel]:
    """Return the auto class that builds this model with no head and, for T5 and its relatives, with no decoder."""
    alone = config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES
    return transformers.AutoModelForTextEncoding if alone else transformers.AutoModel  # type: ignore[no-any-return]


def read_config(
    name: str | os.PathLike[str], role: str = "encoder", **options: object
) -> transformers.PreTrainedConfig:
    """Return the configuration of the hub model or folder `name`, or say in one line why there is none."""
    try:
        return transformers.AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        if Path(name).is_dir() and not (Path(name) / "config.json").exists():
            cause = "the folder has no config.json; give one that save_pretrained wrote"
        elif isinstance(error, OSError) and not Path(name).is_dir():
            local = "folder" if role == "encoder" else "file or folder"
            cause = (
                f"it is no {local}, and the Hugging Face hub did not give it; check the name (such as "
                "distilbert/distilbert-base-uncased) and the network, and run `hf auth login` if it is private"
            )
        else:
            cause = _first_line(error)
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot load the {role} {os.fspath(name)!r}: {cause}") from error


def checked_config(name: str | os.PathLike[str], role: str = "encoder") -> transformers.PreTrainedConfig:
    """Return the configuration of a model that `load` can use. `role` is what an error calls the model."""
    config = read_config(name, role, trust_remote_code=False)
    _check_kind(config.model_type)
    if config.is_encoder_decoder and encoder_class(config) is transformers.AutoModel:
        raise ValueError(f"{config.model_type} has no encoder that loads alone; use a model such as BERT or T5")
    return config


def load(name: str | os.PathLike[str]) -> tuple[transformers.PreTrainedModel, WordSplitter]:
    """Return the float32 encoder, in eval mode, and the splitter of a hub model or folder. None of its code is run."""
    config = checked_config(name)
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what transformers makes up when files are missing
            raise OSError("it has no tokenizer; save that in the same folder, with tokenizer.save_pretrained")
        with _without_load_report(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for weights that it lacks, so that loading always gives the same
            encoder, report = encoder_class(config).from_pretrained(
                name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise OSError(f"cannot load the encoder {os.fspath(name)!r}: {_first_line(error)}") from error
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
        warnings.warn(
            f"{os.fspath(name)} lacks {len(missing)} weights, such as {missing[0]}; they are random", stacklevel=2
        )
    splitter = WordSplitter.of(tokenizer)
    _check_pieces(encoder, splitter)
    return encoder, splitter


def describe(encoder: transformers.PreTrainedModel, splitter: WordSplitter) -> str:
    """Return JSON from which `rebuild` makes the same encoder, but for its weights, and the same splitter."""
    description = {
        "config": json.loads(encoder.config.to_json_string(use_diff=False), object_hook=_plain_settings),
        "tokenizer": splitter.tokenizer.to_str(),
        "split_special_tokens": splitter.tokenizer.encode_special_tokens,
        "unknown_id": splitter.unknown_id,
        "padding_id": splitter.padding_id,
    }
    return json.dumps(description, ensure_ascii=False)


def rebuild(description: str, most_layers: int = 1000) -> tuple[transformers.PreTrainedModel, WordSplitter]:
    """Undo `describe`, with no network. The encoder's weights are uninitialised: load its state dict next."""
    try:
        stored = json.loads(description, object_hook=_plain_settings)
        _check_kind(stored["config"]["model_type"])
        config = transformers.AutoConfig.for_model(**stored["config"])
        if (depth := config.get_text_config().num_hidden_layers) > most_layers:
            raise ValueError(f"it describes {depth:,} layers, more than it holds")
        with no_init_weights():
            encoder = encoder_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)
        tokenizer = tokenizers.Tokenizer.from_str(stored["tokenizer"])
        tokenizer.encode_special_tokens = stored["split_special_tokens"]
        splitter = WordSplitter(tokenizer, int(stored["unknown_id"]), int(stored["padding_id"]))
        _check_pieces(encoder, splitter)
    except Exception as error:  # tokenizers raises nothing narrower
        raise ValueError(f"the stored encoder cannot be rebuilt: {_first_line(error)}") from error
    encoder.tie_weights()
    return encoder.eval(), splitter


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list the weights of the pretraining head, which an encoder is meant to leave behind."""
    logger = logging.getLogger("transformers.modeling_utils")

    def is_shown(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage() or "MISMATCH" in record.getMessage()

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _check_pieces(encoder: transformers.PreTrainedModel, splitter: WordSplitter) -> None:
    pieces, rows = (
        splitter.tokenizer.get_vocab_size(with_added_tokens=False),
        len(encoder.get_input_embeddings().weight),
    )
    if pieces > rows:
        raise ValueError(f"the tokenizer has {pieces:,} pieces and the encoder {rows:,}; they are not of one model")


def _check_kind(model_type: str) -> None:
    if model_type not in _TEXT_MODELS:
        raise ValueError(
            f"{model_type!r} is not a text encoder that transformers {transformers.__version__} knows; "
            "use a model such as BERT, or upgrade transformers"
        )


def _plain_settings(settings: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if not key.endswith(_NOT_STORED)}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
