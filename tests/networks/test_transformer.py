import json
import pickle
import shutil

import pytest
import torch
from torch.testing import assert_close

from tests.encoders import LIMIT, NEWS, ROBERTA, SENTENCES, hub_tokenizer, tiny_encoder, transformers
from torchlinear.networks import pretrained, windows
from torchlinear.networks.pieces import WordSplitter
from torchlinear.networks.transformer import TransformerVectors


def batch_of(splitter, sequences):
    return splitter.split(sequences).collate(range(len(sequences)), splitter.padding_id)


def test_vectors_are_the_chosen_layers_at_first_pieces_or_their_mean_over_a_text():
    encoder = tiny_encoder(num_hidden_layers=3)
    loaded, splitter = pretrained.load("encoder")
    module, batch = TransformerVectors(loaded, layers=(1, -1)), batch_of(splitter, SENTENCES)
    states = encoder(torch.tensor([[2, 8, 9, 5, 11, 3]]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[1][0], states[3][0]], 1)
    assert module.width == 32
    assert_close(module(batch)[batch.offsets[2] :], expected[[1, 3]])
    assert_close(module.texts(batch)[2], expected.mean(0))
    with pytest.raises(ValueError, match="0 to 3"):
        TransformerVectors(loaded, layers=(4,))


@pytest.mark.parametrize("window", [4, 5, 16, 64])
def test_each_piece_comes_from_a_window_of_its_own_sequence_with_context_on_both_sides(window):
    seen = []

    def encoder(input_ids, attention_mask, return_dict):
        """A piece's state is itself, and the second and the last but one of its window."""
        seen.extend(ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask))
        parts = input_ids, input_ids[:, 1:2].expand_as(input_ids), input_ids[:, -2:-1].expand_as(input_ids)
        return transformers.modeling_outputs.BaseModelOutput(torch.stack(parts, 2))

    lengths = [0, 1, window, window + 1, 2 * window - 1, 333]
    ids = torch.arange(333) + 1000 * torch.arange(len(lengths))[:, None]
    mask = torch.arange(333) < torch.tensor(lengths)[:, None]
    states = windows.encode(encoder, window, {"input_ids": ids, "attention_mask": mask}).last
    assert states[..., 0][mask].equal(ids[mask])
    for pieces in filter(None, seen):
        first = pieces[0] // 1000 * 1000
        assert len(pieces) <= window and (pieces[0], pieces[-1]) == (first, first + lengths[first // 1000] - 1)
        assert pieces[1:-1] == list(range(pieces[1], pieces[-2] + 1)) if len(pieces) > 2 else pieces == [1000]
    own, left, right = states[-1, window:-window].T
    assert min((own - left).min(), (right - own).min()) >= (window - 2) // 8


@pytest.mark.parametrize("kind", ["bert", "roberta", "t5", "mobilebert"])
def test_5000_words_get_vectors_that_no_other_sequence_changes_and_every_weight_gets_a_gradient(kind):
    tiny_encoder(kind, max_position_embeddings=64)
    encoder, splitter = pretrained.load("encoder")
    module, sequences = (
        TransformerVectors(encoder).double(),
        [SENTENCES[0], SENTENCES[0] * 1250, [], ["ada." * 200, "notes"]],
    )
    vectors = module(batch_of(splitter, sequences))
    assert vectors.shape == (5006, 16)
    with torch.no_grad():
        assert_close(vectors, torch.cat([module(batch_of(splitter, [words])) for words in sequences]))
    vectors.square().sum().backward()
    assert [name for name, weights in module.named_parameters() if weights.grad is None] == []


def test_a_window_that_the_encoder_cannot_take_is_refused():
    with pytest.raises(ValueError, match=f"at most the encoder's {LIMIT}, not 17"):
        TransformerVectors(tiny_encoder(), window=17)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "t5", "modernbert"])
def test_a_description_and_a_state_dict_give_the_same_vectors_with_no_files(kind, tmp_path):
    tiny_encoder(kind, folder=tmp_path / "encoder")
    encoder, splitter = pretrained.load(tmp_path / "encoder")
    description = pretrained.describe(encoder, splitter)
    shutil.rmtree("encoder")
    assert str(tmp_path) not in description
    rebuilt, other = pretrained.rebuild(description)
    rebuilt.load_state_dict(encoder.state_dict())
    assert len(list(rebuilt.parameters())) == len(list(encoder.parameters()))
    expected = TransformerVectors(encoder)(batch_of(splitter, SENTENCES))
    assert_close(TransformerVectors(rebuilt)(batch_of(pickle.loads(pickle.dumps(other)), SENTENCES)), expected)


def test_a_stored_byte_level_tokenizer_gives_the_same_pieces():
    tokenizer = hub_tokenizer(ROBERTA)
    splitter = WordSplitter.of(tokenizer)
    _, other = pretrained.rebuild(pretrained.describe(tiny_encoder(vocab_size=len(tokenizer)), splitter))
    assert_close(batch_of(other, NEWS), batch_of(splitter, NEWS))


def test_a_description_cannot_name_code_and_a_damaged_one_is_refused():
    tiny_encoder()
    stored = json.loads(pretrained.describe(*pretrained.load("encoder")))
    code = {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "own", "_attn_implementation": "own"}
    encoder, _ = pretrained.rebuild(json.dumps(stored | {"config": stored["config"] | code}))
    assert type(encoder) is transformers.BertModel and encoder.config._attn_implementation == "sdpa"
    for damage in ({"config": {"model_type": "vit"}}, {"tokenizer": "{"}, {"config": 3}):
        with pytest.raises(ValueError, match="the stored encoder cannot be rebuilt"):
            pretrained.rebuild(json.dumps(stored | damage))


def test_what_is_no_encoder_gets_one_line_with_the_remedy(tmp_path):
    tiny_encoder().save_pretrained("weights-alone")
    tiny_encoder().config.save_pretrained("no-weights")
    shutil.copy("encoder/tokenizer.json", "no-weights")
    (tmp_path / "bare").mkdir()
    causes = {"no/such/model": "check the name", "bare": "no config.json", "weights-alone": "no tokenizer"}
    for name, cause in (causes | {"no-weights": "model.safetensors"}).items():
        with pytest.raises((OSError, ValueError), match=f"^cannot load the encoder '{name}': .*{cause}.*$"):
            pretrained.load(name)
