"""Compares the simulator with a real GPU. On the GPU this records results, and in the simulator it compares its own."""

import argparse
import dataclasses
import sys
import zlib

import torch

from harness import E4M3, FP16, Backend, Case, MlaCase, RotaryCase, oracle, simulator
from harness.memory import bits
from harness.values import draw_values

PROMPT = Case([(200, 333)], heads=2, kv_heads=1)
STEP = Case([(1, 700), (1, 130), (2, 33)], heads=8, kv_heads=2, q_form="varlen", k_form="paged")
MLA_STEP = MlaCase([(1, 700), (1, 65)], k_form="paged", page_size=64)
# Two right kernels differ by as much as each errs. The same kernel must agree with itself better than that.
MAX_FRACTION_OF_ERROR = 0.5


def cases(backend):
    is_hopper = backend.name == "sm90"
    mla = MLA_STEP.but(dtype=FP16) if is_hopper else MLA_STEP
    return {
        "prefill": PROMPT,
        "prefill, causal, dim 64": PROMPT.but(causal=True, dim=64),
        "prefill, dim 256": PROMPT.but(dim=256),
        "prefill, score terms": PROMPT.but(softcap=5.0, alibi_slopes="h", mask="qk"),
        "prefill, FP8 cache": PROMPT.but(kv_dtype=E4M3),
        "prefill, short sums": PROMPT.but(dtype=E4M3) if is_hopper else PROMPT.but(dtype=FP16, accumulate="fp16"),
        "decode": STEP,
        "decode, FP8 cache": STEP.but(kv_dtype=E4M3),
        "decode, rotary": STEP.but(rotary=RotaryCase(keys="all")),
        "MLA": mla,
        "MLA, 128 heads": mla.but(heads=128),
        "MLA, FP8 cache": mla.but(kv_dtype=E4M3),
    }


def run(backend, case):
    """The inputs are drawn on the CPU, so that they are the same everywhere."""
    case = backend.adapt(case)
    values = draw_values(case, torch.device("cpu"))
    tensors = {name: value.to(backend.device) for name, value in vars(values).items() if torch.is_tensor(value)}
    call = backend.prepare(case, dataclasses.replace(values, **tensors))
    out, lse = (tensor.cpu() for tensor in call.check())
    inputs = zlib.crc32(b"".join(bits(tensor).numpy().tobytes() for tensor in (values.q, values.k, values.v)))
    error = float((out.double() - oracle.attention(case, values).out).norm())
    return {"work": f"{call.kernel}, on inputs {inputs:08x}", "out": out, "lse": lse, "error": error}


def record(backend, path):
    gpu = torch.cuda.get_device_properties(0)
    results = {name: run(backend, case) for name, case in cases(backend).items()}
    torch.save((gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor // 1024, results), path)


def compare(backend, path):
    sms, shared_kb, recorded = torch.load(path)
    gpu = simulator.Gpu(simulator.GPUS[backend.name].capability, sms, shared_kb)
    print(f"{backend.name:28}{'same bits':>12}{'difference / error':>20}{'LSE difference':>16}")
    failures = []
    for name, real in recorded.items():
        with simulator.running(gpu):
            simulated = run(backend, cases(backend)[name])
        same = float((bits(simulated["out"]) == bits(real["out"])).double().mean())
        share = float((simulated["out"].double() - real["out"].double()).norm()) / real["error"]
        print(f"{name:28}{same:12.2%}{share:20.3f}{float((simulated['lse'] - real['lse']).abs().max()):16.1e}")
        if simulated["work"] != real["work"]:
            failures.append(f"{name}: the GPU ran {real['work']}, and the simulator {simulated['work']}")
        elif not share <= MAX_FRACTION_OF_ERROR:
            failures.append(f"{name}: they differ by more than {MAX_FRACTION_OF_ERROR} of the GPU's own error")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=simulator.GPUS)
    parser.add_argument("recording", help="the file that the GPU writes and the simulator reads")
    arguments = parser.parse_args()
    (compare if simulator.IS_LOADED else record)(Backend(arguments.backend), arguments.recording)
