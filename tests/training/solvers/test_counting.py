import subprocess
import sys

import pytest
import torch

import torchlinear as tl

# The children are forked, so that torch is imported once.
RANKS = """
import torch, torch.distributed as dist, torchlinear as tl

def work(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 3), rank=rank, world_size=3)
    model = tl.HMM(3, [4, "gaussian"])
    result = tl.Trainer(tl.Counting(), run_dir=None).fit(model, torch.load("shards")[rank])
    torch.save((model.state_dict(), result.objective), f"rank{rank}")
    dist.destroy_process_group()

tl.HMM, tl.Trainer
torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


@pytest.mark.heavy
def test_ranks_with_uneven_and_empty_shards_count_as_one_process_does(monkeypatch):
    torch.manual_seed(0)
    batches = [(torch.randint(4, (size, 5, 2)), torch.randint(3, (size, 5))) for size in (7, 2, 4)]
    torch.save([[], batches[:2], batches[2:]], "shards")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    subprocess.run([sys.executable, "-c", RANKS], check=True, timeout=300)
    model = tl.HMM(3, [4, "gaussian"])
    result = tl.Trainer(tl.Counting(), run_dir=None).fit(model, batches)
    for rank in range(3):
        torch.testing.assert_close(
            torch.load(f"rank{rank}"), (model.state_dict(), result.objective), rtol=1e-6, atol=1e-6
        )
