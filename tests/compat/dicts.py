"""Some of the sample corpus as feature dicts."""

from torchlinear import datasets


def describe(words):
    return [
        {
            "bias": 1.0,
            "word": word.lower(),
            "title": word.istitle(),
            "length": (len(word) - 4) / 8,
            "ends": [word[-2:], word[-3:]],
            "before": {"word": words[at - 1].lower()} if at else True,
        }
        for at, word in enumerate(words)
    ]


def sample(split, count):
    data = datasets.load("sample", split)
    return [describe(words) for words in data.inputs[:count]], data.labels[:count]


X, Y = sample("train", 60)
X_TEST, Y_TEST = sample("test", 20)
