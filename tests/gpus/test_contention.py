"""Thirty requests of mixed sizes from two users, some killed at random."""

import json
import math
import random
import time

from .machine import USERS, until

# The witness locks are the test's own, so a card given twice shows whatever hotlap believes.
JOB = """
import fcntl, os, sys, time
cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
witnesses = [open(f"witness{card}") for card in cards]
for witness in witnesses:
    fcntl.flock(witness, fcntl.LOCK_EX | fcntl.LOCK_NB)
print([os.getuid(), len(cards), time.monotonic()], flush=True)
time.sleep(float(sys.argv[1]))
print(time.monotonic(), flush=True)
"""


def test_no_card_is_given_twice_order_is_kept_and_every_survivor_runs(machine, as_root, public_python):
    chance = random.Random(3)
    machine.only_free()
    for card in range(8):
        (machine.root / f"witness{card}").touch()
        (machine.root / f"witness{card}").chmod(0o644)
    sizes = [chance.choice([1, 1, 1, 2, 2, 3, 4, 5, 8]) for _ in range(30)]
    users = [chance.choice(USERS) for _ in sizes]
    grabs = []
    for size, user in zip(sizes, users, strict=True):
        run = [public_python()[0], "-S", "-c", JOB, chance.uniform(0.1, 0.8)]
        grabs.append(machine.grab("--n", size, "--interval", 0.3, run=run, user=user).says("waiting"))
    assert [entry["pid"] for entry in machine.status(user=USERS[0])["queue"]] == [grab.pid for grab in grabs]

    machine.only_free(*range(8))
    killed = {}
    for turn in range(8):
        # By progress, not by the clock, and near the head: that is where requests hold, hand over and run.
        until(lambda turn=turn: sum(grab.poll() is not None for grab in grabs) >= 3 * turn)
        time.sleep(chance.uniform(0, 0.4))
        if alive := [grab for grab in grabs if grab.poll() is None]:
            victim = chance.choice(alive[:4])
            killed.setdefault(victim, time.monotonic())
            victim.kill()

    starts, ends = {}, {}
    for grab, size, user in zip(grabs, sizes, users, strict=True):
        assert grab.finish() in ((0, -9) if grab in killed else (0,)), grab.err
        assert "Traceback" not in grab.err
        lines = [json.loads(line) for line in grab.out.splitlines()]
        assert grab in killed or len(lines) == 2
        if lines:
            assert lines[0][:2] == [user, size]
        starts[grab] = lines[0][2] if lines else math.inf
        ends[grab] = min([*lines[1:], killed.get(grab, math.inf)])
    assert len(killed) >= 4

    # A request may start only if that leaves enough for every earlier one that is still there.
    for place, grab in enumerate(grabs):
        now = starts[grab]
        owed = [
            size
            for other_place, (other, size) in enumerate(zip(grabs, sizes, strict=True))
            if ends[other] > now and (other_place <= place or starts[other] <= now)
        ]
        assert sum(owed) <= 8, f"request {place} overtook another"

    until(lambda: not machine.contexts())
    status = machine.status(user=USERS[1])
    assert (status["queue"], {gpu["state"] for gpu in status["gpus"]}) == ([], {"free"})
