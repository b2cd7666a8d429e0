import re
import runpy
import sys
from pathlib import Path

import peft  # noqa: F401  (so that the ranks start with it loaded)
import pytest
import torch
import transformers

from harness import outcomes
from trainer_kit import save_tiny_model

EXAMPLES = Path(__file__).parent.parent / "examples"


def script(rank, world, argv):
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


def printed_losses(name, *argv, world):
    results = outcomes(script, [str(EXAMPLES / name), *map(str, argv)], world=world, group=False, seconds=120)
    assert all(result.ok for result in results), "".join(result.report for result in results)
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss ([\d.]+)", results[0].output)}


def test_the_quick_start_learns_the_same_on_one_rank_and_on_two():
    alone, sharded = (printed_losses("quickstart.py", world=world) for world in (1, 2))
    assert sharded == pytest.approx(alone, abs=1e-3)
    assert sharded[100] < sharded[0] / 4


def test_the_lora_example_resumes_on_fewer_ranks_and_exports_what_it_learned(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    first = printed_losses("lora.py", base, tmp_path / "out", 3, world=2)
    second = printed_losses("lora.py", base, tmp_path / "out", 6, world=1)
    assert list(first) == [1, 2, 3] and list(second) == [4, 5, 6]
    tokens = torch.tensor(
        [transformers.AutoTokenizer.from_pretrained(base).encode("Rank 0 holds its own rows of every weight.")]
    )
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    assert exported(tokens, labels=tokens).loss < second[6] < first[3] < first[1]
