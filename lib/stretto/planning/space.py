"""The layouts that a job's keys leave open, and that train the same model as any other."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from stretto.comm.mesh import count_replicas
from stretto.config import TrainConfig
from stretto.data import split_into_micro_batches
from stretto.errors import StrettoError
from stretto.planning.blueprint import Blueprint
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.layout import Layout
from stretto.planning.overrides import overridden
from stretto.planning.pipeline import require_stageable
from stretto.planning.plan import Plan, needs_deepspeed, outline
from stretto.planning.rates import Rates
from stretto.planning.sublayers import all_sublayers

RECOMPUTE = ("none", "cheap", "full", "slice")
OVERLAPPED_SLICES = (1, 2, 3, 4, 6, 8)  # of tensor parallelism without a pipeline
STAGES = (1, 2, 4)  # on a rank
MOST_SLICES = 1024
# Wider groups send more than any network carries, so they are used only if a job names them.
MOST_TP = 16


class Space:
    """Making one refuses keys that no layout suits.

    A user's class may count on whole rows, on its micro-batch, or on having all of its weights. So it gets
    only replicas, unless the keys ask for more or it is `trusted`.
    """

    def __init__(
        self,
        config: TrainConfig,
        blueprint: Blueprint,
        hardware: Hardware,
        trusted: bool = False,
        models: dict[int, ModelFacts] | None = None,
    ) -> None:
        self.config, self.blueprint, self.hardware = config, blueprint, hardware
        self.models = {} if models is None else models  # by tp; each takes a build on the meta device
        count_replicas(hardware.ranks, config.parallel.least_tp, config.parallel.least_pp)
        self.narrowest = self.model(config.parallel.least_tp)
        self.is_open = trusted or (self.narrowest.builtin and not blueprint.args)
        self.meshes = self._meshes()

    def having(self, overrides: dict[str, Any], ranks: int | None = None, trusted: bool = False) -> "Space":
        """For the same model with other keys, or on more devices."""
        hardware = replace(self.hardware, ranks=ranks or self.hardware.ranks)
        return Space(overridden(self.config, overrides), self.blueprint, hardware, trusted, self.models)

    @cached_property
    def seq_len(self) -> int:
        assert self.config.data.seq_len
        return self.config.data.seq_len

    def model(self, tp: int) -> ModelFacts:
        if tp not in self.models:
            self.models[tp] = ModelFacts.of(self.blueprint, tp)
        return self.models[tp]

    def plan(self, layout: Layout) -> Plan:
        return outline(self.config, self.model(layout.tp), self.hardware, layout)

    def simplest(self, tp: int, pp: int, **given: Any) -> Layout:
        return Layout.simplest(self.config, self.model(tp), self.hardware.ranks, pp, **given)

    def zeros(self, tp: int, pp: int, recompute: str) -> list[int]:
        """The ZeRO stages, from the plainest."""
        parallel, plainest = self.config.parallel, self.simplest(tp, pp, recompute=recompute)
        if parallel.zero != "auto" or plainest.replicas == 1 or plainest.zero == 0:
            return [plainest.zero]
        # Stage 1 sends no more than stage 0 and updates less, so it can lose only if it hides less.
        unsharded = self.is_open and not (parallel.overlap_gather or parallel.offload)
        sharded = self.is_open and not plainest.is_staged and self._suits_deepspeed(tp)
        return [1, *[0] * unsharded, *[2, 3] * sharded]

    def recomputations(self, tp: int, pp: int) -> list[str]:
        """From the one that saves the least memory."""
        asked, model = self.config.train.recompute, self.model(tp)
        if asked != "auto" or not self.is_open:
            return ["none" if asked == "auto" else asked]
        in_steps, in_slices = "recompute" in model.options, not (model.unstageable or self._asks_deepspeed)
        return ["none", *["cheap", "full"] * in_steps, *["slice"] * in_slices]

    def sizes(self, layout: Layout, rates: Rates) -> Iterator[Layout]:
        """`layout` with ever fewer rows in a micro-batch, and in a pipeline then with ever more slices."""
        rows, slices, cuts = layout.micro_batch, layout.slices, self.config.parallel.slices == "auto"
        cuts &= layout.is_staged
        # Whoever recomputes slices wants them no larger than speed needs.
        largest = 1.5 * rates.efficient_tokens if layout.recompute == "slice" and cuts else math.inf
        while True:
            rows, _ = split_into_micro_batches(self.config.train.global_batch, rows, layout.replicas)
            tokens = rows * self.seq_len / slices
            is_finest = not cuts or tokens < 2 * rates.tokens[0] or 2 * slices > MOST_SLICES
            is_last = (rows == 1 and is_finest) or not (self.is_open or cuts)
            if tokens <= largest or is_last:
                yield layout._replace(micro_batch=rows, slices=slices)
            if is_last:
                return
            rows, slices = (math.ceil(rows / 2), slices) if rows > 1 else (1, 2 * slices)

    def variants(self, layout: Layout) -> list[Layout]:
        """`layout` with each count of stages if it has any, and else of slices."""
        parallel, rows = self.config.parallel, layout.micro_batch
        if layout.is_staged:
            most = (
                len(self.narrowest.parts) // layout.pp if layout.pp > 1 and parallel.stages == "auto" else 0
            )
            more = [count for count in STAGES if layout.stages < count <= most]
            return [layout._replace(stages=count) for count in (layout.stages, *more)]
        if (
            parallel.slices != "auto"
            or layout.tp == 1
            or not (self.is_open and "slices" in self.narrowest.options)
        ):
            return [layout]
        # Rows that do not divide evenly leave one slice waiting for another.
        counts = (n for n in OVERLAPPED_SLICES if n <= 2 or rows % n == 0 or n % rows == 0)
        return [layout._replace(slices=count) for count in counts]

    @property
    def _asks_deepspeed(self) -> bool:
        parallel = self.config.parallel
        return needs_deepspeed(parallel.zero if isinstance(parallel.zero, int) else 0, parallel.offload)

    def _suits_deepspeed(self, tp: int) -> bool:
        """It needs every rank to have a share of every kind of parameter."""
        return all(each.has_equal_shares for each in all_sublayers(self.blueprint.architecture, tp))

    def _meshes(self) -> list[tuple[int, int]]:
        """Each `tp` and `pp`. The first is the one that the keys name, where `auto` is 1."""
        parallel, ranks = self.config.parallel, self.hardware.ranks
        named = parallel.least_tp, parallel.least_pp
        self._require_possible(named[1])
        if not self.is_open:
            return [named]
        tps = (
            [tp for tp in range(1, MOST_TP + 1) if self._can_split(tp)]
            if parallel.tp == "auto"
            else [named[0]]
        )
        pps = range(1, len(self.narrowest.parts) + 1) if parallel.pp == "auto" else [named[1]]
        pps = [pp for pp in pps if ranks % pp == 0 and (pp == named[1] or self._is_possible(pp))]
        meshes = [(tp, pp) for tp in tps for pp in pps if ranks % (tp * pp) == 0]
        # A job that names a ZeRO stage wants replicas to divide its state between.
        if parallel.zero not in ("auto", 0):
            return [(tp, pp) for tp, pp in meshes if tp * pp < ranks] or meshes
        return meshes

    def _can_split(self, tp: int) -> bool:
        """Whether every rank gets some of each layer, and the first rank gets the most."""
        shape = self.blueprint.architecture
        if self._asks_deepspeed and not self._suits_deepspeed(tp):
            return False
        return tp <= shape.vocab_size and all(each.has_shares for each in all_sublayers(shape, tp))

    def _require_possible(self, pp: int) -> None:
        model = self.narrowest
        plan = self.plan(self.simplest(model.tp, pp))
        if plan.layout.is_staged:
            require_stageable(model, plan)

    def _is_possible(self, pp: int) -> bool:
        try:
            self._require_possible(pp)
        except StrettoError:
            return False
        return True
