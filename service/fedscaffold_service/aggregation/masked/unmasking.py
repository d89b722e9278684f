"""Adds up the sites' masked words block by block, and takes their own masks off the sum."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self

import numpy as np

from fedscaffold._contract.manifest import FLOAT64, FLOATS, Array
from fedscaffold._contract.masks import CHECK_BYTES, Mask
from fedscaffold._contract.sums import Shapes
from fedscaffold._contract.words import WORD_DTYPES, Roster, from_words
from fedscaffold_service.algorithms import mathematics
from fedscaffold_service.rules import closing, totals
from fedscaffold_service.rules.records import Blob
from fedscaffold_service.store.blobs import frame_bytes, read_frame
from fedscaffold_service.tensors.layout import Block, Layout
from fedscaffold_service.tensors.reduction import SummedBlock
from fedscaffold_service.tensors.stored import StoredTensors
from fedscaffold_service.tensors.sums import layout_of_sums

BYTE = np.dtype(np.uint8)


@dataclass(frozen=True)
class Frame:
    """Words of one width, from the tensors of one block."""

    bits: int
    sizes: tuple[int, ...]
    scales: tuple[float, ...]
    sent_at: int
    """Where it lies in the upload."""
    stored_at: int

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.bits // 8


class WordFrames:
    """How the upload of a roster's sum is cut and stored. A layout of sums has no variates."""

    def __init__(self, layout: Layout, roster: Roster) -> None:
        manifest, sent, stored = layout.manifest, 0, 0
        self.all: list[Frame] = []
        self.of_block: dict[tuple[bool, int], list[Frame]] = defaultdict(list)
        """By whether they are of variates, and by the block's offset in a model."""
        sections = [(False, 0, manifest.uploaded, layout.uploaded)]
        if len(roster.bits) > len(manifest.uploaded):
            sections.append((True, len(manifest.uploaded), manifest.variates, layout.corrected))
        for are_variates, first, specs, blocks in sections:
            numbers = {spec.name: number for number, spec in enumerate(specs, first)}
            for block in blocks:
                pieces = zip((numbers[s.name] for s in block.tensors), block.sizes, strict=True)
                for bits, run in groupby(pieces, lambda piece: roster.bits[piece[0]]):
                    own, sizes = zip(*run, strict=True)
                    frame = Frame(bits, sizes, tuple(roster.scales[n] for n in own), sent, stored)
                    self.all.append(frame)
                    self.of_block[are_variates, block.offsets["model"]].append(frame)
                    sent, stored = sent + frame.nbytes, stored + frame_bytes(BYTE, frame.nbytes)

    @classmethod
    def of(cls, model: Layout, shapes: Shapes, roster: Roster) -> Self:
        """For sums of those shapes or, without any, for an update."""
        return cls(layout_of_sums(shapes) if shapes else model, roster)


@dataclass(frozen=True)
class Uploads:
    """All that the sum of a roster is made from."""

    number: int
    words: tuple[Blob | None, ...]
    seeds: tuple[bytes, ...] = field(repr=False)
    roster: Roster = field(compare=False)

    def add_up(self, stored: StoredTensors, frames: Sequence[Frame], divisor: float = 1.0) -> Array:
        parts = []
        for frame in frames:
            dtype = WORD_DTYPES[frame.bits]
            words = np.zeros(frame.nbytes // dtype.itemsize, dtype)
            for blob in self.words:
                words += read_frame(stored.blobs, blob or "", frame.stored_at, dtype, words.size)
            Mask(subtracted=self.seeds, offset=CHECK_BYTES + frame.sent_at).apply(words)
            factors = np.divide(frame.scales, divisor)
            spread = factors if len(factors) == 1 else np.repeat(factors, frame.sizes)
            parts.append(from_words(words, spread, frame.bits))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


@dataclass(frozen=True)
class EnrollmentPlan(totals.Plan):
    uploads: Uploads


@dataclass(frozen=True)
class EvaluationPlan(totals.EvaluationPlan):
    uploads: Uploads

    @property
    def blobs(self) -> list[Blob | None]:
        return list(self.uploads.words)


@dataclass(frozen=True)
class RoundPlan(closing.Plan):
    uploads: Uploads
    newcomers_weight: int
    """Of the counted members that have had the initial variate until now."""


def add_up_sums(
    stored: StoredTensors, plan: totals.Plan | totals.EvaluationPlan
) -> Iterator[Array]:
    assert isinstance(plan, EnrollmentPlan | EvaluationPlan)
    frames = WordFrames(layout_of_sums(plan.shapes), plan.uploads.roster)
    return (plan.uploads.add_up(stored, each) for each in frames.of_block.values())


class MaskedRoundSum:
    def __init__(self, stored: StoredTensors, layout: Layout, plan: closing.Plan) -> None:
        assert isinstance(plan, RoundPlan)
        self._stored, self._plan, self._roster = stored, plan, plan.uploads.roster
        self._frames = WordFrames(layout, self._roster).of_block
        self._weight = sum(self._roster.weights)
        names = (spec.name for spec in layout.manifest.uploaded)
        self._rates = dict(zip(names, self._roster.rates, strict=True))
        self.changes_variate_sum = len(self._roster.follows) > 0
        self.drifting: list[str] = []

    def of_block(self, number: int, block: Block, x: Array | None) -> SummedBlock:
        uploads, offset = self._plan.uploads, block.offsets["model"]
        has_variates = self.changes_variate_sum and block.is_corrected
        mean = variate_sum = None
        if x is not None or (has_variates and self._roster.sends_steps_alone):
            mean = uploads.add_up(self._stored, self._frames[False, offset], self._weight)
        if has_variates and mean is not None and self._roster.sends_steps_alone:
            rates = np.repeat([self._rates[spec.name] for spec in block.tensors], block.sizes)
            variate_sum = self._variate_sum(block, mean * -self._weight / rates)
        elif has_variates:
            gradients = uploads.add_up(self._stored, self._frames[True, offset])
            variate_sum = self._variate_sum(block, gradients)
        if block.kind == "buffer" and block.dtype != FLOAT64 and mean is not None and x is not None:
            mean = _moved_buffer(x, mean, block)
        return SummedBlock(mean, variate_sum, None)

    def _variate_sum(self, block: Block, gradients: Array) -> Array:
        """Each counted site has added its share of `gradients`, less its weight times c."""
        plan, stored, opened = self._plan, self._stored, self._plan.round
        assert opened is not None
        c = stored.round_variate(opened.variate, plan.algorithm.rounding(opened.number), block)
        mathematics.add_weighted(gradients, -self._weight, c)
        if plan.newcomers_weight and opened.variate.initial:
            initial = stored.variate(opened.variate.initial, block)
            mathematics.add_weighted(gradients, plan.newcomers_weight, initial)
        return gradients + stored.variate_sum(plan.variate_sum, block)


def _moved_buffer(x: Array, mean_step: Array, block: Block) -> Array:
    moved: Array
    if block.dtype in FLOATS:
        moved = np.clip(x.astype(np.float64) + mean_step, -block.largest, block.largest)
    else:
        moved = x.astype(np.int64) + np.rint(mean_step).astype(np.int64)
    return moved.astype(block.dtype)
