import json
import sys
from dataclasses import dataclass

import pytest

from treefold.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def error(self):
        assert self.status != 0
        assert self.out == ""
        return self.err


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, on an 80-column pipe."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["treefold", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "80")
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return Outcome(1, out, code) if isinstance(code, str) else Outcome(code, out, err)

    return run


@pytest.fixture
def jsonl(tmp_path):
    def write(*rows):
        path = tmp_path / "rollouts.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def tokenizer_folder(tmp_path):
    """Saves a tokenizer of single characters that, like SentencePiece, puts a space first."""

    def save(template=None):
        import tokenizers
        import transformers

        letters = ["▁", "\n", *map(chr, range(33, 127))]
        model = tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, [])
        core = tokenizers.Tokenizer(model)
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        core.add_special_tokens(["<s>", "<end>"])
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))]
        )
        folder = tmp_path / "tokenizer"
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="<end>", chat_template=template
        ).save_pretrained(folder)
        return folder

    return save
