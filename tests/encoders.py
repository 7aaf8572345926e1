"""Encoders for tests: tiny ones with random weights, and pretrained ones from the Hugging Face hub."""

import functools

import pytest
import torch

transformers = pytest.importorskip("transformers")

DISTILBERT, BERT = "distilbert/distilbert-base-uncased", "google-bert/bert-base-cased"
ROBERTA, XLM_ROBERTA, NER = "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "dslim/bert-base-NER"
T5, GPT2 = "google-t5/t5-small", "distilbert/distilgpt2"

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ada", "love", "##lace", "wr", "##ote", "notes", "."]
NAMES = ["O", "B-PER", "I-PER"]
SENTENCES = [["ada", "lovelace", "wrote", "notes"], ["notes", "\u200b", "lovelace"], ["wrote", "ada."]]
LABELS = [[1, 2, 0, 0], [0, 0, 1], [0, 1]]
LIMIT = 16
NEWS = [
    text.split()
    for text in (
        "Angela Kellerman flew from Reykjavik to New York on Tuesday .",
        "Nobody came .",
        "The United Nations and Siemens AG signed an Anglo-Norwegian accord in Ouagadougou , said Tadeusz Wojcik .",
        "Ada Lovelace",
    )
]


def tiny_tokenizer(**options):
    return transformers.BertTokenizer(vocab={piece: index for index, piece in enumerate(PIECES)}, **options)


def tiny_encoder(kind="bert", auto=transformers.AutoModel, folder="encoder", **options):
    """Make an encoder whose weights are large enough for context to matter, and save it with its tokenizer."""
    sizes = {"vocab_size": len(PIECES), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    inner = {"t5": {"d_ff": 32, "d_kv": 8}, "distilbert": {"hidden_dim": 32}}.get(kind, {"intermediate_size": 32})
    rest = {"max_position_embeddings": LIMIT, "initializer_range": 0.2, "pad_token_id": 0}
    torch.manual_seed(0)
    encoder = auto.from_config(transformers.AutoConfig.for_model(kind, **(sizes | inner | rest | options))).eval()
    encoder.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return encoder


@functools.cache
def _download(name):
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        return str(error).partition("\n")[0]


def hub_tokenizer(name):
    """Return the tokenizer of a hub model, or skip the test if there is no network."""
    if isinstance(tokenizer := _download(name), str):
        pytest.skip(f"needs {name} from the Hugging Face hub: {tokenizer}")
    return tokenizer
