import io
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from transformers import AutoModelForCausalLM, PreTrainedModel

from accelerate_awq.cli.streaming import TimedStreamer
from support.models import edit_config, number_texts, number_tokenizer, tiny
from support.processes import run_command, run_python


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A tiny unquantised model whose tokens are the numbers."""
    folder = tmp_path_factory.mktemp("source")
    tiny("llama").save_pretrained(folder)
    number_tokenizer().save_pretrained(folder)
    return folder


def test_quantising_first_or_on_the_spot_gives_the_same_text(source, tmp_path, capsys):
    assert run_command("quantize", source, tmp_path / "new/awq", "--method", "rtn", "--no-evaluate") == 0
    said = capsys.readouterr().out
    assert ("rtn at group size 64" in said, "held-out" in said) == (True, False)
    texts = []
    for model in ([tmp_path / "new/awq"], [source, "--quantize"]):
        assert run_command("generate", *model, "5 6 7", "--max-new-tokens", 8, "--temperature", 0.8, "--seed", 1) == 0
        output = capsys.readouterr()
        texts.append(output.out)
        assert "8 new tokens" in output.err
    assert texts[0] == texts[1]
    assert len(texts[0].split()) == 8


def test_calibrating_evaluating_and_overwriting(source, tmp_path, capsys):
    calibration, held_out, folder = tmp_path / "calibration.jsonl", tmp_path / "held out.txt", tmp_path / "awq"
    calibration.write_text("\n".join(json.dumps({"text": text}) for text in number_texts(16)))
    held_out.write_text(number_texts(1, seed=1)[0])

    def evaluated(model):
        capsys.readouterr()
        assert run_command("evaluate", model, "--against", source, "--text", held_out, "--json") == 0
        return json.loads(capsys.readouterr().out)

    assert run_command("quantize", source, folder, "--method", "rtn") == 0
    rounded = evaluated(folder)
    assert "--overwrite" in run_command("quantize", source, folder, "--calibration", calibration)
    assert run_command("quantize", source, folder, "--calibration", calibration, "--overwrite") == 0
    assert "On held-out text: perplexity" in capsys.readouterr().out
    assert 0 < evaluated(folder)["kl_divergence"] < rounded["kl_divergence"]
    assert {"chat_template.jinja", "generation_config.json", "tokenizer.json"} <= {f.name for f in folder.iterdir()}

    ids = torch.tensor([list(map(int, held_out.read_text().split()))])
    perplexity = pytest.approx(tiny("llama")(ids, labels=ids).loss.exp().item(), rel=1e-4)
    same = {"perplexity": perplexity, "original_perplexity": perplexity, "kl_divergence": 0, "top1_agreement": 1}
    assert evaluated(source) == same | {"tokens": 127}


def chat(source, lines, monkeypatch, *options):
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    assert run_command("chat", source, "--max-new-tokens", 6, "--device", "cpu", *options) == 0


def answer_to(*turns):
    ids = torch.tensor([list(map(int, " ".join(turns).split()))])
    return " ".join(map(str, tiny("llama").generate(ids, do_sample=False, max_new_tokens=6)[0, -6:].tolist()))


@pytest.mark.parametrize(("options", "known"), [((), 128), (("--no-prefix-cache",), 0)], ids=str)
def test_chat_reuses_the_earlier_turns(source, monkeypatch, capsys, options, known):
    long = " ".join(["5 6 7 8 9"] * 26)
    chat(source, f"{long}\n\n8 9\n/help\n/reset\n5 6 7\n/exit\n4\n", monkeypatch, *options)
    output = capsys.readouterr()
    first = answer_to("2", long, "3")
    assert output.out.splitlines() == [first, answer_to("2", long, "3", first, "2 8 9 3"), answer_to("2 5 6 7 3")]
    assert f"[{142 - known} prompt tokens after {known} cached; 6 new tokens" in output.err


def test_in_a_terminal_a_paste_is_one_turn(source, monkeypatch, capsys):
    with create_pipe_input() as keys, create_app_session(keys):
        monkeypatch.setattr("prompt_toolkit.output.create_output", lambda **_: DummyOutput())
        monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: True))
        keys.send_text("\x1b[200~5\n6\n7\x1b[201~\r/exit\r")
        assert run_command("chat", source, "--max-new-tokens", 6, "--device", "cpu") == 0
    assert capsys.readouterr().out.splitlines() == [answer_to("2 5 6 7 3")]


def test_help_gives_whole_names_and_no_type_for_a_flag(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_command("serve", "-h") == 0
    text = capsys.readouterr().out
    assert ("--allowed-origins" in text, "--no-prefix-cache" in text, "<bool>" in text) == (True, True, False)


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on(source, monkeypatch, capsys):
    put = TimedStreamer.put

    def interrupt(self, tokens):
        put(self, tokens)
        if len(self.tokens) == 8 and len(self.times) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(TimedStreamer, "put", interrupt)
    chat(source, "5 6 7\n8 9\n", monkeypatch)
    first = " ".join(answer_to("2 5 6 7 3").split()[:3])
    assert capsys.readouterr().out.splitlines() == [first, answer_to("2 5 6 7 3", first, "2 8 9 3")]


def test_explain(qwen, capsys):
    assert run_command("explain", qwen.path) == 0
    assert "paged_attention x2" in capsys.readouterr().out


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
        ("quantize", source, tmp_path / "a/b", "--method", "gptq"): "is unknown",
        ("quantize", source, tmp_path / "a/b", "--calibration", tmp_path / "absent.txt"): "cannot be read",
        ("quantize", source, source, "--overwrite"): "holds the source",
        ("evaluate", qwen.path, "--against", qwen.path): "has no tokenizer",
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


def generated(capsys, model, *options):
    capsys.readouterr()
    assert run_command("generate", model, "5 6 7", "--max-new-tokens", 6, "--device", "cpu", *options) == 0
    return capsys.readouterr().out.strip()


def test_generate_takes_a_system_message(source, capsys):
    assert generated(capsys, source, "--system", "8 9") == answer_to("2 8 9 2 5 6 7 3")
    assert "--raw" in run_command("generate", source, "5", "--system", "8", "--raw")


def test_answers_stop_at_the_tokenizer_s_end_token_too(source, tmp_path, monkeypatch, capsys):
    whole, folder, tokenizer = (
        answer_to("2 5 6 7 3").split(),
        shutil.copytree(source, tmp_path / "a"),
        number_tokenizer(),
    )
    tokenizer.eos_token = whole[2]
    tokenizer.save_pretrained(folder)
    assert generated(capsys, folder).split() == whole[:2]
    chat(folder, "5 6 7\n", monkeypatch)
    assert capsys.readouterr().out.split() == whole[:2]


def test_a_processor_s_chat_template_and_byte_order_marks(source, tmp_path, capsys):
    folder = shutil.copytree(source, tmp_path / "a")
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": number_tokenizer().chat_template}))
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    for file in folder.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert generated(capsys, folder) == answer_to("2 5 6 7 3")
    assert run_command("quantize", folder, tmp_path / "b", "--method", "rtn") == 0
    assert (tmp_path / "b/chat_template.jinja").read_text() == number_tokenizer().chat_template


def test_an_adapter_is_a_model(source, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    assert run_command("quantize", source, tmp_path / "base", "--method", "rtn") == 0
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=32)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    tokens = adapted.generate(torch.tensor([[2, 5, 6, 7, 3]]), do_sample=False, max_new_tokens=6)[0, 5:].tolist()
    answers = [generated(capsys, tmp_path / name, "--mode", "eager") for name in ("adapter", "base")]
    assert answers[0] == " ".join(map(str, tokens)) != answers[1]


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class Own(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_revision_on_the_hub_and_code_that_comes_with_a_model(source, tmp_path, monkeypatch, capsys):
    repository = tmp_path / "hub/models--our--model"
    folder = shutil.copytree(source, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/four-bit").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run_command("generate", "our/model", "5").startswith("Error")
    assert generated(capsys, "our/model", "--revision", "four-bit") == answer_to("2 5 6 7 3")
    assert run_command("quantize", "our/model", tmp_path / "a", "--revision", "four-bit", "--method", "rtn") == 0

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.stdin", io.StringIO())
    (folder / "own.py").write_text(REMOTE_CODE)
    with edit_config(folder) as config:
        config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}}
    assert "--trust-remote-code" in run_command("generate", folder, "5")
    assert generated(capsys, folder, "--trust-remote-code", "--mode", "eager") == answer_to("2 5 6 7 3")
    assert run_command("quantize", folder, tmp_path / "b", "--trust-remote-code", "--method", "rtn") == 0
    assert run_command("convert", tmp_path / "b", tmp_path / "c", "--trust-remote-code") == 0
