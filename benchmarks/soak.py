"""Run random histories, as histories.py has them, until there have been a thousand kills."""

import argparse
import itertools
import shutil
import tempfile
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from .common import table
from .histories import History
from .victim import SERVER

EVENTS = 14  # in each history


def run_history(seed: int) -> Counter[str]:
    folder = Path(tempfile.mkdtemp(prefix=f"samebits-history{seed}-"))
    history = History(folder, seed)
    try:
        history.run(EVENTS)
    except Exception:
        print(f"history {seed} failed, and is kept in {folder}:\n{traceback.format_exc()}", flush=True)
        return history.tally + Counter(["histories", "histories that failed"])
    shutil.rmtree(folder)
    return history.tally + Counter(["histories"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--at_once", type=int, default=2, help="histories side by side")
    parser.add_argument("--seed", type=int, default=0, help="of the first history")
    args = parser.parse_args()
    SERVER.set_forkserver_preload(["benchmarks.victim", "benchmarks.histories", "torch._dynamo"])
    seeds, tally = itertools.count(args.seed), Counter({"histories that failed": 0})
    with ThreadPoolExecutor(args.at_once) as pool:
        running = {pool.submit(run_history, next(seeds)) for _ in range(args.at_once)}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for history in done:
                tally.update(history.result())
                if tally["kills"] < args.kills:
                    running.add(pool.submit(run_history, next(seeds)))
    table("Random histories.", ["", "count"], [[name, n] for name, n in sorted(tally.items())])
    raise SystemExit(bool(tally["histories that failed"]))


if __name__ == "__main__":
    main()
