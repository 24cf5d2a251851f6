"""Tests whether the values of a function that cannot be traced depend on the tiling.

On each axis in turn, samples are stepped whole and as two tiles with their halos. If one step does
not depend on the tiles, neither do many. A function is refused only for a difference that survives
small random changes to the sample (jitter), which random draws and rounding errors do not.

Some functions are wrong only for some values, such as a velocity that is too high for the depth.
The probe leaves those trials pending, and each sweep settles them on its own chunk's data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._backends.protocol import Array
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.refusals import DependsOnTile, keeps_state, past_bare_edge
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._kernels.stencil.state import require_stateless
from dask_devbuf.array._stencil.comparison import NEAR, SampleError, Stepper, gaps_of
from dask_devbuf.array._stencil.real_samples import bounds_of, clipped, windows
from dask_devbuf.array._stencil.samples import (
    SHORT_AXIS,
    HostArray,
    ProbeSample,
    cut_axes,
    jittered,
    samples_for,
    scaled,
    with_ramp,
)

#: A random difference keeps its sign through this many jitters in about one cell of 10**12.
REPEATS = 40
#: The most trials per axis that are kept, to be repeated within the range of the real data.
MOST_PENDING = 8


class Trial(NamedTuple):
    """A sample whose tiled result differs, with what all the samples of its axis have shown."""

    sample: ProbeSample
    #: The largest difference in the middle of a tile, as a share of the values.
    noise: float
    #: Whether so many samples differ, and only near the cut, that rounding cannot be the cause.
    is_certain: bool = False


@dataclass
class Findings:
    #: The new dtypes of the fields that change. Empty if the function raised on every sample.
    dtypes: dict[int, DType] = field(default_factory=dict)
    #: Trials that show a dependence on the tile, but on values that the real data may never have.
    pending: list[Trial] = field(default_factory=list)
    #: Whether only real data can show how far the function reads.
    needs_data: bool = False

    @property
    def is_settled(self) -> bool:
        return not (self.pending or self.needs_data)


class Probe:
    """Runs a function on samples, and raises a ValueError if its values depend on the tiles."""

    def __init__(self, scheme: Scheme, upload: Callable[[HostArray], Any]) -> None:
        self._scheme, self._stepper = scheme, Stepper(scheme, upload)
        self._random = np.random.default_rng(0)

    @np.errstate(all="ignore")
    def check(self, dtypes: Sequence[DType], ends: Sequence[tuple[int, int]]) -> Findings:
        """Probe on synthetic samples. *ends* has each axis's first and last chunk length."""
        scheme = self._scheme
        if not scheme.shape:
            return Findings()
        for longest in dict.fromkeys([SHORT_AXIS, max(SHORT_AXIS, *scheme.shape)]):
            for sample in samples_for(scheme, dtypes, 0, longest, ends[0]):
                try:
                    findings = Findings(self._step_twice(sample))
                except SampleError:
                    continue
                for axis in cut_axes(scheme):
                    samples = samples_for(scheme, dtypes, axis, longest, ends[axis])
                    self._judge(self._trials(list(samples)), findings)
                # A scalar field may be the width of a filter.
                findings.needs_data |= not all(any(each.spans) for each in scheme.fields)
                return findings
        return Findings(needs_data=True)

    @np.errstate(all="ignore")
    def settle(self, findings: Findings, pieces: Sequence[Sequence[Array]]) -> bool:
        """Finish the check on real data. *pieces* has each field's chunk and then its halos.

        Returns False if the function raises on every sample and every part of the chunks.
        """
        trials, parts = [], list[ProbeSample]()
        if findings.pending:
            bounds = list(map(bounds_of, pieces))
            trials += [t._replace(sample=clipped(t.sample, bounds)) for t in findings.pending]
        for axis in cut_axes(self._scheme) if findings.needs_data else ():
            more = list(windows(self._scheme, [own[0] for own in pieces], axis))
            trials += self._trials(more)
            parts += more
        for trial in trials:
            if refusal := self._refusal(trial):
                raise refusal
        return bool(findings.dtypes) or not parts or any(map(self._accepts, parts))

    def _accepts(self, sample: ProbeSample) -> bool:
        with suppress(SampleError):
            self._stepper.compare(sample)
            return True
        return False

    def _step_twice(self, sample: ProbeSample) -> dict[int, DType]:
        first, second = (self._stepper.step(sample.fields) for _ in range(2))
        require_stateless(self._scheme.func, lambda: self._stepper.step(sample.fields))
        for i in () if self._scheme.seed else first.keys() & second.keys():
            size = abs(gaps_of(first[i], np.zeros_like(first[i]))).max(initial=0)
            # A sum over several threads may round differently each time.
            if (abs(gaps_of(first[i], second[i])) > 1e-5 * size).any():
                raise keeps_state()
        return {i: values.dtype for i, values in first.items()}

    def _trials(self, samples: list[ProbeSample]) -> list[Trial]:
        found = []
        for sample in samples:
            with suppress(SampleError):
                difference = self._stepper.compare(sample)
                # Jitter leaves exact values alone, so it cannot break ties in their plateau.
                is_tied = sample.exact and sample.has_plateaus and difference.noise()
                if difference.gaps.any() and not is_tied:
                    found.append((sample, difference))
        # Rounding and random draws show all over a tile. Reading too far shows only near its ends.
        noise = max((difference.noise() for _, difference in found), default=0)
        is_certain = not noise and len({id(x.fields) for x, _ in found if not x.has_plateaus}) >= 3
        return [Trial(x, noise, is_certain) for x, each in found if each.beyond(noise).any()]

    def _judge(self, trials: list[Trial], findings: Findings) -> None:
        """Raise if the function is wrong for any data; otherwise add the doubts to *findings*."""
        pending: dict[int, tuple[Trial, ValueError]] = {}
        for trial in trials:
            fields = trial.sample.fields
            is_small = all((abs(x) <= 1).all() for x in fields if x.dtype.kind in "iuf")
            is_extra = not is_small and (id(fields) in pending or len(pending) == MOST_PENDING)
            if is_extra or not (refusal := self._refusal(trial)):
                continue
            if self._reach_follows_data(trial):
                findings.needs_data = True
                break
            if is_small:
                raise refusal
            pending[id(fields)] = trial, refusal
        refusals = [refusal for _, refusal in pending.values()]
        if refusals and not any(isinstance(refusal, DependsOnTile) for refusal in refusals):
            # A filter is too wide for its depth even if the data never passes its threshold.
            raise refusals[0]
        findings.pending += [trial for trial, _ in pending.values()]

    def _refusal(self, trial: Trial) -> ValueError | None:
        try:
            difference = self._stepper.compare(trial.sample)
            cells = self._stable(trial, np.sign(difference.gaps) * difference.beyond(trial.noise))
        except SampleError:
            return None
        if not cells.any():
            return None
        scheme, axis = self._scheme, trial.sample.axis
        depth, from_cut = scheme.depths[axis], difference.from_cut[cells]
        if not difference.is_far[cells].any():
            if scheme.edge_cells(axis) and (difference.from_end[cells] < depth).all():
                return past_bare_edge(axis)
            if (from_cut < NEAR).any():
                reach = depth + 1 + from_cut[from_cut < NEAR].max()
                return ValueError(
                    f"depth is {depth} on axis {axis}, but func reads at least {reach} cells away, "
                    "or treats the ends of its tile apart: pass a larger depth, or for position, "
                    "a mask as a field"
                )
        return DependsOnTile(
            f"reads far beyond its depth of {depth} on axis {axis}, or depends on position or on "
            "all of its tile"
        )

    def _stable(self, trial: Trial, signs: HostArray) -> HostArray:
        """Mark the cells whose difference keeps its sign in *signs* through every jitter."""
        # Rounding decides ties between integers. Jittering the integers removes the ties, but also
        # hides how far a function that counts cells reads.
        integers = not trial.is_certain
        for _ in range(REPEATS):
            if not signs.any():
                break
            try:
                again = self._stepper.compare(jittered(trial.sample, self._random, integers))
            except SampleError:
                if not integers:
                    raise
                integers = False
                continue
            if again.gaps.shape != signs.shape:
                raise SampleError
            signs = signs * (np.sign(again.gaps) == signs) * again.beyond(trial.noise)
        return np.asarray(signs != 0)

    def _reach_follows_data(self, trial: Trial) -> bool:
        """Whether a field, such as a velocity or a coordinate, sets how far the function reads."""
        sample, noise = trial.sample, trial.noise
        is_alone = len(sample.fields) == 1
        for i, x in enumerate(sample.fields):
            if is_alone and x.dtype.kind != "f":
                return False
            if not is_alone and self._extent(with_ramp(sample, i), noise) == "none":
                return True
            if self._extent(scaled(sample, i, 2.0**-24), noise) == "none":
                factors = (2.0**power for power in (*range(-20, 1), 8))
                extents = {self._extent(scaled(sample, i, by), noise) for by in factors}
                if {"near", "far"} <= extents:
                    return True
        return False

    def _extent(self, sample: ProbeSample, noise: float) -> str:
        """Say how far from the cut the tiled result differs: "none", "near" or "far"."""
        try:
            difference = self._stepper.compare(sample)
        except SampleError:
            # The function may have indexed beyond its tile.
            return "far"
        if not (cells := difference.beyond(noise)).any():
            return "none"
        is_far = difference.is_far & (
            abs(difference.gaps) > abs(difference.gaps[cells]).max() / 1e3
        )
        return "far" if is_far.any() else "near"
