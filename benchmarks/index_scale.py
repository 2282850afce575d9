"""Time and memory to index an ImageNet-sized list, and memory over all processes across 20 epochs with 4 workers."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import psutil
from harness import ROOT, find_data, finish, isolated, median_ratio, parser

from lockstep.data.sources.tables import table_splits

IDS = 1_000_000
ROWS = 1_280_000


def write_list(path: Path, rows: int) -> Path:
    with open(path, "w") as file:
        file.writelines(f"n{i % 1000:08d}/n{i % 1000:08d}_{i}.JPEG {i % 1000}\n" for i in range(rows))
    (path.parent / "n00000000").mkdir(exist_ok=True)
    (path.parent / "n00000000/n00000000_0.JPEG").touch()
    return path


def seconds_to_index(path: Path) -> float:
    started = time.perf_counter()
    table_splits(path, None, None, None)["all"]()
    return time.perf_counter() - started


def seconds_to_find(folder: Path) -> float:
    return seconds_to_index(folder / "ids.csv")


def write_ids(folder: Path, count: int) -> Path:
    """A table of bare ids, and a link for each in one of a thousand folders."""
    folder.mkdir()
    for part in range(1000):
        (folder / f"part_{part}").mkdir()
        (original := folder / f".{part}").touch()
        for number in range(part, count, 1000):
            (folder / f"part_{part}/id{number}.jpg").hardlink_to(original)
    (folder / "ids.csv").write_text("id,label\n" + "".join(f"id{number},{number % 7}\n" for number in range(count)))
    return folder


def measure_finding(scratch: Path) -> dict[str, float]:
    (few_s, few_mb), (many_s, many_mb) = (
        isolated(seconds_to_find, write_ids(scratch / str(count), count)) for count in (IDS // 10, IDS)
    )
    return {
        "find_seconds": round(many_s, 1),
        "find_ten_times_the_files": round(many_s / few_s, 1),
        "find_bytes_a_file": round((many_mb - few_mb) * 2**20 / (IDS - IDS // 10)),
    }


def memory_by_epoch(data: Path, scratch: Path) -> dict[int, float]:
    """The proportional set size, which counts a shared page once, in MB."""
    flags = ["--model", "test_resnet", "--epochs", "20", "--workers", "4", "--batch-size", "250", "--threads", "1"]
    flags += ["--data", str(data), "--output", str(scratch / "run"), "--cache-dir", str(scratch), "--no-report"]
    run = psutil.Popen([sys.executable, str(ROOT / "train.py"), *flags], stdout=subprocess.DEVNULL)
    samples: dict[int, list[float]] = {}
    while run.poll() is None:
        time.sleep(0.4)
        try:
            epoch = json.loads((scratch / "run/metrics.jsonl").read_text().splitlines()[-1])["epoch"]
            total = sum(process.memory_full_info().pss for process in (run, *run.children(recursive=True)))
        except (OSError, IndexError, ValueError, psutil.Error):
            continue
        samples.setdefault(epoch + 1, []).append(total / 2**20)
    return {epoch: statistics.median(values) for epoch, values in samples.items() if epoch <= 20}


def main() -> None:
    args = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        full, tenth = write_list(scratch / "full.txt", ROWS), write_list(scratch / "tenth.txt", ROWS // 10)
        times = [(seconds_to_index(full), seconds_to_index(tenth)) for _ in range(3)]
        tracemalloc.start()
        seconds_to_index(full)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        finding = measure_finding(scratch)
        memory = memory_by_epoch(find_data(args.data, "cifar10", "train"), scratch)
    figures = {
        "index_seconds": round(statistics.median(first for first, _ in times), 2),
        "peak_bytes_a_row": round(peak / ROWS, 1),
        "ten_times_the_rows": median_ratio(*zip(*times, strict=True)),
        "epoch_3_mb": round(memory[3]),
        "epoch_20_mb": round(memory[20]),
    }
    finish(figures | finding, args.json)


if __name__ == "__main__":
    main()
