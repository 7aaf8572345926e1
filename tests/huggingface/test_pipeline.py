import pytest
import torch

from tests.encoders import NAMES, tiny_encoder, tiny_tokenizer, transformers
from torchlinear.huggingface import CRFForTokenClassification


def pipeline_that_says(names, path, **options):
    """A saved model whose transitions alone give the labels of `path`, and then its last for ever."""
    tiny_encoder()
    model = CRFForTokenClassification.from_encoder("encoder", names)
    with torch.no_grad():
        model.crf.transitions.weight[[len(names), *path], [*path, path[-1]]] = 20
        model.crf.transitions.weight[len(names), path[0]] = 100
    model.save_pretrained("saved")
    tiny_tokenizer().save_pretrained("saved")
    return transformers.pipeline("token-classification", "saved", **options)


def found(results):
    return [(each.get("entity") or each["entity_group"], each["word"], each["start"], each["end"]) for each in results]


def test_words_and_entities_of_any_scheme_are_decoded_by_the_crf():
    pipeline, text = pipeline_that_says(["O", "B-PER", "E-PER", "S-PER"], [1, 2, 3, 0]), " 😀\nlovelace, wrote notes"
    words = pipeline(text)
    assert found(words) == [("B-PER", "😀", 1, 2), ("E-PER", "lovelace", 3, 11), ("S-PER", ",", 11, 12)]
    assert [each["index"] for each in words] == [1, 2, 4]
    groups = pipeline(text, aggregation_strategy="first", ignore_labels=[])
    assert found(groups) == [("PER", "😀\nlovelace", 1, 11), ("PER", ",", 11, 12), ("O", "wrote notes", 13, 24)]
    split = pipeline(["ada", "love lace"], is_split_into_words=True, aggregation_strategy="simple")
    assert found(split[0]) == [("PER", "ada love lace", 0, 13)]


def test_a_long_text_is_not_cut_off_and_batches_change_nothing():
    pipeline = pipeline_that_says(NAMES, [1, 2], aggregation_strategy="simple")
    texts = ["ada lovelace", "", "wrote notes." * 50, "ada"]
    alone, batched = pipeline(texts), pipeline(texts, batch_size=3)
    assert [found(each) for each in alone] == [[("PER", text, 0, len(text))] if text else [] for text in texts]
    assert [[pytest.approx(entity) for entity in each] for each in alone] == batched


def test_plain_labels_are_grouped_in_runs():
    pipeline = pipeline_that_says(["NOUN", "VERB"], [0, 1], aggregation_strategy="simple")
    assert found(pipeline("ada wrote notes")) == [("NOUN", "ada", 0, 3), ("VERB", "wrote notes", 4, 15)]


def test_other_models_keep_the_pipeline_of_transformers():
    tiny_encoder(auto=transformers.AutoModelForTokenClassification)
    assert type(transformers.pipeline("ner", "encoder")) is transformers.TokenClassificationPipeline
