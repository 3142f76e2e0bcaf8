"""Generate text with a language model from PaddleFormers, eagerly and compiled.

make zoo-suites && PYTHONPATH=.:build/suites .venv/bin/python examples/generate.py
"""

import argparse
import sys
import time

import paddle
from huggingface_hub import snapshot_download
from paddleformers.transformers import AutoModelForCausalLM, AutoTokenizer

import sot


def load_model(name):
    directory = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(directory, dtype="float32", convert_from_hf=True)
    model.config.fuse_rms_norm = False  # its kernel exists only for GPUs
    model.eval()
    return model, AutoTokenizer.from_pretrained(directory)


@paddle.no_grad()
def generate_tokens(model, prompt, count):
    """Decode `count` tokens greedily after `prompt`; return them and the tokens per second."""
    start = time.perf_counter()
    ids, cache, tokens = paddle.to_tensor([prompt]), None, []
    for _ in range(count):
        output = model(ids, past_key_values=cache, use_cache=True, return_dict=True)
        ids, cache = output.logits[:, -1:].argmax(axis=-1), output.past_key_values
        tokens.append(ids.item())
    return tokens, count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question", nargs="?", default="Explain at length what a compiler does.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    model, tokenizer = load_model(options.model)
    chat = [{"role": "user", "content": options.question}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text)["input_ids"]

    expected, eager_rate = generate_tokens(model, prompt, options.tokens)
    print(f"{tokenizer.decode(expected)}\n\neager:            {eager_rate:6.1f} tokens a second")

    model = paddle.jit.to_static(model, backend="sot")
    agrees = True
    # The prompt's own graph runs once in each round, so it is compiled in the second.
    for label in ("translating:", "compiling:", "compiled:"):
        tokens, rate = generate_tokens(model, prompt, options.tokens)
        agrees &= tokens == expected
        status = "the same tokens" if tokens == expected else "DIFFERENT tokens"
        print(f"{label:17} {rate:6.1f} tokens a second, {rate / eager_rate:.2f}x, {status}")
    print(sot.stats())
    return not agrees


if __name__ == "__main__":
    sys.exit(main())
