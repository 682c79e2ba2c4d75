import torch

from hotlap.bench.meters import take_peak_memory
from hotlap.tuning.meters import peak_bytes


def test_measuring_a_candidate_does_not_hide_the_peak_of_tuning(monkeypatch):
    allocator, gpu = {"now": 100, "peak": 900}, torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: allocator["now"])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: allocator["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: allocator.update(peak=allocator["now"]))
    assert [peak_bytes(lambda: allocator.update(peak=130), gpu) for _ in range(2)] == [30, 30]
    assert [take_peak_memory(gpu) for _ in range(2)] == [900, 100]
