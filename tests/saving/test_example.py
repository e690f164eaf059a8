"""The example serves a pretrained encoder."""

import io

import pytest

from examples import sentence_encoder
from tests.test_models import downloaded


@pytest.mark.slow
def test_the_sentence_encoder_finds_the_nearest_sentence(tmp_path, monkeypatch, capsys):
    downloaded(sentence_encoder.save, "sentence-transformers/all-MiniLM-L6-v2", folder=tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("A cat sleeps.\nThe budget " * 2 + "grew " * 300))
    sentence_encoder.serve(tmp_path, ["A kitten naps.", "Government spending rose this year."])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "0.714 A kitten naps." and lines[2].endswith("rose this year.")
