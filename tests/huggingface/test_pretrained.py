"""The head on real pretrained models, through the calls of the manual."""

import pytest
import torch
from torch.testing import assert_close

from tests.encoders import BERT, DISTILBERT, GPT2, NAMES, NER, NEWS, ROBERTA, T5, hub_tokenizer, transformers
from torchlinear.huggingface import CRFForTokenClassification, encode_words
from torchlinear.text import schemes

TEXT = "Zoë Kellerman flew from  New York to Ouagadougou, for Siemens."
ENTITIES = [("Zoë Kellerman", "PER"), ("New York", "LOC"), ("Ouagadougou", "LOC"), ("Siemens", "ORG")]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def ner():
    hub_tokenizer(NER)
    return CRFForTokenClassification.from_encoder(NER, scheme="bio")


@pytest.mark.parametrize(
    "name", [DISTILBERT, BERT, ROBERTA, *(pytest.param(name, marks=pytest.mark.slow) for name in (T5, GPT2))]
)
@pytest.mark.heavy
def test_a_sentence_is_encoded_as_running_text_whatever_its_batch_before_and_after_saving(name):
    tokenizer, model = hub_tokenizer(name), CRFForTokenClassification.from_encoder(name, NAMES, scheme="bio")
    text = tokenizer(" ".join(NEWS[0]), return_tensors="pt")
    expected = model.classifier(model.encoder(**text).last_hidden_state)[0]
    model.save_pretrained("saved")
    for each in (model, CRFForTokenClassification.from_pretrained("saved")):
        scores = each(**encode_words(tokenizer, [NEWS[0], NEWS[2]])).scores
        assert_close(scores[0, : len(expected)], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.heavy
def test_a_trained_token_classifier_gives_its_own_labels_at_any_batch_size():
    tokenizer, own = hub_tokenizer(NER), transformers.AutoModelForTokenClassification.from_pretrained(NER)
    expected = []
    for words in NEWS:
        batch = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = own(**batch).logits[0].argmax(1).tolist()
        expected.append([own.config.id2label[best[batch.word_ids().index(word)]] for word in range(len(words))])
    assert expected[0][:2] == ["B-PER", "I-PER"]
    model = CRFForTokenClassification.from_encoder(NER, list(own.config.label2id), head="softmax")
    for size in (1, 3, 32):
        assert model.predict(tokenizer, NEWS, batch_size=size) == expected


def test_constrained_decoding_needs_no_training(ner):
    [entities] = ner.predict_entities(hub_tokenizer(NER), NEWS[:1])
    assert [entity[:3] for entity in entities] == [(0, 2, "PER"), (4, 5, "LOC"), (6, 8, "LOC")]


@pytest.mark.slow
def test_5000_words_are_tagged_and_the_last_score_as_in_the_models_own_last_window(ner):
    batch = encode_words(hub_tokenizer(NER), [NEWS[0] * 455])
    output, ids = ner(**batch), batch["input_ids"]
    labels = [ner.label_names[label] for label in output.logits[batch["word_starts"]].argmax(1)]
    assert len(labels) == 5005 and labels == schemes.repair(labels, "bio") and set(labels[6::11]) == {"B-LOC"}
    own = transformers.AutoModelForTokenClassification.from_pretrained(NER)(torch.cat([ids[:, :1], ids[:, -511:]], 1))
    assert_close(output.scores[:, -256:], own.logits[:, -256:], rtol=1e-4, atol=1e-4)


def test_the_pipeline_gives_entities_with_character_offsets_and_the_chains_probabilities(ner):
    tokenizer = hub_tokenizer(NER)
    pipeline = transformers.pipeline("ner", model=ner, tokenizer=tokenizer, aggregation_strategy="simple")
    found = pipeline(TEXT)
    assert [(TEXT[each["start"] : each["end"]], each["entity_group"]) for each in found] == ENTITIES
    [expected] = ner.predict_entities(tokenizer, [TEXT.replace(",", " ,").replace(".", " .").split()])
    assert [each["score"] for each in found] == pytest.approx([entity.probability for entity in expected])
