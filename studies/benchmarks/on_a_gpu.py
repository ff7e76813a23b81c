"""On a machine with an accelerator: run the device tests, then the yardstick on that device, and print one table.

    python studies/benchmarks/on_a_gpu.py YARDSTICK_FOLDER

Each figure is autoreg's loss on unseen rows over that of a hand-written Optuna search on the same device.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
TESTS = ["tests/devices", "tests/learners/torch/test_step.py", "tests/learners/torch/test_stack.py"]
# By suite and speed-up, the most that the loss may be.
AIMS = {"tables": {25: 0.87, 100: 0.92}, "deep": {10: 0.70}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("yardstick", type=Path, help="the folder that holds compare.py")
    parser.add_argument("--seeds", default="3")
    args = parser.parse_args()
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        parser.error("this machine has no accelerator that torch can use")
    if not (args.yardstick / "compare.py").is_file():
        parser.error(f"{args.yardstick} holds no compare.py")

    chosen = "accelerator and not second_device"
    failed = subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", chosen, *TESTS], cwd=ROOT).returncode
    sys.path.insert(0, str(args.yardstick.resolve()))
    import compare

    lines = ["| suite | share of the peer's time | loss | aim | late calls in the suite |", "| --- " * 5 + "|"]
    for suite, aims in AIMS.items():
        options = ["--device", accelerator.type, "--seeds", args.seeds, "--speedups", *map(str, aims)]
        found = compare.main(argv=[suite, *options])
        for speedup, aim in aims.items():
            lines.append(f"| {suite} | 1/{speedup} | {found[f'{speedup}x']:.3f} | {aim:.2f} | {found['late']} |")
    machine = f"torch {torch.__version__}, {torch.accelerator.device_count()} x {accelerator.type}"
    print(f"\n{machine}. The device tests {'FAILED' if failed else 'passed'}.", *lines, sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
