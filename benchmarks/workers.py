"""Runs cases in several processes, which compile at the same time and then take turns at timing.

Compiling takes longer than timing. And a kernel that faults or hangs takes only its own process with it.
"""

import contextlib
import importlib.metadata
import multiprocessing
import os
import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import jax
import torch

import jax_mla
from benchmarks.case import OURS, Case, Subject, describe
from benchmarks.trial import Trial, release_memory

_JAX_MEMORY_SHARE = 0.5  # Of the GPU, for all workers together. torch holds the inputs in the rest.
_PATIENCE_SECONDS = 90


class _Bench:
    """What a worker does on request."""

    def __init__(self, extras: bool):
        self.extras = extras
        self.trial: Trial | None = None

    def machine(self) -> dict[str, Any]:
        if not torch.cuda.is_available():
            raise RuntimeError("the benchmarks need an NVIDIA GPU")
        versions = {module.__name__: str(module.__version__) for module in (jax_mla, jax, torch)}
        for peer in ("nvidia-cudnn-cu13", "sgl-flash-mla", "fa3-fwd"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[peer] = importlib.metadata.version(peer)
        return {"device": jax.devices()[0].device_kind, "versions": versions}

    def prepare(self, case: Case) -> None:
        self.trial = trial = Trial(case)
        for name, build in (
            trial.workload.contenders | (trial.workload.extras if self.extras else {})
        ).items():
            trial.enter(name, partial(build, Subject(jax_mla)))
            if name != OURS and {OURS, name} <= trial.chains.keys():
                trial.check(OURS, trial.chains[name], name)
        torch.cuda.synchronize()

    def time(self) -> dict[str, Any]:
        assert self.trial
        return self.trial.time()

    def release(self) -> None:
        self.trial = None
        release_memory()


def _serve(pipe: Connection, extras: bool) -> None:
    bench = _Bench(extras)
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send(getattr(bench, method)(*arguments))
        except Exception as error:
            traceback.print_exc()
            pipe.send(RuntimeError(f"{error!r:.300}"))


class _Worker:
    def __init__(self, extras: bool):
        self.extras = extras
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.extras), daemon=True)
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def ask(self, method: str, *arguments: Any) -> "_Worker":
        with contextlib.suppress(OSError):  # `answer` reports a death.
            self.pipe.send((method, *arguments))
        return self

    def answer(self) -> Any:
        """What the method returned, or an exception. After one, the process is fresh: CUDA's errors stick."""
        try:
            in_time = self.pipe.poll(_PATIENCE_SECONDS)
            answer = self.pipe.recv() if in_time else TimeoutError(f"no answer in {_PATIENCE_SECONDS} s")
        except (EOFError, OSError):
            answer = RuntimeError("the process died")
        if isinstance(answer, Exception):
            self.stop()
            self._start()
        return answer


class Workers:
    def __init__(self, count: int, extras: bool):
        os.environ.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)  # JAX refuses the old name beside the new.
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(_JAX_MEMORY_SHARE / count)
        self.workers = [_Worker(extras) for _ in range(count)]

    def _all(self, method: str) -> list[Any]:
        return [worker.answer() for worker in [worker.ask(method) for worker in self.workers]]

    def machine(self) -> dict[str, Any]:
        """The card and the versions."""
        first, *_ = self._all("machine")
        if isinstance(first, Exception):
            raise SystemExit(str(first))
        return first

    def measure(self, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(cases), len(self.workers)):
            batch = cases[start : start + len(self.workers)]
            busy = [worker.ask("prepare", case) for worker, case in zip(self.workers, batch, strict=False)]
            failures = [worker.answer() for worker in busy]
            # The GPU is idle now, and only the worker that is being timed will use it.
            for worker, case, failure in zip(busy, batch, failures, strict=True):
                result = failure or worker.ask("time").answer()
                if isinstance(result, Exception):
                    result = {"case": describe(case), "microseconds": {}, "problems": [str(result)]}
                yield result
            self._all("release")

    def close(self) -> None:
        for worker in self.workers:
            worker.stop()
