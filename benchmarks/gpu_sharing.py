"""Measures GPU sharing on a real, idle card, and checks the figures against their targets.

    python benchmarks/gpu_sharing.py [--gpu 0] [--queue 100] [--only STEP]

It takes about two minutes, uses a state folder of its own, and exits with 1 if a target is missed.
"""

import argparse
import ctypes
import importlib.util
import itertools
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pynvml

MIB = 2**20
LIMIT = 300.0  # seconds for the whole run
HOTLAP = [sys.executable, "-m", "hotlap"]

# A CUDA program that owes nothing to hotlap: notes how it found the card, takes a share of it, and stays.
PROGRAM = """
import ctypes, json, sys, pynvml
pynvml.nvmlInit()
card = pynvml.nvmlDeviceGetHandleByIndex(int(sys.argv[1]))
before = pynvml.nvmlDeviceGetMemoryInfo(card, version=pynvml.nvmlMemory_v2)
others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(card))
cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
amount = int(before.total * float(sys.argv[2]))
error = (
    cuda.cuInit(0)
    or cuda.cuDeviceGet(ctypes.byref(device), 0)
    or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(amount))
)
print(json.dumps({"used": before.used, "others": others, "amount": amount, "error": error}), flush=True)
sys.stdin.read()
"""

TORCH = """
import json, subprocess, sys, torch, hotlap
from hotlap.gpus.watch import watch_card
with hotlap.claim(gpus=[sys.argv[1]], timeout=5):
    torch.ones(1, device="cuda").item()
    uuid = str(torch.cuda.get_device_properties(0).uuid)
    with watch_card(uuid) as alone:
        torch.ones(1, device="cuda").item()
    with watch_card(uuid) as visited:
        visitor = subprocess.Popen(["sh", "-c", '(sleep 1 | "$@") &', "sh", *sys.argv[2:]], stdout=subprocess.PIPE)
        visitor.stdout.read()
try:
    with hotlap.claim(timeout=0):
        late = "no error"
except hotlap.HotlapError as error:
    late = str(error)
print(json.dumps({"alone": alone.shared, "visited": visited.shared, "late": late}), flush=True)
"""


class Stuck(Exception):
    """A step never reached the state that it waits for."""


class Run:
    def __init__(self, index: int, folder: Path) -> None:
        self.deadline = time.monotonic() + LIMIT
        self.index = index
        self.folder = folder
        self.card = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.logs: dict[subprocess.Popen[bytes], Path] = {}
        self.missed = 0

    def check(self, what: str, figure: str, met: bool) -> None:
        print(f"{'ok    ' if met else 'MISSED'} {what}: {figure}", flush=True)
        self.missed += not met

    def start(self, name: str, command: list[str], **variables: str) -> subprocess.Popen[bytes]:
        log = self.folder / f"{name}.log"
        env = os.environ | variables
        env |= {"HOTLAP_STATE_DIR": str(self.folder / "state"), "XDG_STATE_HOME": str(self.folder)}
        if command[:3] == HOTLAP:
            # With bytecode, as after `pip install`, even where the checkout or the libraries have none.
            env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(self.folder / "bytecode")}
        with log.open("w") as file:
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file, stderr=file, env=env)
        self.logs[process] = log
        return process

    def grab(self, name: str, *arguments: str) -> subprocess.Popen[bytes]:
        return self.start(name, [*HOTLAP, "grab", "--gpus", str(self.index), *arguments])

    def program(self, share: float) -> list[str]:
        return [sys.executable, "-c", PROGRAM, str(self.index), str(share)]

    def until(self, what: str, condition: Callable[[], object], patience: float = 10) -> float:
        began = time.monotonic()
        while not condition():
            if time.monotonic() > min(began + patience, self.deadline):
                raise Stuck(f"waited {time.monotonic() - began:.1f} s for {what}")
            time.sleep(0.01)
        return time.monotonic() - began

    def line(self, process: subprocess.Popen[bytes], text: str, patience: float = 10) -> str:
        def found() -> list[str]:
            return [line for line in self.logs[process].read_text().split("\n")[:-1] if text in line]

        self.until(f"{text!r} in {self.logs[process].name}", lambda: process.poll() is not None or found(), patience)
        if not found():
            raise Stuck(f"{self.logs[process].stem} ended with {process.returncode} before printing {text!r}")
        return found()[0]

    def used(self) -> float:
        """The share of the card's memory."""
        memory = pynvml.nvmlDeviceGetMemoryInfo(self.card, version=pynvml.nvmlMemory_v2)
        return memory.used / memory.total

    def diagnose(self) -> None:
        listed = [(each.pid, each.usedGpuMemory) for each in pynvml.nvmlDeviceGetComputeRunningProcesses(self.card)]
        print(f"--- the card: {self.used():.1%} used, by {listed}")
        for process, log in self.logs.items():
            if not log.stem.startswith(("other", "start")) or (process.poll() or 0) > 0:
                print(f"--- {log.stem} (pid {process.pid}, exit {process.poll()})\n{log.read_text()[-1200:]}", end="")

    def stop(self) -> None:
        for process in self.logs:
            process.kill()
        for process in self.logs:
            process.communicate()
        self.logs.clear()


def core_shares(pids: list[int], seconds: float) -> list[float]:
    clocks = [ctypes.c_int() for _ in pids]
    for pid, clock in zip(pids, clocks, strict=True):
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise Stuck(f"pid {pid} has no CPU clock")
    before = [time.clock_gettime(clock.value) for clock in clocks]
    began = time.monotonic()
    time.sleep(seconds)
    spent = [time.clock_gettime(clock.value) - start for clock, start in zip(clocks, before, strict=True)]
    return [amount / (time.monotonic() - began) for amount in spent]


def start_up(run: Run, _: int) -> None:
    for arguments in (["status"], ["grab", "--help"]):
        traced = run.start("start", [*HOTLAP, *arguments], PYTHONPROFILEIMPORTTIME="1")
        run.line(traced, "hotlap.cli.grab")
        traced.wait(15)
        torch = any(line.split("|")[-1].strip() == "torch" for line in run.logs[traced].read_text().splitlines())
        times, failures = [], 0
        for _ in range(5):
            began = time.perf_counter()
            failures += run.start("start", [*HOTLAP, *arguments]).wait() != 0
            times.append(time.perf_counter() - began)
        median = statistics.median(times)
        run.check(
            f"`hotlap {' '.join(arguments)}` takes under 0.5 s, without torch",
            f"{median:.2f} s (median of 5), torch imported: {torch}, failures: {failures}",
            median < 0.5 and not torch and not failures,
        )


def hand_over(run: Run, _: int) -> None:
    busy = run.start("busy", run.program(0.05), CUDA_VISIBLE_DEVICES=pynvml.nvmlDeviceGetUUID(run.card))
    run.line(busy, '"error": 0')
    grab = run.grab("grab", "--otime", "3", "--", *run.program(0.95))
    said = run.line(grab, "waiting for 1 GPU")
    (share,) = core_shares([grab.pid], 5)
    run.check("it waits behind a busy process", said[:220], grab.poll() is None and run.used() < 0.2)
    run.check("a waiting request uses under 1% of a core", f"{share:.2%}", share < 0.01)

    busy.communicate(timeout=10)
    delay = run.until("the hold", lambda: run.used() > 0.8)
    run.check("it holds within 1.5 s of that process's exit", f"{delay:.2f} s, {run.used():.0%} of memory", delay < 1.5)
    holders = psutil.Process(grab.pid).children()
    show_in_nvidia_smi(run, [holder.name() for holder in holders])
    (share,) = core_shares([holders[0].pid], 1)
    load = pynvml.nvmlDeviceGetUtilizationRates(run.card).gpu
    print(f"       the hold uses {share:.2%} of a core; the driver reports {load}% load")

    job = json.loads(run.line(grab, '"amount"'))
    figure = f"{job['used'] // MIB} MiB used, {job['others']} processes"
    run.check("the job finds the card completely free", figure, job["used"] < 10 * MIB and not job["others"])
    run.check(
        "the job allocates 95% of it", f"{job['amount'] // MIB} MiB, CUDA status {job['error']}", not job["error"]
    )


def long_queue(run: Run, queue: int) -> None:
    run.line(run.grab("owner", "cat"), "reserved")
    waiters: list[subprocess.Popen[bytes]] = []
    for length in sorted({min(10, queue), queue}):
        while len(waiters) < length:
            waiters.append(run.grab(f"other{len(waiters)}", "true"))
            if len(waiters) % (os.cpu_count() or 1) == 0:
                run.line(waiters[-1], "waiting")
        for waiter in waiters:
            run.line(waiter, "waiting")
        shares = core_shares([waiter.pid for waiter in waiters], 10)
        figure = f"{statistics.mean(shares):.2%} on average, {max(shares):.2%} at most"
        run.check(f"each of {length} waiters uses under 1% of a core", figure, max(shares) < 0.01)
    times = []
    for _ in range(5):
        began = time.perf_counter()
        status = run.start("status", [*HOTLAP, "status"])
        status.wait(15)
        times.append(time.perf_counter() - began)
    run.line(status, f"pid {waiters[-1].pid}:")
    median = statistics.median(times)
    run.check(f"`hotlap status` takes under 1 s with {queue} waiters", f"{median:.2f} s (median of 5)", median < 1)


def shared_list(run: Run, _: int) -> None:
    """Each job takes the 20 GB that it declares, and notes when it comes and goes."""
    total = pynvml.nvmlDeviceGetMemoryInfo(run.card).total
    events = shlex.quote(str(run.folder / "events"))
    work = f"sleep 8 | {shlex.join([sys.executable, str(run.folder / 'program.py')])}"
    line = f"echo 1 >>{events}; {work} {run.index} {20e9 / total} | grep '\"error\": 0' && echo -1 >>{events}\n"
    (run.folder / "program.py").write_text(PROGRAM)
    (run.folder / "jobs").write_text(line * 6)
    options = ["--memory", "20GB", "--jobs", str(run.folder / "jobs"), "--log", str(run.folder / "logs")]
    summary = run.line(run.grab("list", *options), "of 6 succeeded", patience=90)
    most = max(itertools.accumulate(map(int, (run.folder / "events").read_text().split())))
    fit = int(total // (20e9 + 1.5 * 2**30))
    met = most == min(fit, 6) and summary.startswith("6 of 6")
    run.check(f"six listed jobs of 20 GB run {fit} at a time", f"{most} at a time, {summary}", met)


def show_in_nvidia_smi(run: Run, names: list[str]) -> None:
    if not shutil.which("nvidia-smi"):
        run.check("the hold shows in nvidia-smi", "nvidia-smi is not on PATH", False)
        return
    memory, listed = (
        subprocess.run(
            ["nvidia-smi", "-i", str(run.index), query, "--format=csv,noheader"],
            capture_output=True,
            text=True,
            timeout=5,
        ).stdout.strip()
        for query in ("--query-gpu=memory.used", "--query-compute-apps=pid,process_name,used_memory")
    )
    figure = f"{memory}; processes: {listed or 'none listed'}; in ps: {', '.join(names)}"
    run.check("the hold shows in nvidia-smi, by name", figure, "hotlap-hold" in listed)


def killed_waiter(run: Run, _: int) -> None:
    grab = run.grab("killed", "--otime", "60", "true")
    run.line(grab, "starting after")
    held = run.used()
    grab.kill()
    delay = run.until("the card to empty", lambda: run.used() < 0.002)
    run.check("kill -9 ends a hold", f"from {held:.0%} to empty in {delay:.2f} s", held > 0.8)


def with_torch(run: Run, _: int) -> None:
    if importlib.util.find_spec("torch") is None:
        print("       torch is not installed: claim was not tried")
        return
    program = run.start("torch", [sys.executable, "-c", TORCH, str(run.index), *run.program(0.01)])
    found = json.loads(run.line(program, '"late"', patience=25))
    run.check("claim works after `import torch`, and refuses after CUDA", found["late"][:60], "before" in found["late"])
    figure = f"alone: {found['alone']}, with a visitor: {found['visited']}"
    run.check("a shared card is noticed", figure, (found["alone"], found["visited"]) == (False, True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", type=int, default=0, help="the index of an idle card, as in nvidia-smi")
    parser.add_argument("--queue", type=int, default=100, help="the length of the long queue")
    steps = {step.__name__: step for step in (start_up, hand_over, long_queue, shared_list, killed_waiter, with_torch)}
    parser.add_argument("--only", choices=steps, help="run this step alone")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            pynvml.nvmlInit()
            run = Run(options.gpu, Path(folder))
        except pynvml.NVMLError as error:
            sys.exit(f"error: can't reach GPU {options.gpu} ({error}): use a machine where nvidia-smi shows it")
        print(f"{pynvml.nvmlDeviceGetName(run.card)}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        for step in [steps[options.only]] if options.only else steps.values():
            missed = run.missed
            try:
                run.until("an idle card", lambda: run.used() < 0.002, patience=5)
                step(run, options.queue)
            except (Stuck, subprocess.TimeoutExpired, psutil.Error, pynvml.NVMLError, OSError) as error:
                run.check(step.__name__.replace("_", " "), str(error), False)
            finally:
                if run.missed > missed:
                    run.diagnose()
                run.stop()
    return 1 if run.missed else 0


if __name__ == "__main__":
    sys.exit(main())
