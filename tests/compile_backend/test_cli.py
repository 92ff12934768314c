import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from support.models import tiny
from support.processes import run_command, run_python


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A tiny unquantised model whose tokens are the numbers."""
    folder = tmp_path_factory.mktemp("source")
    tiny("llama").save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(256)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def test_quantising_first_or_on_the_spot_gives_the_same_text(source, tmp_path, capsys):
    assert run_command("quantize", source, tmp_path / "new/awq", "--method", "rtn") == 0
    assert "14 layers at group size 64" in capsys.readouterr().out
    texts = []
    for model in ([tmp_path / "new/awq"], [source, "--quantize"]):
        assert run_command("generate", *model, "5 6 7", "--max-new-tokens", 8, "--temperature", 0.8, "--seed", 1) == 0
        output = capsys.readouterr()
        texts.append(output.out)
        assert "8 new tokens" in output.err
    assert texts[0] == texts[1]
    assert len(texts[0].split()) == 8


def test_explain(qwen, capsys):
    assert run_command("explain", qwen.path) == 0
    assert "rotary_attention x2" in capsys.readouterr().out


def test_mistakes_name_their_cure(source, qwen, tmp_path):
    mistakes = {
        ("generate", tmp_path / "absent", "hello"): "is not a folder",
        ("generate", qwen.path, "hello"): "has no tokenizer",
        ("generate", source, " "): "prompt is empty",
        ("generate", source, "5", "--top-k", 3): "Add a --temperature",
        ("generate", qwen.path, "5", "--quantize"): "already quantised",
        ("explain", source, "--device", "abacus"): "cannot be used",
        ("explain", source, "--mode", "fastest"): "Choose from",
        ("quantize", source, qwen.path, "--method", "rtn"): "already exists",
        ("quantize", source, tmp_path / "a/b", "--method", "awq"): "Use 'rtn'",
        ("quantize", source, tmp_path / "a/b", "--method", "rtn", "--group-size", 128): "Use 64",
    }
    for arguments, message in mistakes.items():
        assert message in run_command(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_no_folder(source, tmp_path, monkeypatch):
    def fill_the_disk(_, folder):
        folder.mkdir()
        (folder / "config.json").write_text("{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", fill_the_disk)
    assert "No space left" in run_command("quantize", source, tmp_path / "awq", "--method", "rtn")
    assert not list(tmp_path.iterdir())


def test_a_mistake_prints_one_message_and_no_traceback(tmp_path):
    result = run_python("-m", "accelerate_awq", "explain", tmp_path, check=False)
    assert result.returncode == 1
    assert result.stderr == f"Error: {tmp_path} has no config.json. Name the folder that holds the model's files.\n"
