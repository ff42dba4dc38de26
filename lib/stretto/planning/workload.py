"""The time and memory of a pipeline's actions, predicted from the model's shape and the hardware's rates."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.comm.pipe import OUTBOX
from stretto.nn.costs import ATTENTION_BACKWARD, Arithmetic
from stretto.overlap.pipeline import Stage, Work, Workload, chains_of, units_of
from stretto.overlap.pipeline.scheduler import INBOX
from stretto.overlap.split import split
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import block_values, head_values, local_widths, state, step_values
from stretto.planning.rates import Rates

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class _Unit(NamedTuple):
    tokens: int
    slices: int
    pairs: float  # of a query and a key that it sees, if each row is one document
    continues: bool  # a row of the unit before


class Costs:
    """For the micro-batches and slices of `plan`. Arrays have one entry for each part of the model."""

    def __init__(self, model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> None:
        self.model, self.plan, self.seq_len, self.rates = model, plan, seq_len, rates
        self.shape, self.size = model.blueprint.architecture, plan.dtype.itemsize
        parts = model.parts
        self.is_step = np.array([0, *[1] * (len(parts) - 2), 0])
        whole = np.array([part.arithmetic for part in parts], dtype=float)
        blocks = Arithmetic(*(self.is_step @ whole))
        self.horizon = blocks.horizon(rates.attention / max(rates.matmul))
        self.matmuls, self.trained, self.attention = whole.T / plan.tp
        if plan.precision == "fp8":  # those matmuls make their weights' gradients themselves
            self.trained = np.maximum(
                self.trained, self.matmuls * [bool(p.local_trained > p.local_frozen) for p in parts]
            )
        self.state = [state(plan, part.local_trained, part.local_frozen) for part in parts]
        # Bytes for each token.
        self.stream = self.size * self.shape.hidden_size / plan.tp
        self.history = self.size * 2 * local_widths(self.shape, plan.tp)[1] * (self.attention > 0)
        self.factors = self.size * np.array([part.factors for part in parts]) * bool(plan.deferred_gradients)
        values = [
            step_values(self.shape, plan, plan.recompute, part.arithmetic.attention > 0, part.feeds)
            for part in parts
        ]
        self.activations = self.size * self.is_step * values
        self.units = self._units()
        self.chains = chains_of([unit.continues for unit in self.units])
        self.largest = max(unit.tokens for unit in self.units)

    def seconds_by_part(self) -> np.ndarray:
        """For one micro-batch."""
        return np.sum([self._seconds(unit) for unit in self.units], (0, 1))

    def least_bytes_by_part(self) -> np.ndarray:
        chain = max(sum(self.units[unit].tokens for unit in chain) for chain in self.chains)
        live = self.largest if self.plan.recompute == "slice" else chain
        history = self._stored_tokens() * self.history * (1 + 4 / self.size)
        return np.array([sum(needs.values()) for needs in self.state]) + live * self.activations + history

    def workload(self, stages: Sequence[Stage], micro_batches: int) -> Workload:
        starts = [stage.parts.start for stage in stages]
        work = [self._work(index, chain, starts) for chain in self.chains for index in chain]
        loss = [float(np.sum(self._seconds(unit), 0)[-1]) for unit in self.units]
        wire = [self.rates.latency + unit.tokens * self.stream / self.rates.link for unit in self.units]
        shifts = range(0, micro_batches * len(work), len(work))
        return Workload(
            [stage.rank for stage in stages],
            [range(shift + chain.start, shift + chain.stop) for shift in shifts for chain in self.chains],
            work * micro_batches,
            loss * micro_batches,
            wire * micro_batches,
        )

    def fixed_memory(self, stages: Sequence[Stage], rank: int) -> dict[str, float]:
        """The bytes that a rank needs whatever the schedule, by what they hold."""
        own = [stage.parts for stage in stages if stage.rank == rank]
        parts = [part for span in own for part in span]
        needs = {name: sum(self.state[part][name] for part in parts) for name in self.state[0]}
        stored, messages = self._stored_tokens(), 2 * INBOX * len(own) + OUTBOX if len(stages) > 1 else 0
        # The gradients of a chain's keys and values, in fp32, and one layer's joined for its attention.
        history = stored * (self.history[parts].sum() * 4 / self.size + 2 * self.history.max())
        passing = self.size * self.largest * 0.5 * block_values(self.shape, self.plan, "none")
        if rank == stages[-1].rank:
            slices = max(unit.slices for unit in self.units)
            passing = max(passing, self.size * sum(head_values(self.model, self.plan, self.largest, slices)))
        return needs | {"activations": float(history + passing + messages * self.largest * self.stream)}

    def _units(self) -> list[_Unit]:
        rows = range(0, self.plan.micro_batch * self.seq_len + 1, self.seq_len)
        cuts = split(rows, self.plan.slices, self.horizon)
        units = []
        for slices in units_of(len(cuts) - 1, self.plan.tp):
            start, stop = cuts[slices.start], cuts[slices.stop]
            pairs = self._pairs_before(stop) - self._pairs_before(start)
            units.append(_Unit(stop - start, len(slices), pairs, start % self.seq_len > 0))
        return units

    def _pairs_before(self, token: int) -> float:
        def within_row(length: int) -> float:
            reach = min(length, self.shape.window or length)
            return reach * (length - reach / 2)

        rows, rest = divmod(token, self.seq_len)
        return rows * within_row(self.seq_len) + within_row(rest)

    def _stored_tokens(self) -> int:
        """The most whose keys and values a chain stores for its later units."""
        return max(self._stored_by(chain) for chain in self.chains)

    def _stored_by(self, chain: range) -> int:
        return sum(self.units[unit].tokens for unit in chain[:-1])

    def _seconds(self, unit: _Unit) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Forward, its recomputation as an action of its own, backward, and the weights' gradients."""
        plan, rates = self.plan, self.rates
        per_multiply = unit.tokens / rates.matmul_on(max(unit.tokens // unit.slices, 1))
        matmuls, attention = self.matmuls * per_multiply, self.attention * unit.pairs / rates.attention
        forward, backward = matmuls + attention, matmuls + ATTENTION_BACKWARD * attention
        host = rates.host * unit.slices
        # A GPU works while its host goes on. A CPU is its own host.
        combined = np.maximum if plan.hardware.device == "cuda" else np.add
        forward, backward = combined(forward, host), combined(backward, host)
        again, weights = self.is_step * forward, self.trained * per_multiply
        if plan.recompute == "full":
            backward = backward + again
        if not plan.deferred_gradients:
            backward, weights = backward + weights, 0 * weights
        is_recomputed = plan.recompute == "slice" and (plan.pp > 1 or len(self.chains) < len(self.units))
        return forward, again * is_recomputed, backward, weights

    def _work(self, index: int, chain: range, starts: Sequence[int]) -> list[Work]:
        """Of one unit in each stage."""
        unit = self.units[index]

        def by_stage(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(np.append(values[:-1], 0), starts)  # the head is an action of its own

        forward, again, backward, weights = map(by_stage, self._seconds(unit))
        if index == chain[-1]:
            again[-1] = 0  # its backward comes next
        # A stage holds its input and its output, and a chain's history from its first unit on.
        graph = unit.tokens * (by_stage(self.activations) + self.stream)
        recomputed = graph * (again > 0)
        kept = unit.tokens * self.stream + graph - recomputed
        kept[-1] += unit.tokens * self.stream  # what waits for the head, and then its gradient
        if index == chain[0]:
            kept += self._stored_by(chain) * by_stage(self.history)
        factors = unit.tokens * by_stage(self.factors) * (weights > 0)
        columns = np.stack([forward, backward, kept, weights, factors, again, recomputed], 1)
        return list(itertools.starmap(Work, columns.tolist()))
