"""Runs the training script that PaddleFormers installs, unedited: eagerly, and under sot.

The model is a small Llama with random weights, and the data are synthetic.
"""

import argparse
import importlib.util
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

from bench.measure import TOLERANCE

WORDS = ["<unk>", "<s>", "</s>", *(f"w{index}" for index in range(253))]
MODEL = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(WORDS),
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "fuse_rms_norm": False,
}
OPTIONS = {
    "stage": "PT",
    "fine_tuning": "full",
    "model_name_or_path": "./model",
    "continue_training": False,
    "_attn_implementation": "eager",
    "device": "cpu",
    "compute_type": "float32",
    "fp16_opt_level": "O1",
    "amp_master_grad": False,
    "train_dataset_type": "messages",
    "train_dataset_path": "./data.jsonl",
    "train_dataset_prob": "1.0",
    "eval_dataset_type": "messages",
    "eval_dataset_path": "./data.jsonl",
    "eval_dataset_prob": "1.0",
    "max_seq_len": 64,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-3,
    "do_train": True,
    "do_eval": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "seed": 1,
}


def write_model_and_data(directory):
    model = directory / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(MODEL))
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(model / "tokenizer.json"))
    special_tokens = dict(zip(("unk_token", "bos_token", "eos_token"), WORDS, strict=False))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **special_tokens}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    starts = random.Random(0).choices(range(3, 200), k=400)
    texts = (" ".join(WORDS[start : start + 40]) for start in starts)
    records = ({"messages": [{"role": "assistant", "content": text}]} for text in texts)
    (directory / "data.jsonl").write_text("\n".join(map(json.dumps, records)))


def run_training_script(directory, name, steps, *runner):
    options = OPTIONS | {"max_steps": steps, "output_dir": name, "to_static": bool(runner)}
    (directory / f"{name}.json").write_text(json.dumps(options))
    package = Path(importlib.util.find_spec("paddleformers").origin).parent
    command = [sys.executable, *runner, package / "cli" / "launcher.py", "train", f"{name}.json"]
    run = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    log = run.stdout + run.stderr
    if run.returncode:
        sys.exit(log[-3000:])
    return np.array(re.findall(r"\bloss: ([\d.]+)", log), float), log


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.script", description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_model_and_data(directory)
        expected, _ = run_training_script(directory, "eager", steps)
        actual, log = run_training_script(directory, "compiled", steps, "-m", "sot", "--explain")
    graphs = re.search(r"^[1-9]\d* graphs?, .*", log, re.MULTILINE)
    print(graphs[0] if graphs else "no graph ran")
    error = np.abs(actual / expected - 1).max()
    print(f"{len(actual)} losses, from {actual[0]:.4f} to {actual[-1]:.4f}; error {error:.0e}")
    return not graphs or len(actual) != steps or not error <= TOLERANCE


if __name__ == "__main__":
    sys.exit(main())
