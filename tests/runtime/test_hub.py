import os
import socket

import httpx2
import pytest
from huggingface_hub import constants

from stretto.runtime.hub import cap_hub_timeouts


def test_a_timeout_of_decades_becomes_one_that_the_client_can_use(monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1500000000)
    cap_hub_timeouts()
    assert os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] == "300"
    assert int(os.environ["HF_HUB_ETAG_TIMEOUT"]) == constants.HF_HUB_ETAG_TIMEOUT
    with socket.socket() as deaf, httpx2.Client(trust_env=False) as client:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(httpx2.ConnectError):
            client.get(f"http://127.0.0.1:{deaf.getsockname()[1]}", timeout=constants.HF_HUB_ETAG_TIMEOUT)
