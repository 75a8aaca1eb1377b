"""The prefix cache on disk. Each `enable` stands for a process, since they share nothing else."""

import errno
import json
import random
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch

import hf_ahsd
from hf_ahsd.executor.kv.disk import DiskCache
from hf_ahsd.executor.kv.disk_files import PrefixFolder
from tests import tiny
from tests.commands import read_rows, run, write_rows
from tests.engine.test_continuous_batching import enabled, text
from tests.executor.forward.test_core_forward import build
from tests.executor.runners.test_recurrent import answer

DOCUMENT = text(300)
FIRST, SECOND = [*DOCUMENT, *[3] * 20], [*DOCUMENT, *[4] * 20]


def ask(model, folder, prompt, draft=None, **options):
    with enabled(model, draft, prefix_cache_dir=folder, **options):
        return answer(model, prompt)


def tokens_read(*arguments, **options):
    return ask(*arguments, **options).ahsd_stats.prompt_tokens


def files(folder, kind=""):
    return sorted(path for path in folder.glob(f"*/*{kind}") if path.name != "lock")


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


def assert_same_bits(output, model, prompt):
    assert torch.equal(torch.stack(output.logits), torch.stack(ask(model, None, prompt).logits))


@pytest.mark.parametrize(
    ("name", "precision", "unread"),
    [
        ("llama", "float32", 20),
        ("llama", "int8", 20),
        ("gemma3_text", "bfloat16", 20),
        ("qwen3_5_text", "float32", 33),  # from the last checkpoint before the question
        ("lfm2", "int8", 33),
    ],
)
def test_a_new_question_reads_only_itself_and_gets_the_same_bits(name, precision, unread, tmp_path):
    assert tokens_read(build(name, precision), tmp_path, FIRST) == 320
    output = ask(model := build(name, precision), tmp_path, SECOND)
    assert output.ahsd_stats.prompt_tokens == unread
    assert_same_bits(output, model, SECOND)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("has_core", [True, False])
def test_a_text_may_part_anywhere(kind, has_core, tmp_path, request):
    if not has_core:
        request.getfixturevalue("without_core")
    ask(model := tiny.build(kind), tmp_path, FIRST)
    for length in (127, 128, 129, 256, 290):
        prompt = [*FIRST[:length], FIRST[length] % 40 + 1, 5]
        output = ask(model, tmp_path, prompt)
        assert output.ahsd_stats.prompt_tokens == 2
        assert output.sequences.equal(model.generate(**tiny.pad([prompt]), max_new_tokens=12))


def test_the_draft_reads_only_the_question_too(model, draft, tmp_path):
    ask(model, tmp_path, FIRST, draft)
    with tiny.passes_of(draft) as passes:
        ask(model, tmp_path, SECOND, draft)
    assert max(each.shape[1] for each in passes) < 40


def edit_a_weight(model, _):
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1e-3


def add_an_adapter(model, _):
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.eval()


CHANGES = {
    "weight": edit_a_weight,
    "adapter": add_an_adapter,
    "setting": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 0.1),
    "dtype": lambda model, _: model.bfloat16(),
    "precision": lambda model, _: hf_ahsd.pack_weights(model, "int8"),
    "instruction set": lambda _, patch: patch.setenv("HF_AHSD_ISA", "reference"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_another_model_stored_is_passed_over(model, change, tmp_path, monkeypatch):
    ask(model, tmp_path, FIRST)
    CHANGES[change](model, monkeypatch)
    assert [tokens_read(model, tmp_path, FIRST) for _ in range(2)] == [320, 1]


def test_salts_share_nothing_and_the_files_are_private(model, tmp_path):
    read = [tokens_read(model, tmp_path, FIRST, cache_salt=x) for x in ("ann", "bo", None, "ann")]
    assert read == [320, 320, 320, 1]
    assert len(files(tmp_path, ".states")) == 3 * 3
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    assert not any(b"ann" in path.read_bytes() for path in files(tmp_path, ".text"))


def test_a_renamed_text_is_not_taken_for_another_salts(model, tmp_path):
    for salt, prompt in (("a", FIRST), ("b", text(40, seed=1))):
        ask(model, tmp_path / salt, prompt, cache_salt=salt)
    binding = files(tmp_path / "b")[0].name[:32]
    [stored] = files(tmp_path / "a", ".text")
    stored.rename(stored.with_name(binding + stored.name[32:]))
    assert tokens_read(model, tmp_path / "a", FIRST, cache_salt="b") == 320


@pytest.mark.parametrize("kind", [".text", ".states"])
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_a_damaged_file_is_never_used_and_is_written_again(model, kind, damage, tmp_path):
    ask(model, tmp_path, FIRST)
    content = bytearray((path := files(tmp_path, kind)[0]).read_bytes())
    content[random.Random(0).randrange(len(content))] ^= damage == "flip"
    path.write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    if damage == "delete":
        path.unlink()
    output = ask(model, tmp_path, FIRST)
    assert output.ahsd_stats.prompt_tokens == 320
    assert_same_bits(output, model, FIRST)
    assert tokens_read(model, tmp_path, FIRST) == 1


def test_texts_that_begin_alike_share_files(model, tmp_path):
    ask(model, tmp_path, FIRST)
    one = size(tmp_path)
    ask(model, tmp_path, SECOND)
    assert one < size(tmp_path) < 1.35 * one


def test_the_text_that_was_used_longest_ago_goes(model, tmp_path):
    a, b, c = (text(200, seed) for seed in range(3))
    ask(model, tmp_path, a)
    limit = {"max_prefix_disk": int(2.5 * size(tmp_path))}
    read = [tokens_read(model, tmp_path, each, **limit) for each in (b, a, c, a, b)]
    assert read == [200, 1, 200, 1, 200]
    assert size(tmp_path) <= limit["max_prefix_disk"]


def test_of_a_text_that_is_too_large_the_start_is_kept(model, tmp_path, caplog):
    ask(model, tmp_path / "whole", FIRST)
    ask(model, tmp_path / "cut", FIRST, max_prefix_disk=size(tmp_path / "whole") // 2)
    assert "cannot hold a text" in caplog.text
    assert tokens_read(model, tmp_path / "cut", FIRST) == 320 - 128


def test_a_full_disk_or_a_kill_loses_only_cache(model, tmp_path, caplog):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(PrefixFolder, "write_text", side_effect=full):
        assert_same_bits(ask(model, tmp_path, FIRST), model, FIRST)
    assert "No space left" in caplog.text
    left = [*files(tmp_path), tmp_path / "prefixes-v1/unfinished-x1"]
    (own := tmp_path / "prefixes-v1/notes.txt").touch()
    left[-1].touch()
    ask(model, tmp_path, text(50, seed=1))
    assert own.exists() and not any(path.exists() for path in left)


def test_an_answer_does_not_wait_for_the_disk(model, tmp_path):
    may_write = threading.Event()
    with mock.patch.object(DiskCache, "_store", side_effect=lambda *_: may_write.wait(60)) as store:
        with enabled(model, prefix_cache_dir=tmp_path):
            read = [answer(model, each).ahsd_stats.prompt_tokens for each in (FIRST, SECOND)]
            assert store.call_count <= 1
            may_write.set()
    assert read == [320, 20] and store.call_count == 2


def test_writers_and_readers_share_a_small_folder(tmp_path):
    prompts = [[*text(140, seed % 3), seed + 1] for seed in range(6)]
    expected = [ask(tiny.build(), None, each).sequences for each in prompts]

    def work(model):
        outputs = [ask(model, tmp_path, each, max_prefix_disk="120kB") for each in prompts]
        return all(x.sequences.equal(y) for x, y in zip(outputs, expected, strict=True))

    assert all(ThreadPoolExecutor(3).map(work, [tiny.build() for _ in range(3)]))
    assert 0 < size(tmp_path) <= 120_000


def test_bad_arguments(model, tmp_path):
    with pytest.raises(ValueError, match="max_prefix_disk needs prefix_cache_dir"):
        hf_ahsd.enable(model, max_prefix_disk="1GB")
    with pytest.raises(ValueError, match="path of a folder"):
        hf_ahsd.enable(model, prefix_cache_dir=True)
    (tmp_path / "prefixes-v1").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="is a link, or another user's"):
        hf_ahsd.enable(model, prefix_cache_dir=tmp_path)


@pytest.mark.slow
def test_another_process_finds_what_a_command_stored(saved_pair, tmp_path):
    options = [*saved_pair, f"--prefix-cache-dir={tmp_path}", "--max-new-tokens=4"]
    command = [sys.executable, "-m", "hf_ahsd", "generate", *options, "word " * 40]
    subprocess.run(command, check=True, timeout=300)
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": "word " * 40 + "and more"}])
    assert run("generate", *options, "--data", data, "--output", tmp_path / "out.jsonl") == 0
    assert read_rows(tmp_path / "out.jsonl")[0]["stats"]["prompt_tokens"] < 20


def test_the_files_of_version_1_open(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[2] / "released/prefixes-v1.zip") as stored:
        stored.extractall(tmp_path)
    [name] = files(tmp_path, ".text")
    tokens = json.loads(name.read_text())["tokens"]
    length, _, (segments, covered, _) = DiskCache(tmp_path, 10**9).find(name.name[:32], tokens, 1)
    assert length == covered == len(tokens) == 151
    assert list(segments.states) == [0, 128] and list(segments.checkpoints) == [151]
    assert all(each.any() for part in segments for x in part.values() for each in x.values())
