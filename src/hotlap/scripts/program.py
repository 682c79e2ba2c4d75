"""What a command line asks to run: a script, a module or an installed command. It needs no torch."""

import contextlib
import importlib.util
import os
import runpy
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hotlap.errors import HotlapError


@dataclass(frozen=True)
class Program:
    name: str
    key: str  # under which its results are kept
    arguments: Sequence[str]
    folder: Path | None  # where its imports are looked for first
    main: Callable[[], object]

    def run(self) -> None:
        with _started_as(self.name, self.arguments, self.folder):
            self.main()


def find_program(name: str, arguments: Sequence[str], is_module: bool) -> Program:
    if name in ("torchrun", "torch.distributed.run", "deepspeed") or [name, *arguments[:1]] == ["accelerate", "launch"]:
        raise HotlapError(
            f"{name} starts other processes, so put hotlap after it: torchrun --nproc_per_node 2 -m hotlap run "
            "train.py, or accelerate launch -m hotlap run train.py"
        )
    if is_module:
        return _module(name, arguments)
    is_bare = Path(name).name == name and not name.endswith(".py")
    if is_bare and not Path(name).is_file():
        return _command(name, arguments)
    return _script(Path(name), arguments)


def rank() -> int | None:
    """Of this process, if a launcher has started several."""
    own, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return int(own) if own.isdecimal() and size.isdecimal() and int(size) > 1 else None


def _script(script: Path, arguments: Sequence[str]) -> Program:
    try:
        script.open("rb").close()
    except OSError as error:
        raise HotlapError(f"cannot read {script}: {error.strerror}. Give a Python script, then its arguments") from None
    main = partial(runpy.run_path, str(script), run_name="__main__")
    return Program(str(script), str(script.resolve()), arguments, script.resolve().parent, main)


def _module(name: str, arguments: Sequence[str]) -> Program:
    if name.endswith(".py") or not all(name.split(".")):
        raise HotlapError(f'-m takes a module\'s name, like lm_eval, and got "{name}": for a script, leave -m out')
    with _started_as(name, arguments, Path.cwd()):  # Looking for a module imports the packages around it.
        try:
            spec = importlib.util.find_spec(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            spec = None
        if spec is None:
            raise HotlapError(f"there is no module {name}: install it beside hotlap, or start in the folder above it")
        if spec.submodule_search_locations is not None and not importlib.util.find_spec(f"{name}.__main__"):
            raise HotlapError(f"{name} is a package without __main__.py: give one of its modules")
    main = partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
    return Program(name, spec.origin or name, arguments, Path.cwd(), main)


def _command(name: str, arguments: Sequence[str]) -> Program:
    from importlib import metadata  # It would slow the start of every command.

    for entry in metadata.entry_points(group="console_scripts", name=name):
        return Program(name, entry.value, arguments, None, partial(_exit_with, entry.load))
    if name.startswith("python"):
        raise HotlapError(f"hotlap runs the script itself: leave {name} out")
    if found := shutil.which(name):
        raise HotlapError(f"{found} is not a Python command of hotlap's environment: install both in the same one")
    raise HotlapError(f"cannot read {name}: give a Python script, an installed command, or -m and a module")


def _exit_with(load: Callable[[], Callable[[], int | str | None]]) -> None:
    sys.exit(load()())


@contextlib.contextmanager
def _started_as(name: str, arguments: Sequence[str], folder: Path | None) -> Iterator[None]:
    argv = sys.argv
    path = list(sys.path)
    sys.argv = [name, *arguments]
    if folder is not None:
        sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.argv = argv
        sys.path[:] = path
