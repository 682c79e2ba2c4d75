"""Answers what an output lacks, in this process or in jobs."""

import contextlib
import functools
from pathlib import Path

from hotlap.bench import session
from hotlap.bench.executors import Local, OnSlurm, Started, run_jobs
from hotlap.errors import HotlapError
from hotlap.gpus.jobs import interruptible
from hotlap.gpus.progress import say
from hotlap.gpus.text import duration, plain
from hotlap.serve.files.backlog import Backlog, read_backlog
from hotlap.serve.files.output import ANSWERS, KEPT, Output, open_output
from hotlap.serve.files.parts import Parts
from hotlap.serve.files.progress import Meter, Tally
from hotlap.serve.files.rows import Answer, decode_rows
from hotlap.serve.files.settings import Settings
from hotlap.serve.files.worker import Share, read_tally
from hotlap.serve.recipe import check


def answer_file(source: Path, path: Path, settings: Settings, resume: bool, executor: Local | OnSlurm | None) -> None:
    try:
        with interruptible(), open_output(path, settings, resume) as output, read_backlog(source, output) as backlog:
            meter = _answer(backlog, output, executor)
    except KeyboardInterrupt:
        say("interrupted: --resume goes on from here")
        raise
    except OSError as error:
        name = error.filename or path
        raise HotlapError(f"{name}: {error.strerror or error}. Mend that, and go on with --resume") from None
    speed = f"; {backlog.to_do:,} took {duration(meter.seconds)}, at {meter.speed}" if backlog.to_do else ""
    say(f"{path} has all {backlog.total:,} rows{speed}")
    if output.failed:
        count = f"{output.failed:,} of {backlog.total:,}"
        raise HotlapError(f'{count} rows have an "error" and no answer. The first is {plain(output.first_error, 400)}')


def _answer(backlog: Backlog, output: Output, executor: Local | OnSlurm | None) -> Meter:
    output.begin()
    output.append_from(Parts([output.run / KEPT]))
    output.file.flush()
    meter = Meter(backlog.total, backlog.to_do)
    if backlog.to_do:
        session.quiet_imports()
        from hotlap.serve.files.requests import remarks_on

        for remark in remarks_on(backlog.names):
            say(remark)
        with contextlib.closing(meter):
            if executor is None:
                _here(backlog, output, meter)
            else:
                _in_jobs(backlog, output, meter, executor)
    if output.count < backlog.total:
        raise HotlapError(f"row {output.count + 1:,} of {backlog.total:,} has not arrived: go on with --resume")
    output.finish()
    return meter


def _here(backlog: Backlog, output: Output, meter: Meter) -> None:
    settings = output.settings
    kept = Parts([output.run / KEPT])

    def store(answers: list[Answer], tally: Tally) -> None:
        for answer in answers:
            output.append(answer.fields)
            output.append_from(kept)
        output.file.flush()
        meter.update(tally)

    with session.working_on(settings.spec.device, functools.partial(check, settings, backlog.has_text)):
        from hotlap.serve.files.answering import answer_rows

        with backlog.path.open("rb") as lines:
            answer_rows(settings, backlog.has_text, decode_rows(lines), store)


def _in_jobs(backlog: Backlog, output: Output, meter: Meter, executor: Local | OnSlurm) -> None:
    """If a job fails, the others go on, and their answers wait in the run's folder."""
    check(output.settings, backlog.has_text)
    count = min(executor.parallel, backlog.to_do)
    shares = [Share(output.settings, backlog.has_text, str(backlog.path), start, count) for start in range(count)]
    parts = Parts([output.run / KEPT, *(output.run / str(index) / ANSWERS for index in range(count))])
    tallies: dict[Path, Tally] = {}
    failures: list[str] = []

    def look(one: Started[Share]) -> None:
        parts.look_again()
        output.append_from(parts)
        output.file.flush()
        if tally := read_tally(one.folder):
            tallies[one.folder] = tally
            meter.update(Tally(*map(sum, zip(*tallies.values(), strict=True))))
        if one.status:
            failures.append(one.job.ending)
            say(f"job {one.task.start + 1} of {count} failed: {one.job.ending}")

    run_jobs(shares, executor, output.run, look)
    if failures and output.count < backlog.total:
        raise HotlapError(f"{len(failures)} of {count} jobs failed ({failures[0]}): go on with --resume")
