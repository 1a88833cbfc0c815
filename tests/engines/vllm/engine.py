"""Runs a real vLLM engine in a process of its own, and reports what it generated and what reached heedful."""

import collections
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import PIL.Image
import torch

import heedful

ON_GPU = torch.cuda.is_available()
DRAFTS = 3
WATCHED = ("attention", "mla_decode", "plan", "plan_mla")
_OPTIONS = ("key_lists", "cache_format", "first_key", "last_key")

# Without an address of its own, vLLM opens a socket towards a public server to find one.
_LOCAL = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# vLLM accepts a Triton that has no driver only where no device is visible.
_CPU = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_V2_MODEL_RUNNER": "1",
}


def run(model, rounds, tokens=0, environment=None, **arguments):
    """Generates `tokens` for each prompt of each round in turn, or embeds the prompts if that is 0."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        job.write_text(
            json.dumps({"rounds": rounds, "tokens": tokens, "arguments": {"model": str(model), **arguments}})
        )
        variables = os.environ | (environment or {})
        done = subprocess.run([sys.executable, __file__, job], env=variables, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(done.stdout[-3000:] + done.stderr[-6000:])
        return json.loads(job.read_text())


def _watch_heedful():
    """Counts plans, calls, and the kinds of step. A call that is being captured cannot be looked into."""
    seen = collections.Counter()

    def watch(name):
        function = getattr(heedful, name)

        def watched(*tensors, **options):
            seen[name] += 1
            seen["batch invariant"] += options.get("batch_invariant", False)
            seen.update(option for option in _OPTIONS if options.get(option) is not None)
            if ON_GPU and torch.cuda.is_current_stream_capturing():
                seen["captured"] += 1
            elif "seqlens_k" in options and name.startswith("plan"):
                queries, keys = options["cu_seqlens_q"].diff(), options["seqlens_k"]
                prefills = queries > 1 + DRAFTS
                seen["mixed"] += bool(prefills.any() and (~prefills & (keys > queries)).any())
                seen["extends"] += bool((prefills & (keys > queries)).any())
            elif name == "attention" and "cu_seqlens_k" in options and not options.get("causal"):
                seen["without causality"] += 1
            return function(*tensors, **options)

        setattr(heedful, name, watched)

    for name in WATCHED:
        watch(name)
    return seen


class _NoExperts(torch.nn.Module):
    """gpt-oss's experts need vLLM's compiled kernels, and have nothing to do with attention."""

    def __init__(self, *arguments, **options):
        super().__init__()

    def forward(self, hidden_states):
        return torch.zeros_like(hidden_states)


def platform():
    """vLLM finds this through `cpu_platform.dist-info`, which lies beside the script that it runs in."""
    return None if ON_GPU else "cpu_platform.Platform"


def start(arguments):
    os.environ.update(_LOCAL if ON_GPU else _LOCAL | _CPU)
    import vllm
    from vllm.model_executor.models import registry

    # vLLM would start Python once more, to inspect the model's class.
    registry._run_in_subprocess = lambda function: function()
    if "gpt_oss" in Path(arguments["model"]).name:
        from vllm.model_executor.models import gpt_oss

        gpt_oss.MLPBlock = gpt_oss.TransformerBlock.mlp_cls = _NoExperts
    if "sparse" in Path(arguments["model"]).name and not ON_GPU:
        import exact_indexer

        exact_indexer.install()

    defaults = {"attention_backend": "CUSTOM", "skip_tokenizer_init": True, "disable_log_stats": False}
    defaults |= {"max_model_len": 512, "max_num_seqs": 4, "block_size": 16}
    defaults |= {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.02}
    if not ON_GPU:
        defaults |= {"dtype": "float32", "enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}
    return vllm.LLM(**defaults | arguments)


def _request(prompt):
    """A prompt is tokens, or tokens and images, or a decoder's tokens and the samples of a sound."""
    if isinstance(prompt, list):
        return {"prompt_token_ids": prompt}
    if "images" in prompt:
        images = [PIL.Image.fromarray(torch.tensor(each, dtype=torch.uint8).numpy()) for each in prompt["images"]]
        return {"prompt_token_ids": prompt["tokens"], "multi_modal_data": {"image": images}}
    sound = {"prompt": "", "multi_modal_data": {"audio": (torch.tensor(prompt["sound"]).numpy(), 16_000)}}
    return {"encoder_prompt": sound, "decoder_prompt": {"prompt_token_ids": prompt["tokens"]}}


def _serve(job):
    seen = _watch_heedful()
    llm = start(job["arguments"])
    # vLLM reads its variables as it is first imported, which `start` does.
    import vllm

    report = {"captured": seen["captured"], "results": []}
    seen.clear()
    for prompts in job["rounds"]:
        requests = list(map(_request, prompts))
        if not job["tokens"]:
            report["results"] += [each.outputs.embedding for each in llm.embed(requests, use_tqdm=False)]
            continue
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=job["tokens"], ignore_eos=True, logprobs=0, detokenize=False
        )
        for each in llm.generate(requests, greedy, use_tqdm=False):
            tokens = list(each.outputs[0].token_ids)
            chances = [top[token].logprob for token, top in zip(tokens, each.outputs[0].logprobs, strict=True)]
            prompt = {"prompt": list(each.prompt_token_ids), "cached": each.num_cached_tokens}
            report["results"].append({"tokens": tokens, "log_probabilities": chances, **prompt})
    heedful.check_errors()
    accepted = [each.value for each in llm.get_metrics() if each.name == "vllm:spec_decode_num_accepted_tokens"]
    return report | {"seen": seen, "accepted_drafts": sum(accepted)}


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(json.dumps(_serve(json.loads(path.read_text()))))
    # An engine in this process takes seconds to shut down.
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)
