"""Each process's peak memory as two CPU processes train ViT-B with AdamW, under DDP and under FSDP2.

The images are 32 px, so that weights, gradients and the optimizer's state decide it. `updates` is the peak up to the
last update. `whole` adds the validation and the checkpoint, for which the main process gathers the state.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile

from harness import ROOT, finish, parser

sys.path.append(str(ROOT / "tests"))
import sharding

FLAGS = "--model vit_base_patch16_224 --img-size 32 --epochs 1 --max-samples 32 --batch-size 8 --mixed-precision no"
# glibc would keep what is freed, where a card's allocator uses it again.
MEASURING = """
import atexit, resource
from lockstep.engine import learner
from lockstep.engine.hardware import runtime
runtime.keep_freed_memory = lambda: None
def report(name):
    print(f"\\n{name} peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}", flush=True)
update = learner.Learner.update
learner.Learner.update = lambda *arguments: (update(*arguments), report("updates"))[0]
atexit.register(report, "whole")
from lockstep.train import main
main()
"""


def measure(kind: str, folder: str) -> dict[str, int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "ACCELERATE_USE_CPU": "true"}
    group["MALLOC_MMAP_THRESHOLD_"] = "65536"
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", **(sharding.ENVIRONMENT if kind == "fsdp" else {})}
    code = (sharding.PRELUDE if kind == "fsdp" else "") + MEASURING
    command = [sys.executable, "-c", code, *FLAGS.split(), "--no-report", "--output", f"{folder}/{kind}"]
    environments = [os.environ | group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True) for own in environments]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"error: the run under {kind} failed.")
    return {
        f"{kind}_process_{rank}_{name}_mb": int(peak)
        for rank, output in enumerate(outputs)
        for name, peak in re.findall(r"(\w+) peak (\d+)", output)
    }


def main() -> None:
    args = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        finish(measure("ddp", folder) | measure("fsdp", folder), args.json)


if __name__ == "__main__":
    main()
