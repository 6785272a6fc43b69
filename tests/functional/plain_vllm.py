"""`plain_vllm FOLDER DTYPE OUT TOKEN...` has vLLM load a model, and saves its logprobs."""

import os
import sys

if __name__ == "__main__":
    os.environ |= {
        "VLLM_TARGET_DEVICE": "torch_cpu",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    import torch
    from vllm import LLM, SamplingParams

    folder, dtype, out, *words = sys.argv[1:]
    tokens = [*map(int, words)]
    engine = LLM(
        folder,
        dtype=dtype,
        max_model_len=64,
        language_model_only=True,
        skip_tokenizer_init=True,
    )
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    (output,) = engine.generate({"prompt_token_ids": tokens}, sampling)
    pairs = zip(tokens[1:], output.prompt_logprobs[1:], strict=True)
    torch.save(torch.tensor([entry[token].logprob for token, entry in pairs]), out)
