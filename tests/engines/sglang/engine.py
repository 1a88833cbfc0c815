"""Runs a real SGLang engine on the CPU, and reports what it generated and what reached heedful."""

import collections
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

# SGLang reads these as it is imported. Without an address, it opens a socket towards a public server to find one.
os.environ |= {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_USE_CPU_ENGINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "PYTHONPATH": os.pathsep.join(sys.path),
}
_FLAGS = (
    "--attention-backend heedful --device cpu --dtype float32 --skip-tokenizer-init --grammar-backend none "
    "--disable-overlap-schedule --context-length 512 --max-total-tokens 2048 --max-running-requests 4 "
    "--mem-fraction-static 0.8 --cuda-graph-bs-decode 1 4 --log-level error"
)
# Importing SGLang takes longer than a test, so all the engines descend from one process that has done so.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["sglang.srt.entrypoints.engine", "sglang.srt.models.registry", "scheduler"])


def run(model, rounds, tokens, flags="", like_gpu=True, spawn=False):
    """Generates `tokens` for each prompt of each round in turn. With `spawn`, the scheduler starts afresh, as usual."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = ["--model-path", str(model), *_FLAGS.split(), *flags.split()]
        process = _PROCESSES.Process(target=_serve, args=(folder, arguments, rounds, tokens, like_gpu, spawn))
        process.start()
        process.join()
        if process.exitcode != 0:
            raise RuntimeError((folder / "log").read_text()[-6000:])
        seen = collections.Counter((folder / "seen").read_text().splitlines())
        return json.loads((folder / "results").read_text()), seen


def _serve(folder, arguments, rounds, tokens, like_gpu, spawn):
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
    # The usual rendezvous listens on every address, as does the search for its port. This one uses no port.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / "rendezvous").as_uri()
    arguments += ["--nccl-port", "1"]

    import scheduler
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    if not spawn:
        multiprocessing.set_start_method("fork", force=True)
        multiprocessing.set_start_method = lambda method, force: None
    Engine.run_scheduler_process_func = scheduler.Scheduler(folder / "seen", like_gpu)
    engine = Engine(server_args=prepare_server_args(arguments))
    # SGLang mixes no decode into a prefill whose requests ask for log-probabilities.
    wants_chances = "--enable-mixed-chunk" not in arguments
    greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    results = []
    try:
        for prompts in rounds:
            for answer in engine.generate(input_ids=prompts, sampling_params=greedy, return_logprob=wants_chances):
                about = answer["meta_info"]
                chances = [each[0] for each in about.get("output_token_logprobs", [])]
                results.append(about | {"tokens": answer["output_ids"], "log_probabilities": chances})
    finally:
        engine.shutdown()
    (folder / "results").write_text(json.dumps(results))
