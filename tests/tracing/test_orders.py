"""The line that takes an order from a set is to blame, and not the one that makes an array."""

import os
import pickle
import subprocess
import sys

import pytest

from pytest_gpudet._tracing.divergence import Divergence
from tests.tracing import order_cases
from tests.tracing.test_origins import marks


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    def under(hash_seed):
        file = tmp_path_factory.mktemp("orders") / "traces"
        env = {**os.environ, "PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, order_cases.__file__, file], env=env, check=True)
        return pickle.loads(file.read_bytes())

    return under("1"), under("2")


@pytest.mark.parametrize("name", [each.__name__ for each in order_cases.CASES])
def test_the_line_that_iterates_is_to_blame(traces, name):
    [found] = Divergence(*(each[name] for each in traces)).suspects()
    assert name in marks(found.place.where)
    assert found.kind in ("set", "order")


def test_what_an_extension_learned_is_blamed_on_its_training(project):
    pytest.importorskip("tokenizers")
    project.write("""
        from tokenizers import Tokenizer, models, pre_tokenizers, trainers
        CORPUS = ["rivers carry silt toward the delta", "farmers plant barley beside the river"]
        def test_it():
            tokenizer = Tokenizer(models.WordPiece(unk_token="?"))
            tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
            trainer = trainers.WordPieceTrainer(vocab_size=60, show_progress=False)
            tokenizer.train_from_iterator(CORPUS, trainer)
            ids = tokenizer.encode(" ".join(CORPUS)).ids
    """)
    result = project.run("--gpudet-audit").expect(1, "The difference first shows here.")
    assert result.test["culprit"] == "test_it.py:7"
