"""The head on tiny encoders. Pretrained ones are in test_pretrained.py."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchlinear as tl
from tests.encoders import LABELS, NAMES, SENTENCES, tiny_encoder, tiny_tokenizer, transformers
from torchlinear.compat import torchcrf
from torchlinear.huggingface import CRFConfig, CRFForTokenClassification, encode_words

TOKENIZER = tiny_tokenizer()
GOLD = [[NAMES[label] for label in row] for row in LABELS]
STORED = Path(__file__).parent / "stored"


def rows(labelled=True, without=None):
    """A data set as `Dataset.map(encode_words)` leaves it: rows of different lengths."""
    batches = [encode_words(TOKENIZER, [words], [row] if labelled else None) for words, row in zip(SENTENCES, LABELS)]
    return [{key: value[0].tolist() for key, value in batch.items() if key != without} for batch in batches]


def trainer_for(model, data, **options):
    def accuracy(prediction):
        logits, labels = prediction
        return {"accuracy": (logits.argmax(-1) == labels)[labels != -100].mean()}

    quiet = {"save_strategy": "no", "report_to": [], "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("out", max_steps=30, learning_rate=0.02, **quiet, **options)
    collator = transformers.DataCollatorForTokenClassification(TOKENIZER)
    return transformers.Trainer(model, arguments, collator, data, data, compute_metrics=accuracy)


def new_model(kind="bert", **options):
    tiny_encoder(kind)
    return CRFForTokenClassification.from_encoder("encoder", NAMES, scheme="bio", **options)


def reloaded(model, **options):
    model.save_pretrained("saved")
    loaded, report = CRFForTokenClassification.from_pretrained("saved", output_loading_info=True, **options)
    assert not any(report.values())
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    return loaded


def scores(model, sentences=SENTENCES):
    return model(**encode_words(TOKENIZER, sentences)).scores


@pytest.mark.parametrize(
    ("kind", "head", "without"), [("bert", "crf", None), ("distilbert", "memm", "word_starts"), ("t5", "crf", None)]
)
def test_trains_evaluates_and_predicts_in_the_transformers_trainer_and_survives_saving(kind, head, without):
    model = new_model(kind, head=head)
    pretrained = transformers.AutoModel.from_pretrained("encoder").state_dict()
    assert all(weights.equal(pretrained[key]) for key, weights in model.encoder.state_dict().items())
    trainer = trainer_for(model, rows(without=without))
    trainer.train()
    assert trainer.evaluate()["eval_accuracy"] == 1
    best, batch = trainer.predict(rows(labelled=False)).predictions.argmax(-1), encode_words(TOKENIZER, SENTENCES)
    assert [row[starts].tolist() for row, starts in zip(best, batch["word_starts"].numpy())] == LABELS

    reloaded(model)
    loaded = transformers.AutoModelForTokenClassification.from_pretrained("saved")
    assert type(loaded.crf) is type(model.crf) and loaded.crf.transitions()[0, 2] == -math.inf
    assert loaded.predict(TOKENIZER, [*SENTENCES, []], batch_size=2) == [*GOLD, []]
    entities = loaded.predict_entities(TOKENIZER, SENTENCES)
    assert [[entity[:3] for entity in row] for row in entities] == [[(0, 2, "PER")], [(2, 3, "PER")], [(1, 2, "PER")]]


def test_the_collator_pads_word_starts_on_the_side_of_its_tokenizer():
    collator = transformers.DataCollatorForTokenClassification(
        tiny_tokenizer(padding_side="left"), pad_to_multiple_of=5
    )
    batch = collator(rows())
    assert batch["word_starts"].equal(batch["labels"] != -100) and batch["word_starts"].shape == (3, 10)


@pytest.mark.parametrize("without", [None, "word_starts"])
def test_the_trainers_label_smoothing_is_refused_by_name(without):
    with pytest.raises((ValueError, RuntimeError), match="label_smoothing_factor"):
        trainer_for(new_model(), rows(without=without), label_smoothing_factor=0.1).train()


def test_label_smoothing_is_saved_and_with_no_transitions_is_that_of_cross_entropy():
    batch = encode_words(TOKENIZER, SENTENCES, LABELS)
    output = reloaded(new_model(head="softmax", label_smoothing=0.3))(**batch)
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.scores.mT, batch["labels"], label_smoothing=0.3))


def test_decodes_over_first_pieces_with_or_without_labels_and_never_over_padding():
    model, batch, labelled = new_model(), encode_words(TOKENIZER, SENTENCES), encode_words(TOKENIZER, SENTENCES, LABELS)
    assert batch["word_starts"][0].tolist() == [0, 1, 1, 0, 1, 0, 1, 0]
    assert batch.word_ids(2) == [None, 0, 0, 1, 1, None, None, None] and batch.tokens(1)[2] == "[UNK]"
    assert model(**batch).logits.equal(model(**labelled).logits)
    zero_padded = labelled["labels"] * batch["attention_mask"]
    assert_close(model(batch["input_ids"], batch["attention_mask"], labels=zero_padded).loss, model(**labelled).loss)


def test_5000_words_are_decoded_as_one_chain():
    model, words = new_model(), SENTENCES[0] * 1250
    with torch.no_grad():
        model.crf.transitions.weight[[3, 1, 2], [1, 2, 2]] = 1000  # B-PER first, and I-PER ever after
    assert model.predict(TOKENIZER, [["ada"], words])[1] == ["B-PER"] + ["I-PER"] * 4999
    output = model(**encode_words(TOKENIZER, [words[:99]], [[0] * 99]), output_hidden_states=True)
    assert output.loss.isfinite() and output.hidden_states[0].shape[:2] == output.scores.shape[:2]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_attention_is_kept_and_masks_the_padding_and_a_config_passed_in_is_not_changed(attention):
    model = new_model(attn_implementation=attention)
    config = model.encoder.config
    before = copy.deepcopy(vars(config))
    built = CRFForTokenClassification(CRFConfig(config, num_labels=3)).eval()
    built.resize_token_embeddings(20, mean_resizing=False)
    assert vars(config) == before
    for each in (model, built, reloaded(model, attn_implementation=attention)):
        assert each.encoder.config._attn_implementation == attention
        assert_close(scores(each)[2:, :6], scores(each, SENTENCES[2:]))


def test_options_reach_the_head_and_the_encoder():
    model, batch = (
        new_model(head_dropout=0.3, window=6, attn_implementation="eager"),
        encode_words(TOKENIZER, [["ada"]]),
    )
    output = model(**batch, output_hidden_states=True, output_attentions=True)
    assert_close(model.classifier(output.hidden_states[-1]), output.scores)
    assert output.attentions[0].shape == (1, 2, 3, 3)
    assert_close(model(**batch, return_dict=False), (output.logits, output.scores))
    loaded = reloaded(model)
    assert loaded.dropout.p == 0.3
    assert_close(scores(loaded), scores(model))
    assert not torch.allclose(scores(loaded), scores(new_model()), atol=1e-3)


def test_predicting_leaves_each_module_in_its_mode():
    model = new_model().train()
    model.encoder.embeddings.eval()
    model.predict(TOKENIZER, SENTENCES)
    assert model.dropout.training and not model.encoder.embeddings.training


def test_resized_embeddings_load():
    for model in (new_model(), reloaded(new_model())):
        model.resize_token_embeddings(20, mean_resizing=False)
        assert reloaded(model).get_input_embeddings().num_embeddings == 20


def test_the_head_of_a_bfloat16_encoder_stays_float32():
    model = new_model(dtype=torch.bfloat16)
    loaded = reloaded(model)
    assert loaded.encoder.dtype == torch.bfloat16
    assert loaded.classifier.weight.dtype == loaded.crf.transitions.weight.dtype == torch.float32
    assert_close(scores(loaded), scores(model))


def test_a_model_that_the_first_release_saved_gives_its_answers():
    """Its embeddings were resized, which that release wrote in the wrong place."""
    model, report = CRFForTokenClassification.from_pretrained(STORED, output_loading_info=True)
    assert not any(report.values())
    loss = model(**encode_words(TOKENIZER, SENTENCES[:1], LABELS[:1])).loss
    assert loss.item() == pytest.approx(json.loads((STORED / "loss.json").read_text()))


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs torch.distributed")
def test_trains_under_ddp_with_gradient_checkpointing(tmp_path):
    model, batch = new_model().train(), encode_words(TOKENIZER, SENTENCES, LABELS)
    model.gradient_checkpointing_enable()
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(2):
            parallel(**batch).loss.backward()
    finally:
        torch.distributed.destroy_process_group()
    assert all(weights.grad is not None for weights in model.parameters())


@pytest.mark.parametrize("kind", ["bert", "distilbert", "t5"])
def test_a_trained_classifier_is_kept_for_its_labels_in_any_order(kind):
    trained = tiny_encoder(kind, transformers.AutoModelForTokenClassification, id2label=dict(enumerate(NAMES)))
    batch = encode_words(TOKENIZER, SENTENCES)
    expected = trained(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    model = CRFForTokenClassification.from_encoder("encoder")
    assert model.label_names == NAMES and not model.crf.transitions.weight.any()
    assert_close(scores(reloaded(model)), expected)
    assert_close(scores(CRFForTokenClassification.from_encoder("encoder", NAMES[::-1])), expected.flip(2))
    assert not torch.allclose(scores(CRFForTokenClassification.from_encoder("encoder", ["a", "b", "c"])), expected)


def test_a_classifier_that_cannot_be_kept_gets_a_warning():
    tiny_encoder("modernbert", transformers.AutoModelForTokenClassification, id2label=dict(enumerate(NAMES)))
    with pytest.warns(UserWarning, match="more than a linear layer"):
        CRFForTokenClassification.from_encoder("encoder")


@pytest.mark.parametrize("listed", [None, ["crf"]])
def test_lora_trains_and_saves_the_transitions(listed):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="TOKEN_CLS", target_modules=["query", "value"], modules_to_save=listed)
    model = peft.get_peft_model(new_model(), config)
    trainer_for(model, rows()).train()
    trained = model.crf.transitions()
    assert trained[1, 2] > 0.1
    model.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(new_model(), "adapter")
    assert_close(loaded.crf.transitions(), trained)
    assert_close(scores(loaded), scores(model.eval()))
    assert_close(reloaded(loaded.merge_and_unload()).crf.transitions(), trained)

    model.add_adapter("second", peft.LoraConfig(task_type="TOKEN_CLS", target_modules=["key"]))
    model.set_adapter("second")
    with pytest.warns(UserWarning, match="transitions frozen"):
        model.train()(**encode_words(TOKENIZER, SENTENCES, LABELS))


def test_mistakes_are_refused_by_name():
    model = new_model()
    model.save_pretrained("saved")
    for cause, call in {
        "pass word_starts": lambda: model(torch.tensor([[2, 5, 3]])),
        "sentence 0 has the label 'O'.*label2id": lambda: encode_words(TOKENIZER, [["ada"]], [["O"]]),
        "sentence 1 has 3 words but 2 labels": lambda: encode_words(TOKENIZER, SENTENCES[:2], LABELS[::2]),
        "not a fast tokenizer": lambda: encode_words(transformers.ByT5Tokenizer(), SENTENCES),
        "batch_size": lambda: model.predict(TOKENIZER, SENTENCES, batch_size=0),
        "different labels": lambda: CRFForTokenClassification.from_encoder("encoder", ["O", "O"]),
        "only a trained token classifier": lambda: CRFForTokenClassification.from_encoder("encoder"),
        "load it with from_pretrained": lambda: CRFForTokenClassification.from_encoder("saved", NAMES),
        "from_encoder": lambda: CRFForTokenClassification.from_pretrained("encoder"),
    }.items():
        with pytest.raises((ValueError, TypeError), match=cause):
            call()


class Own(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.crf = tl.CRF(3, order=2, constraints=tl.allowed_transitions(NAMES, "bio"))
        self.drop_in = torchcrf.CRF(3)
        self.post_init()


def test_crf_layers_in_a_users_model_come_out_of_from_pretrained_initialised_or_loaded():
    tiny_encoder()
    torch.use_deterministic_algorithms(True)  # memory that nothing initialises then holds NaN
    try:
        model = Own.from_pretrained("encoder")
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(0 < weights.abs().max() < 1 for weights in model.crf.parameters())
    assert all(0 < weights.abs().max() <= 0.1 for weights in model.drop_in.parameters())
    assert model.crf.transitions().isinf().equal(Own(model.config).crf.transitions().isinf())
    assert list(model.drop_in.state_dict()) == ["start_transitions", "end_transitions", "transitions"]

    model.save_pretrained("own")
    assert_close(Own.from_pretrained("own").state_dict(), model.state_dict(), rtol=0, atol=0)
    with torch.device("meta"):
        empty = Own(model.config)
    empty.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    empty.init_weights()
    assert_close(empty.drop_in.state_dict(), model.drop_in.state_dict(), rtol=0, atol=0)
