"""Sets a run up, new or resumed, and sees it through."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from stretto.comm.mesh import Mesh, build_mesh, gather, on_first_rank
from stretto.config import TrainConfig
from stretto.data import Loader, Rows, Tokenizer, load_tokenizer, prepare
from stretto.errors import StrettoError
from stretto.ops import fp8
from stretto.planning import probe
from stretto.planning.blueprint import Blueprint
from stretto.planning.estimate import flops_per_token
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.plan import Plan, make_plan, model_options
from stretto.planning.summary import summary
from stretto.runtime.faults import stop_requests
from stretto.runtime.progress import announce
from stretto.training import run_folder
from stretto.training.checkpoint import Checkpoints
from stretto.training.engines import Engine, build_engine
from stretto.training.loop import Loop, NotFinite
from stretto.training.metrics import recording
from stretto.training.profiling import traced
from stretto.training.samples import complete


def train(config: TrainConfig, accepted: Callable[[], None] = lambda: None) -> bool:
    """Train in the initialised world, or as one process. Returns False if a signal ended the run early."""
    with build_mesh(config.device, config.parallel.tp, config.parallel.timeout) as mesh:
        return _train(config, mesh, accepted)


def _train(config: TrainConfig, mesh: Mesh, accepted: Callable[[], None]) -> bool:
    config.run_dir = gather(config.run_dir, mesh.control)[0]  # a name with the time in it differs by rank
    trainer = Trainer.of(config, mesh)  # bad input is refused before the folder is touched
    with run_folder.locked(Path(config.run_dir), mesh):
        checkpoints = Checkpoints(config.run_dir, mesh, config.checkpoint.keep)
        done, info = trainer.open(checkpoints)
        accepted()
        link = trainer.settle_slices(resumed=done > 0)
        trainer.summarise(link)
        engine = trainer.build()
        checkpoints.restore(engine)
        if done >= config.train.steps:
            announce(f"{config.run_dir} has reached step {done}. Raise train.steps to train it further.")
        else:
            announce(f"Resuming after step {done}." if done else "Starting a new run.")
            done = trainer.advance(engine, checkpoints, done, info)
            announce(f"Saved step {done} in {config.run_dir}.")
    finished = done >= config.train.steps
    if finished:
        trainer.sample(engine)
    else:
        announce(f"Stopped on request. The same command resumes after step {done}.")
    engine.release()
    return finished


@dataclass
class Trainer:
    config: TrainConfig
    mesh: Mesh
    blueprint: Blueprint
    facts: ModelFacts
    plan: Plan
    tokenizer: Tokenizer
    rows: Rows
    valid: Rows | None

    @classmethod
    def of(cls, config: TrainConfig, mesh: Mesh) -> "Trainer":
        tokenizer = load_tokenizer(config.tokenizer)
        blueprint = Blueprint.of(config, tokenizer)
        facts = ModelFacts.of(blueprint, mesh.tp)
        # The ranks may have different cards, and must still follow one plan.
        hardware = Hardware.weakest(gather(Hardware.of(mesh.device, mesh.world), mesh.control))
        plan = make_plan(config, facts, hardware)
        if plan.precision == "fp8":
            fp8.require(mesh.device)
        rows = prepare(config.data, tokenizer, "train")
        valid = prepare(config.data, tokenizer, "valid")
        assert rows is not None
        if len(set(gather(rows.fingerprint, mesh.control))) > 1:
            raise StrettoError(
                "data.train has different contents on different nodes. Give all the same files."
            )
        return cls(config, mesh, blueprint, facts, plan, tokenizer, rows, valid)

    def open(self, checkpoints: Checkpoints) -> tuple[int, dict[str, Any]]:
        """Start the folder, or check that it holds this run. Returns the steps done and the run's record."""
        folder, saved = Path(self.config.run_dir), checkpoints.latest()
        info = run_folder.describe_run(self.config, self.blueprint, self.rows)
        if saved is None:
            on_first_rank(self.mesh, lambda: run_folder.start(self.config, self.blueprint, self.tokenizer))
            return 0, info
        run_folder.check_same_run(folder, saved.info, info)
        return saved.step, {**info, "id": saved.info["id"]}

    def settle_slices(self, resumed: bool) -> str | None:
        """Complete the plan with its slice count, and store it. Returns what was measured, if anything.

        The count changes rounding and dropout, so a resume keeps it where it can.
        """
        config, mesh, link = self.config, self.mesh, None
        if self.plan.needs_probe:
            slices = None
            if resumed:
                slices = on_first_rank(mesh, lambda: run_folder.stored_slices(config, self.plan))
            if slices is None:
                timings = probe.measure(self.blueprint, self.plan, config.data.seq_len, mesh)
                slices, link = timings.slices, timings.describe()
            self.plan = make_plan(config, self.facts, self.plan.hardware, slices)
        on_first_rank(mesh, lambda: run_folder.store_plan(config, self.plan))
        return link

    def summarise(self, link: str | None) -> None:
        details = {"data": self.rows.summary(), "validation": self.valid.summary() if self.valid else "none"}
        if self.valid and (shared := self.rows.sources & self.valid.sources):
            details["validation"] += f"\nnot held out: {len(shared)} of its files are also in data.train"
        if link:
            details["link"] = link
        announce(summary(self.config, self.facts, self.plan, details))

    def build(self) -> Engine:
        config, plan, mesh = self.config, self.plan, self.mesh
        torch.manual_seed(config.train.seed)  # for a user's class, which draws its own initial values
        model = self.blueprint.build(mesh.tp_group, **model_options(config, self.facts, plan))
        fill = self.blueprint.start(model, config.train.seed)
        return build_engine(
            model,
            fill,
            mesh,
            config.optim,
            dtype=plan.dtype,
            zero=plan.zero,
            offload=plan.offload,
            graphs=bool(plan.graphs),
            carry=bool(plan.carried_gradients),
        )

    def advance(self, engine: Engine, checkpoints: Checkpoints, done: int, info: dict[str, Any]) -> int:
        """Train until the last step or a signal, and return the step that was saved last."""
        config, mesh, train = self.config, self.mesh, self.config.train
        loader = Loader(
            self.rows, train.global_batch, self.plan.micro_batch, train.seed, mesh.replica, mesh.replicas
        )
        flops = flops_per_token(self.facts, config.data.seq_len)
        save = partial(checkpoints.save, engine=engine, info=info)
        with stop_requests() as stop_requested, recording(config, mesh.rank, info["id"], done) as record:
            loop = Loop(config, self.plan, engine, self.valid, flops, record, save, stop_requested)
            steps = loop.run(loader, done)
            if config.profile:
                steps = traced(
                    steps, train.steps - done, Path(config.run_dir, "profile", f"rank{mesh.rank}.json")
                )
            try:
                for step in steps:
                    done = step
            except NotFinite:
                checkpoints.wait()  # all ranks are here, so a good save that is in flight can finish
                raise
            checkpoints.wait()
        return done

    def sample(self, engine: Engine) -> None:
        prompt, shape = self.config.log.sample_prompt, self.blueprint.architecture
        ids = self.tokenizer.encode_prompt(prompt, self.tokenizer.has_chat_template)
        length = min(self.config.log.sample_tokens, shape.max_positions - len(ids))
        if length > 0 and hasattr(engine.model, "generate"):
            announce("Sample:")
            with engine.whole():
                options = {"max_new_tokens": length, "temperature": 0.7, "seed": self.config.train.seed}
                complete(engine.model, self.tokenizer, [prompt], None, self.mesh.rank == 0, **options)
