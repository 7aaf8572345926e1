import torch

from tests.encoders import NAMES, SENTENCES, tiny_encoder, tiny_tokenizer, transformers
from tests.invariances.laws import Invariances, PaddingInvariance
from torchlinear.huggingface import CRFForTokenClassification, encode_words

TOKENIZER = tiny_tokenizer()


class Head(Invariances):
    kind, head = "bert", "crf"

    def build(self):
        tiny_encoder(self.kind)
        model = CRFForTokenClassification.from_encoder("encoder", NAMES, scheme="bio", head=self.head)
        for weights in (*model.classifier.parameters(), *model.crf.parameters()):
            torch.nn.init.normal_(weights, std=0.5)
        return model

    def examples(self):
        return [*SENTENCES, [], SENTENCES[0] * 9]  # the last needs several windows

    def answers(self, subject, examples):
        return list(zip(subject.predict(TOKENIZER, examples), subject.predict_entities(TOKENIZER, examples)))

    def reloaded(self, subject, folder):
        subject.save_pretrained(folder)
        return CRFForTokenClassification.from_pretrained(folder)


class TestPredictingWithACRF(Head):
    pass


class TestPredictingWithAMEMM(Head):
    kind, head = "distilbert", "memm"


class TestPredictingWithASoftmax(Head):
    kind, head = "roberta", "softmax"


class TestForward(Head, PaddingInvariance):
    paddings = ("more on the right",)  # on the left it moves BERT's positions

    def answers(self, subject, examples):
        return self.padded_answers(subject, examples, None)

    def padded_answers(self, subject, examples, padding):
        extra = (0, 7 if padding else 0)
        batch = {key: torch.nn.functional.pad(value, extra) for key, value in encode_words(TOKENIZER, examples).items()}
        output = subject(**batch)
        return [(output.scores[row, at], output.logits[row, at]) for row, at in enumerate(batch["word_starts"])]


class TestPipeline(Head):
    def answers(self, subject, examples):
        pipeline = transformers.pipeline("ner", subject, tokenizer=TOKENIZER, device="cpu", ignore_labels=[])
        return pipeline([" ".join(words) for words in examples], batch_size=len(examples))
