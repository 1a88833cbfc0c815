"""Times a vLLM engine's steps on a GPU, for a model of Llama-3-8B's shape with random weights.

Usage: step_times.py BACKEND, where heedful is CUSTOM. Only attention differs between two back ends' runs.
"""

import sys
import tempfile
import time

import engine
import torch
import transformers

BATCHES = [(1, 16384), (8, 8192), (32, 2048), (128, 512)]
DECODE_STEPS = 40


def start(backend):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    config = transformers.LlamaConfig(**shape, num_key_value_heads=8, max_position_embeddings=32768)
    config.architectures = ["LlamaForCausalLM"]
    sizes = [sequences for sequences, _ in BATCHES]
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sizes, "custom_ops": ["none"]}
    arguments = {
        "attention_backend": backend,
        "load_format": "dummy",
        "dtype": "bfloat16",
        "compilation_config": graphs,
    }
    arguments |= {"max_model_len": 32768, "max_num_seqs": max(sizes), "max_num_batched_tokens": 8192}
    arguments |= {"kv_cache_memory_bytes": 10 << 30, "enable_prefix_caching": False, "disable_log_stats": True}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        return engine.start({"model": folder, **arguments}).llm_engine


def now():
    torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def milliseconds(llm, sequences, length):
    """The time until every prompt has its first token, and then the mean time of a decode step."""
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=4 * DECODE_STEPS, ignore_eos=True, detokenize=False)
    names = [str(index) for index in range(sequences)]
    for name, prompt in zip(names, torch.randint(3, 512, (sequences, length), device="cpu").tolist(), strict=True):
        llm.add_request(name, {"prompt_token_ids": prompt}, greedy)
    waiting, began = set(names), now()
    while waiting:
        waiting -= {output.request_id for output in llm.step()}
    prefilled, tokens = now(), 0
    while tokens < DECODE_STEPS * sequences:
        tokens += len(llm.step())
    decoded = now()
    llm.abort_request(names)
    while llm.has_unfinished_requests():
        llm.step()
    return prefilled - began, (decoded - prefilled) / DECODE_STEPS


def measure(llm):
    return {batch: milliseconds(llm, *batch) for batch in BATCHES}


if __name__ == "__main__":
    llm = start(sys.argv[1])
    measure(llm)  # Triton compiles its kernels on first use.
    for (sequences, length), (prefill, decode) in measure(llm).items():
        print(f"{sequences} x {length} tokens: prefill {prefill:.0f} ms, decode step {decode:.2f} ms")
