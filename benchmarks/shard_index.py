"""Times the indexing of some shards and of ten times as many, each with an empty cache, and then a second opening."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import webdataset
from harness import find_data, finish, isolated, median_ratio, parser, photo_rows

from lockstep.config.settings import SourceSettings
from lockstep.data.sources.opening import open_source

SAMPLES = 500  # a shard


def opening_seconds(folder: Path) -> list[float]:
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            started = time.perf_counter()
            open_source(str(folder), SourceSettings(cache_dir=cache))["all"]()
            seconds.append(time.perf_counter() - started)
    return seconds


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--shards", type=int, default=10)
    flags.add_argument("--repeats", type=int, default=3)
    args = flags.parse_args()
    photos = sorted((path for path, _ in photo_rows(find_data(args.data, "imagenet", "list.txt"))), key=_size)
    with tempfile.TemporaryDirectory() as scratch:
        first = Path(scratch, "first.tar")
        with webdataset.TarWriter(str(first)) as writer:
            for number in range(SAMPLES):
                writer.write({"__key__": str(number), "jpg": photos[number % 10].read_bytes(), "cls": number % 10})
        counts = {Path(scratch, "few"): args.shards, Path(scratch, "many"): 10 * args.shards}
        for folder, count in counts.items():
            folder.mkdir()
            for number in range(count):
                shutil.copy(first, folder / f"{number:05d}.tar")
        rounds = [[isolated(opening_seconds, folder)[0] for folder in counts] for _ in range(args.repeats)]
    few, many = ([each[place][0] for each in rounds] for place in range(2))
    samples = 10 * args.shards * SAMPLES
    figures = {
        "shard_index_growth": median_ratio(many, few),
        "shard_index_samples_per_s": round(samples / statistics.median(many)),
        "shard_reopen_samples_per_s": round(samples / statistics.median(each[1][1] for each in rounds)),
    }
    finish(figures, args.json)


def _size(path: Path) -> int:
    return path.stat().st_size


if __name__ == "__main__":
    main()
