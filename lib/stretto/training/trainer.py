"""Sets a run up, new or resumed, and sees it through."""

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
from stretto.planning.estimate import Census
from stretto.planning.plan import Layout, choose_slices
from stretto.planning.summary import summary
from stretto.runtime.faults import stop_requests
from stretto.runtime.meter import device_memory
from stretto.runtime.progress import announce
from stretto.training import run_folder
from stretto.training.checkpoint import Checkpoints
from stretto.training.engines import Engine, build_engine
from stretto.training.graphs import can_capture
from stretto.training.loop import Loop, NotFinite
from stretto.training.metrics import recording
from stretto.training.profiling import traced
from stretto.training.samples import complete


def train(config: TrainConfig) -> bool:
    """Train in the initialised world, or as one process. Returns False if a signal ended the run early."""
    mesh = build_mesh(config.device, config.parallel.tp, config.parallel.timeout)
    config.run_dir = gather(config.run_dir, mesh.control)[0]  # a name with the time in it differs by rank
    run = Run.of(config, mesh)  # bad input is refused before the folder is touched
    with run_folder.locked(Path(config.run_dir), mesh):
        checkpoints = Checkpoints(config.run_dir, mesh, config.checkpoint.keep)
        done, info = run.open(checkpoints)
        engine = run.build(resumed=done > 0)
        checkpoints.restore(engine)
        if done >= config.train.steps:
            announce(f"{config.run_dir} has reached step {done}. Raise train.steps to train it further.")
        else:
            announce(f"Resuming after step {done}." if done else "Starting a new run.")
            done = run.advance(engine, checkpoints, done, info)
            engine.release()
            announce(f"Saved step {done} in {config.run_dir}.")
    if done < config.train.steps:
        announce(f"Stopped on request. The same command resumes after step {done}.")
        return False
    run.sample(engine)
    return True


@dataclass
class Run:
    config: TrainConfig
    mesh: Mesh
    layout: Layout
    blueprint: Blueprint
    census: Census
    tokenizer: Tokenizer
    rows: Rows
    valid: Rows | None

    @classmethod
    def of(cls, config: TrainConfig, mesh: Mesh) -> "Run":
        layout = Layout.of(config, mesh.device.type, mesh.world)
        if layout.precision == "fp8":
            fp8.require(mesh.device)
        tokenizer = load_tokenizer(config.tokenizer)
        blueprint = Blueprint.of(config, tokenizer)
        census = Census.of(blueprint, layout.tp)
        rows = prepare(config.data, tokenizer, "train")
        valid = prepare(config.data, tokenizer, "valid")
        assert rows is not None
        if len(set(gather(rows.fingerprint, mesh.control))) > 1:
            raise StrettoError(
                "data.train has different contents on different nodes. Give all the same files."
            )
        return cls(config, mesh, layout, blueprint, census, tokenizer, rows, valid)

    def open(self, checkpoints: Checkpoints) -> tuple[int, dict[str, Any]]:
        """Start the folder, or check that it holds this run. Returns the steps done and the run's record."""
        folder, saved = Path(self.config.run_dir), checkpoints.latest()
        info = run_folder.describe_run(self.config, self.blueprint, self.rows)
        if saved is None:
            on_first_rank(self.mesh, lambda: run_folder.start(self.config, self.blueprint, self.tokenizer))
            return 0, info
        run_folder.check_same_run(folder, saved.info, info)
        return saved.step, {**info, "id": saved.info["id"]}

    def build(self, resumed: bool) -> Engine:
        config, layout, mesh = self.config, self.layout, self.mesh
        graphs = layout.graphs and can_capture(
            self.blueprint.architecture, layout.recompute, mesh.device, layout.dtype
        )
        slices, link = self._plan(resumed, graphs)
        data = {"data": self.rows.summary(), "validation": self.valid.summary() if self.valid else "none"}
        if self.valid and (shared := self.rows.sources & self.valid.sources):
            data["validation"] += f"\nnot held out: {len(shared)} of its files are also in data.train"
        data |= {"link": link} if link else {}
        announce(summary(config, layout, self.census, slices, device_memory(mesh.device), data))
        torch.manual_seed(config.train.seed)  # for a user's class, which draws its own initial values
        model = self.blueprint.build(
            mesh.tp_group,
            slices=slices,
            wire=layout.wire,
            recompute=layout.recompute,
            compiled=layout.compiled,
            fp8=layout.precision == "fp8",
            sparse_embedding=config.train.sparse_embedding,
        )
        fill = self.blueprint.start(model, config.train.seed)
        return build_engine(
            model,
            fill,
            mesh,
            config.optim,
            dtype=layout.dtype,
            zero=layout.zero,
            offload=layout.offload,
            graphs=graphs,
        )

    def _plan(self, resumed: bool, graphs: bool) -> tuple[int, str | None]:
        """The slice count, and what was measured to choose it.

        It changes rounding and dropout, so a resume keeps it where it can.
        """
        config, layout, mesh = self.config, self.layout, self.mesh
        kept = on_first_rank(mesh, lambda: run_folder.stored_slices(config, layout) if resumed else None)
        slices, link = kept or choose_slices(config.parallel), None
        # The planner times built-in blocks, which say nothing about a user's class.
        if not kept and config.parallel.slices == "auto" and layout.tp > 1 and not self.blueprint.target:
            plan = probe.measure(self.blueprint, layout, config.data.seq_len, mesh, graphs)
            slices, link = plan.slices, plan.describe()
        on_first_rank(mesh, lambda: run_folder.store_plan(config, layout, slices))
        return slices, link

    def advance(self, engine: Engine, checkpoints: Checkpoints, done: int, info: dict[str, Any]) -> int:
        """Train until the last step or a signal, and return the step that was saved last."""
        config, mesh, train = self.config, self.mesh, self.config.train
        loader = Loader(
            self.rows, train.global_batch, train.micro_batch, train.seed, mesh.replica, mesh.replicas
        )
        flops = self.census.flops_per_token(config.data.seq_len)
        save = partial(checkpoints.save, engine=engine, info=info)
        with stop_requests() as stop_requested, recording(config, mesh.rank, info["id"], done) as record:
            steps = Loop(config, engine, self.valid, flops, record, save, stop_requested).run(loader, done)
            if config.profile:
                steps = traced(
                    steps, train.steps - done, Path(config.run_dir, "profile", f"rank{mesh.rank}.json")
                )
            try:
                done = max(steps)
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
