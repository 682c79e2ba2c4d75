"""A simulated eight-GPU server, and the real processes that tests start on it."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

TOTAL = 81559  # MiB, as on an H100
PATIENCE = 60  # seconds; only a failing test waits this long
USERS = (61001, 61002)
SHOW = ("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"')
STAY = ("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"; exec cat')  # touches no card: only the reservation protects it


def uuid(index):
    return f"GPU-a000000{index}-0000-4000-8000-00000000cafe"


def until(condition, what=lambda: ""):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never happened\n{what()}"
        time.sleep(0.02)
    return result


class Process(subprocess.Popen):
    def __init__(self, command, stem, **options):
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": err, "process_group": 0} | options
            super().__init__(list(map(str, command)), **options)

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def _shows(self, read, text):
        until(lambda: self.poll() is not None or text in read(), lambda: self.err)
        assert text in read(), self.err
        return self

    def says(self, text):
        return self._shows(lambda: self.err, text)

    def prints(self, text):
        return self._shows(lambda: self.out, text)

    def line(self):
        return self.prints("\n").out.splitlines()[0]

    def finish(self):
        self.stdin.close()
        return self.wait(PATIENCE)

    def result(self):
        assert self.finish() == 0, self.err
        return self.out.strip()

    def failure(self):
        assert self.finish() == 1, self.err
        assert "Traceback" not in self.err
        assert self.err.splitlines()[-1].startswith("error: ")
        return self.err.splitlines()[-1]


class Machine:
    def __init__(self, root, libraries, public_python):
        self.root = root
        self.state = root / "state"
        self.user = psutil.Process().username()
        self._gpus = root / "gpus"
        self._public_python = public_python
        self._started = []
        for folder in (root, self._gpus, self._gpus / "contexts"):
            folder.mkdir(exist_ok=True)
            folder.chmod(0o1777)
        self.driver()
        for index in range(8):
            self.card(index)
        # Without bytecode, each start takes thrice as long.
        hidden = ("CUDA_", "SLURM_", "HOTLAP_", "FORCE_COLOR", "COLUMNS", "PYTHONDONTWRITEBYTECODE")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
        self.env |= {
            "HOTLAP_STATE_DIR": str(self.state),
            "XDG_STATE_HOME": str(root / "home"),
            "SIMULATED_GPUS": str(self._gpus),
            "LD_LIBRARY_PATH": ":".join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])),
            "PYTHONPATH": ":".join(map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(":")))),
        }

    def driver(self, *flags):
        self._set("machine", " ".join(flags))

    def card(self, index, *flags, total=TOTAL, stray=0, graphics=0):
        """`stray` is memory, in MiB, that belongs to no listed process."""
        self._set(f"card{index}", " ".join(map(str, [total, stray, graphics, *flags])))

    def install(self, count, **settings):
        """Make it a machine with fewer cards."""
        for index in range(count):
            self.card(index, **settings)
        (self._gpus / f"card{count}").unlink()

    def only_free(self, *indices):
        for index in range(8):
            self.card(index, stray=0 if index in indices else 9000)

    def _set(self, name, text):
        draft = self._gpus / "draft"
        draft.write_text(text)
        draft.chmod(0o644)
        draft.replace(self._gpus / name)

    def contexts(self):
        """What nvidia-smi would list, read behind hotlap's back: {card: {pid: MiB}}."""
        found = {}
        for path in (self._gpus / "contexts").iterdir():
            with path.open("rb") as file:
                used = int.from_bytes(file.read(), sys.byteorder) // 2**20
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    card, pid = map(int, path.name.split("-"))
                    found.setdefault(card, {})[pid] = used
        return found

    def filled(self):
        return sorted(card for card, users in self.contexts().items() if max(users.values()) > TOTAL * 0.8)

    def start(self, *command, env=None, **options):
        stem = self.root / f"process{len(self._started)}"
        self._started.append(Process(command, stem, env=self.env | (env or {}), cwd=self.root, **options))
        return self._started[-1]

    def hotlap(self, *arguments, user=None, env=None, **options):
        if user is None:
            return self.start(sys.executable, "-m", "hotlap", *arguments, env=env, **options)
        python, variables = self._public_python()
        libraries = f"{variables['PYTHONHOME']}/lib:{self.env['LD_LIBRARY_PATH']}"
        env = variables | {"LD_LIBRARY_PATH": libraries, "XDG_STATE_HOME": str(self.root / f"home{user}")} | (env or {})
        return self.start(python, "-S", Path(__file__).with_name("as_user.py"), user, *arguments, env=env, **options)

    def grab(self, *arguments, run=SHOW, **options):
        return self.hotlap("grab", "--interval", "0.05", *arguments, "--", *run, **options)

    def python(self, code, **options):
        """`use_cards(mib)` is at hand for the code."""
        prelude = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); from job import use_cards\n"
        (self.root / f"program{len(self._started)}.py").write_text(prelude + code)
        return self.start(sys.executable, "-u", f"program{len(self._started)}.py", **options)

    def stranger(self, index, mib=122):
        """Someone who does not use hotlap, once they are on the card."""
        return self.start(*job(mib), env={"CUDA_VISIBLE_DEVICES": uuid(index)}).prints("cards")

    def status(self, **options):
        return json.loads(self.hotlap("status", "--json", **options).result())

    def states(self):
        return [gpu["state"] for gpu in self.status()["gpus"]]

    def keepers(self):
        processes = psutil.process_iter(["name", "cmdline"])
        return [
            process
            for process in processes
            if process.info["name"] == "hotlap-keep" and str(self.state) in (process.info["cmdline"] or [])
        ]

    def close(self):
        for process in self._started:
            if process.poll() is None:
                with suppress(psutil.Error):
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                process.send_signal(signal.SIGKILL)
            process.__exit__(None, None, None)  # closing its input also ends a job that it left behind
        for left in psutil.process_iter():  # what was detached
            with suppress(psutil.Error):
                if left.environ().get("SIMULATED_GPUS") == str(self._gpus):
                    left.kill()


def job(mib=1000):
    return sys.executable, "-S", Path(__file__).with_name("job.py"), mib
