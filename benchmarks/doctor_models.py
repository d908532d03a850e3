"""What the doctor finds in pretrained models, each in a small training script.

    python -m benchmarks.doctor_models            # for the doctor's page
    python -m benchmarks.doctor_models gpt2 detr  # only these

Needs timm and transformers, and downloads the models.
"""

import re
import subprocess
import sys

from . import doctor_scripts
from .doctor_scripts import SETUPS

_LEAK = re.compile(
    r"^(?:Model|Loss): .*? by (?P<size>\S+%).*?\n(?:  .*\n)*?"
    r"  The operation is (?P<operation>.*?), in (?P<module>.*)\.$",
    re.MULTILINE,
)


def finding(name: str) -> str:
    """The leaks in the report of the real command."""
    command = [sys.executable, "-m", "collatekit", "doctor", "--", doctor_scripts.__file__, name]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode == 0:
        return "no problems"
    leaks = _LEAK.findall(run.stdout)
    if run.returncode != 1 or not leaks:
        sys.exit(f"The doctor neither passed {name} nor sized a leak:\n{run.stdout}{run.stderr}")
    findings = [f"`{operation}` in {module}, by **{size}**" for size, operation, module in leaks]
    return "; ".join(findings).replace('"', "`")


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SETUPS):
        sys.exit(f"There is no script for {', '.join(unknown)}. Choose from {', '.join(SETUPS)}.")
    print("| model | how it is batched | what the doctor finds |")
    print("| --- | --- | --- |")
    for name in names or SETUPS:
        print(f"| {SETUPS[name].model} | {SETUPS[name].batching} | {finding(name)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
