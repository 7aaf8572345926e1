from tests import fuzz


def test_a_damaged_corpus_gives_a_result_or_an_error_that_names_it(tmp_path):
    accepted = [fuzz.run_case("corpus", seed, tmp_path / "input") for seed in range(1500)]
    assert 0.1 < sum(accepted) / len(accepted) < 0.9


def test_damaged_rows_give_examples_or_an_error(tmp_path):
    accepted = [fuzz.run_case("rows", seed, tmp_path / "input") for seed in range(100)]
    assert 0.1 < sum(accepted) / len(accepted) < 0.9
