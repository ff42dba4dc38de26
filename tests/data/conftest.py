import pytest

from stretto.data import load_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STRETTO_CACHE", str(folder))
    return folder


@pytest.fixture(scope="session")
def gpt2():
    return load_tokenizer("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
