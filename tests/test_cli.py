import os
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from firesteel.bench.demo_job import TEXT
from firesteel.bench.timing import format_seconds, interleave
from firesteel.bench.worker import Worker, WorkerError
from firesteel.cli import doctor, main


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "doctor"),
        (["demo", "--help"], "--against"),
        (["cache", "info"], "entries  0"),
        (["cache", "clear"], "Removed 0 entries"),
    ],
)
def test_help_and_the_cache_commands_do_not_import_torch(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "firesteel", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in done.stdout
    imported = [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    assert "firesteel.cli" in imported
    assert "torch" not in imported


@pytest.mark.parametrize("arguments", [[], ["cache"], ["cache", "fill"], ["demo", "--against=x"]])
def test_bad_arguments_print_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: firesteel" in capsys.readouterr().err


@pytest.mark.slow
def test_the_doctor_reports_a_healthy_installation(cache_dir, capsys):
    status = main(["doctor"])
    report = capsys.readouterr().out
    assert status == 0, report
    for fact in (torch.__version__, "LLVM", str(cache_dir), "matches eager on cpu"):
        assert fact in report


def test_the_doctor_names_every_problem(cache_dir, tmp_path, monkeypatch, capsys):
    class Gpu:
        name, major, minor = "Some GPU", 9, 0

    cache_dir.write_text("a file where the folder should be")
    monkeypatch.setattr(torch, "__version__", "2.3.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: Gpu)
    monkeypatch.setattr(doctor, "_triton_version", lambda: "3.9.0")
    monkeypatch.setattr(doctor, "_compile", lambda: "left out")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "this is torch 2.3.0" in report
    assert "Some GPU (sm_90), Triton needs a C compiler" in report
    assert "Set FIRESTEEL_CACHE_DIR" in report
    assert "wrong with: torch, GPU, cache." in report


@pytest.mark.slow
def test_the_demo_runs_and_fine_tunes_a_model(tmp_path, cache_dir, monkeypatch, capsys):
    words = {word: number for number, word in enumerate(sorted({*TEXT.split()}))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="the"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=16, n_head=2, n_layer=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    status = main(["demo", "--model", str(tmp_path)])
    table, progress = capsys.readouterr()
    assert status == 0, progress
    assert "Compiling training with firesteel" in progress
    rows = [[cell.strip() for cell in line.split("│")[1:-1]] for line in table.splitlines()]

    def cells(label):
        return [row[1:] for row in rows if row and row[0].startswith(label)]

    assert len(cells("compile time")) == len(cells("run time")) == 2
    assert [float(ours) < 1e-5 for _, ours in cells("largest difference")] == [True, True]
    ((eager_word, our_word),) = cells("next word")
    assert our_word == eager_word
    eager_losses, losses = zip(*(map(float, row) for row in cells("loss at step")))
    assert losses == pytest.approx(eager_losses, abs=2e-4)
    assert losses[-1] < losses[0]
    assert not cache_dir.exists()


@pytest.mark.slow
def test_the_demo_says_what_it_could_not_download(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert main(["demo"]) == 1
    message = capsys.readouterr().err
    assert "could not download distilbert/distilgpt2" in message
    assert "Traceback" not in message


def test_the_demo_says_that_it_needs_its_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["demo"]) == 1
    assert "`demo` extra" in capsys.readouterr().err


def test_a_worker_has_its_own_caches(tmp_path):
    with Worker(tmp_path) as worker:
        worker.create("os:environ.copy")
        for name in (
            "FIRESTEEL_CACHE_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
            "TRITON_CACHE_DIR",
            "TMPDIR",
        ):
            assert worker.call("get", name).startswith(str(tmp_path))
    assert not os.environ["FIRESTEEL_CACHE_DIR"].startswith(str(tmp_path))


def test_a_worker_reports_an_exception_and_its_own_end(tmp_path):
    with Worker(tmp_path) as worker:
        worker.create("importlib:import_module", "sys")
        with pytest.raises(WorkerError, match=r"AttributeError.*missing"):
            worker.call("missing")
        with pytest.raises(WorkerError, match="ended with status 3"):
            worker.call("exit", 3)


def test_contenders_take_turns_to_go_first_and_the_warm_up_is_dropped():
    clock = iter(range(6))
    timers = {"a": lambda: next(clock), "b": lambda: next(clock)}
    assert interleave(timers, rounds=2) == {"a": [3, 4], "b": [2, 5]}


def test_seconds_are_shown_in_a_fitting_unit():
    shown = [format_seconds(seconds) for seconds in (128, 1.5, 0.0123, 4e-7)]
    assert shown == ["128 s", "1.50 s", "12.3 ms", "0.40 µs"]
