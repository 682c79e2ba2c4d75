"""A seeded storm of whole, shared and listed requests, from two users and both versions, with kills and stops."""

import json
import random
import shlex
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from .machine import TOTAL, USERS, until

CROWD = 12  # requests under way at a time

# The witness is the test's own: a job locks a byte for each GiB that it was promised, and all of them for a whole card.
# Its launcher may have ended or been killed, and it has none of hotlap's descriptors.
WITNESS = f"""
import fcntl, os, subprocess, sys, time
gib, seconds, role = int(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
if role == "launcher":
    subprocess.Popen([sys.executable, "-S", *sys.argv[:3], "worker"], start_new_session=True)
    sys.exit(time.sleep(seconds / 2))
def take(file, start, length):
    try:
        return fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, length, start) is None
    except OSError:
        return False
def note(event):
    with open("events", "a") as events:
        events.write(event + "\\n")
files = [open(f"witness{{card}}", "r+") for card in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
for file in files:
    got, end = 0, 0
    while got < gib and end < {TOTAL // 1024}:
        got, end = got + take(file, end, 1), end + 1
    if got < gib or not (gib or take(file, 0, 0)):
        note("overfilled" if gib else "twice")
    if end > gib:
        note("beside another")
note("ran")
time.sleep(seconds)
"""


class Storm:
    def __init__(self, machine, python, released, seed):
        self.machine = machine
        self.python = python
        self.released = released
        self.chance = random.Random(seed)
        self.aim = random.Random(seed)  # What it draws from depends on timing, which must not change the requests.
        self.grabs = []
        self.harmed = set()
        self.stopped = []  # with the moment at which each goes on
        self.tally = Counter()
        for name in ("events", *(f"witness{card}" for card in range(8))):
            (machine.root / name).touch()
            (machine.root / name).chmod(0o666)
        (machine.root / "witness.py").write_text(WITNESS)

    def run(self, requests, blows):
        while self.tally["requests"] < requests:
            until(lambda: self._resume() or len(self._alive()) < CROWD, self._state)
            self._submit(requests - self.tally["requests"])
            while self.tally["blows"] < blows * self.tally["requests"] // requests and self._alive():
                self._strike()
        while alive := len(self._alive()):
            until(lambda: self._resume() or len(self._alive()) < alive, self._state)
        until(lambda: self._resume() or not self.stopped)
        until(self._is_calm, self._state)
        return self.tally + Counter((self.machine.root / "events").read_text().splitlines())

    def _submit(self, most):
        chance = self.chance
        kind = chance.choice(["old"] * 3 + ["whole"] * 3 + ["shared"] * 6 + ["listed"])
        gib = chance.choice([8, 20, 35]) if kind == "shared" or (kind == "listed" and chance.random() < 0.5) else 0
        options = ["--n", chance.choice([1, 1, 1, 2] if gib else [1, 1, 2, 3, 5]), "--interval", 0.1]
        options += ["--memory", f"{gib}GiB"] if gib else []
        lines = min(most, chance.randint(2, 6)) if kind == "listed" else 1
        roles = ["worker"] if kind == "old" else ["worker", "worker", "launcher"]
        commands = [
            [str(self.python), "-S", "witness.py", str(gib), f"{chance.uniform(0.2, 2):.2f}", chance.choice(roles)]
            for _ in range(lines)
        ]
        if kind == "listed":
            path = self.machine.root / f"list{len(self.grabs)}"
            path.write_text("\n".join(map(shlex.join, commands)))
            options += ["--jobs", path]
        else:
            options += ["--", *commands[0]]
        env = self.released if kind == "old" else {}
        self.grabs.append(self.machine.hotlap("grab", *options, user=chance.choice(USERS), env=env))
        self.tally.update({"requests": lines, kind: lines})

    def _strike(self):
        time.sleep(self.aim.uniform(0, 0.3))
        grab = self.aim.choice(self._alive()[:8] or self.grabs[-1:])
        number = self.aim.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP, signal.SIGSTOP])
        with suppress(psutil.Error):
            root = psutil.Process(grab.pid)
            victim = self.aim.choice([root, *(child for child in root.children() if child.name() == "python")])
            if number == signal.SIGSTOP:
                self.stopped.append((victim, time.monotonic() + self.aim.uniform(0.2, 2)))
            else:
                self.harmed.add(grab)
            victim.send_signal(number)
            self.tally["blows"] += 1

    def _resume(self):
        for victim, moment in list(self.stopped):
            if time.monotonic() >= moment:
                self.stopped.remove((victim, moment))
                with suppress(psutil.Error):
                    victim.resume()

    def _alive(self):
        return [grab for grab in self.grabs if grab.poll() is None]

    def _is_calm(self):
        status = self.machine.status()
        is_free = not status["queue"] and {gpu["state"] for gpu in status["gpus"]} == {"free"}
        return is_free and not self.machine.keepers() and not self.machine.contexts()

    def _state(self):
        return json.dumps(self.machine.status(), indent=1)
