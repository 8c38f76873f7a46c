"""Generates text with DistilGPT2 and a key-value cache, and compares it with transformers.

    pip install ".[bench]"
    python -m benchmarks.models distilgpt2-cache
    python examples/generate_text.py build/models/distilgpt2-cache.script.onnx "Once upon a time"

One compiled module serves the prompt, and every later token. The cache is updated in place.
"""

import sys
from itertools import islice

import numpy as np

import treadle

REPOSITORY = "distilbert/distilgpt2"
NEW_TOKENS = 40


def generate(module, prompt):
    """Yields the likeliest next token, again and again."""
    state, unread, length = module.state(batch=1, capacity=0), list(prompt), len(prompt)
    while True:
        if length > state.sizes["capacity"]:
            state.resize(capacity=2 * length)
        inputs = {"input_ids": np.array([unread]), "attention_mask": np.ones((1, length), np.int64)}
        outputs = module.run(inputs, state=state)
        unread, length = [int(outputs["logits"][0, -1].argmax())], length + 1
        yield unread[0]


def main(path, text="The loom in the corner of the room"):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    prompt = tokenizer(text, return_tensors="pt")
    module = treadle.compile(path, state=True)
    ours = list(islice(generate(module, prompt.input_ids[0].tolist()), NEW_TOKENS))
    print(text + tokenizer.decode(ours))

    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
    theirs = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
    # transformers stops at the end of a text.
    theirs = theirs[0, prompt.input_ids.shape[1] :].tolist()
    assert ours[: len(theirs)] == theirs
    print(f"All {len(theirs)} tokens are those that transformers generates.")


if __name__ == "__main__":
    main(*sys.argv[1:])
