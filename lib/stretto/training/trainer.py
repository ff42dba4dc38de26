"""Sets a run up, new or resumed, and sees it through."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import torch

from stretto.comm.mesh import Mesh, World, build_mesh, gather, on_first_rank
from stretto.config import TrainConfig
from stretto.data import Loader, Rows, Tokenizer
from stretto.errors import StrettoError
from stretto.planning.blueprint import Blueprint
from stretto.planning.estimate import fits_whole, flops_per_token, memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.kernels import kernels_of
from stretto.planning.length import Length
from stretto.planning.measuring import measure_rates
from stretto.planning.plan import Plan, engine_options, model_options
from stretto.planning.search import Choice, choose_in
from stretto.planning.space import Space
from stretto.planning.summary import summary
from stretto.runtime.faults import stop_requests
from stretto.runtime.heap import suit_heap_to, with_short_collections
from stretto.runtime.host_limits import room_for_tensors
from stretto.runtime.launch import choose_device
from stretto.runtime.progress import announce
from stretto.training import run_folder
from stretto.training.checkpoint import Checkpoints, Notes, folders, read_newest_manifest, retention
from stretto.training.course import Course
from stretto.training.engines import Engine, build_engine
from stretto.training.health import Diverged
from stretto.training.inputs import Inputs
from stretto.training.loop import Loop
from stretto.training.metrics import recording
from stretto.training.profiling import draw_schedule, traced
from stretto.training.samples import complete
from stretto.training.stored_plan import StoredPlan, store_plan, stored_plan

type Proof = Callable[[TrainConfig, ModelFacts, Plan, Mesh], None]


def train(config: TrainConfig, prove: Proof | None = None) -> bool:
    """Train in the initialised world, or as one process. Returns False if a signal ended the run early.

    `prove` is called before the model is built.
    """
    with ExitStack() as held:
        trainer = Trainer.of(config, held)
        course = trainer.open()
        if prove and course.length.done < course.length.steps:
            prove(trainer.config, trainer.facts, trainer.plan, trainer.mesh)
        with kernels_of(trainer.plan):
            return _train(trainer, course)


def _train(trainer: "Trainer", course: Course) -> bool:
    done, run_dir = course.length.done, trainer.config.run_dir
    on_first_rank(trainer.mesh, lambda: store_plan(trainer.config, trainer.choice))
    trainer.summarise(course.length)
    engine = trainer.build()
    course.checkpoints.restore(engine)
    if course.has_work:
        announce(f"Resuming after step {done}." if done else "Starting a new run.")
        if course.rewarm.steps > 1 and course.rewarm.after == done:
            announce(
                f"The rate warms up again from {course.rewarm.rate:.3g}, over {course.rewarm.steps} steps."
            )
        done = trainer.advance(engine, course)
        announce(f"Saved step {done} in {run_dir}.")
    else:
        announce(f"{run_dir} has reached step {done}. Raise train.steps or train.epochs to train it further.")
    finished = done >= course.length.steps and course.unvalidated is None
    if finished:
        _announce_best(course.checkpoints.root, done)
        trainer.sample(engine)
    else:
        announce(f"Stopped on request. The same command resumes after step {done}.")
    engine.release()
    return finished


def _stored_info(config: TrainConfig) -> dict[str, Any] | None:
    saved = read_newest_manifest(config.run_dir)
    return saved.info if saved else None


def _agreed_choice(space: Space, rows: Rows, resumes: bool, world: World) -> Choice:
    """One rank chooses for all: rounding breaks ties, and NumPy rounds differently on different CPUs."""
    config, hardware = space.config, space.hardware
    kept, rates = on_first_rank(world, lambda: stored_plan(config, hardware)) if resumes else StoredPlan()
    if rates is None:
        rates = measure_rates(config, space.blueprint.architecture, hardware, world).for_rows(rows)
    return on_first_rank(world, lambda: choose_in(space, rates, kept))


def _require_same_data(rows: Rows, valid: Rows | None, world: World) -> None:
    for key, each in (("train", rows), ("valid", valid)):
        if len(set(gather(each and each.fingerprint, world.control))) > 1:
            raise StrettoError(
                f"data.{key} has different contents on different nodes. Give all the same files."
            )


def _announce_best(root: Path, last: int) -> None:
    if (best := retention.best(root)) and (step := folders.step_of(best)) != last:
        announce(
            f"The validation loss was lowest at step {step} ({Notes.of(best).valid_loss:.4f}). "
            "To evaluate, generate or export with that checkpoint, add step=best."
        )


@dataclass
class Trainer:
    config: TrainConfig
    mesh: Mesh
    blueprint: Blueprint
    choice: Choice
    tokenizer: Tokenizer
    rows: Rows
    valid: Rows | None

    @classmethod
    def of(cls, config: TrainConfig, held: ExitStack) -> "Trainer":
        """Plan the job. The folder's lock and the mesh last as long as `held`."""
        timeout = config.parallel.timeout
        with World(choose_device(config.device), timedelta(seconds=timeout)) as world:
            # A name with the time in it differs by rank.
            config.run_dir = gather(config.run_dir, world.control)[0]
            stored, today = on_first_rank(world, lambda: (_stored_info(config), date.today()))
            inputs = Inputs(config, stored, today)
            blueprint, config = inputs.blueprint(), inputs.config
            # The ranks may have different cards, and must still follow one plan.
            space = Space(config, blueprint, Hardware.survey(world))
            rows, valid = inputs.rows(), inputs.valid()
            _require_same_data(rows, valid, world)
            # Bad input is refused before the folder is touched, and a second job before it loads the devices.
            held.enter_context(run_folder.locked(Path(config.run_dir), world))
            choice = _agreed_choice(space, rows, stored is not None, world)
        mesh = held.enter_context(build_mesh(config.device, choice.plan.tp, timeout, choice.plan.pp))
        return cls(config, mesh, blueprint, choice, inputs.tokenizer, rows, valid)

    @property
    def facts(self) -> ModelFacts:
        return self.choice.model

    @property
    def plan(self) -> Plan:
        return self.choice.plan

    def open(self) -> Course:
        """Start the folder, or check that it holds this run. From here on the config has the run's length."""
        config, mesh = self.config, self.mesh
        info = run_folder.describe_run(config, self.blueprint, self.rows)
        stored = on_first_rank(mesh, lambda: _stored_info(config))  # again, now that the folder is locked
        if stored:
            run_folder.check_same_run(config.run_dir, stored, info)
        checkpoints = Checkpoints(config.run_dir, mesh, config.checkpoint.keep)
        course = Course.open(config, checkpoints, info, stored, self.rows, self.valid)
        self.config = course.config
        if not stored:
            on_first_rank(mesh, lambda: run_folder.start(self.config, self.blueprint, self.tokenizer))
        return course

    def summarise(self, length: Length) -> None:
        details = {"data": self.rows.summary(), "validation": self.valid.summary() if self.valid else "none"}
        if self.valid and (shared := self.rows.sources & self.valid.sources):
            details["validation"] += f"\nnot held out: {len(shared)} of its files are also in data.train"
        # Advice takes a while, and the other ranks would not print it.
        announce(on_first_rank(self.mesh, lambda: summary(self.config, self.choice, details, length)))

    def build(self) -> Engine:
        config, plan, mesh = self.config, self.plan, self.mesh
        if mesh.device.type == "cpu":
            needs = memory(self.facts, plan, self.rows.seq_len)
            passing = sum(needs.get(name, 0) for name in ("activations", "gradients", "buffers"))
            suit_heap_to(sum(needs.values()), passing, room_for_tensors())
        torch.manual_seed(config.train.seed)  # for a user's class, which draws its own initial values
        model = self.blueprint.build(mesh.tp_group, **model_options(config, self.facts, plan))
        fill = self.blueprint.start(model, config.train.seed)
        return build_engine(model, fill, mesh, config.optim, **engine_options(plan))

    def advance(self, engine: Engine, course: Course) -> int:
        """Train until the last step or a signal, and return the step that was saved last."""
        config, mesh, train, done = self.config, self.mesh, self.config.train, course.length.done
        loader = Loader(
            self.rows, train.global_batch, self.plan.micro_batch, train.seed, mesh.replica, mesh.replicas
        )
        flops = flops_per_token(self.facts, self.rows.seq_len)
        logged = done - 1 if course.unvalidated else done  # that step is logged again, with its validation
        with (
            stop_requests() as stop_requested,
            recording(config, mesh.rank, course.info["id"], logged) as log,
        ):
            predicted = self.choice.best.time.seconds
            steps = Loop(course, self.plan, engine, self.valid, flops, log, stop_requested, predicted).run(
                loader
            )
            if self.plan.pp > 1:
                steps = with_short_collections(steps)
            if config.profile and done < course.length.steps:
                path = Path(config.run_dir, run_folder.PROFILE, f"rank{mesh.rank}.json")
                if self.plan.pipeline and mesh.rank == 0:
                    draw_schedule(self.plan.pipeline, Path(config.run_dir, run_folder.SCHEDULE))
                steps = traced(steps, course.length.steps - done, path)
            try:
                for step in steps:
                    done = step
            except Diverged as error:
                raise course.with_advice(error) from None
            course.checkpoints.wait()
        return done

    def sample(self, engine: Engine) -> None:
        prompt, shape = self.config.log.sample_prompt, self.blueprint.architecture
        ids = self.tokenizer.encode_prompt(prompt, self.tokenizer.has_chat_template)
        length = min(self.config.log.sample_tokens, shape.max_positions - len(ids))
        if length > 0 and not fits_whole(self.facts, self.plan):
            announce("No sample: the weights do not fit one replica. Use stretto.generate with parallel.pp.")
        elif length > 0 and engine.generator is not None:
            announce("Sample:")
            with engine.whole():
                options = {"max_new_tokens": length, "temperature": 0.7, "seed": self.config.train.seed}
                complete(engine.generator, self.tokenizer, [prompt], None, self.mesh.rank == 0, **options)
        elif length > 0 and hasattr(engine.model, "generate"):
            announce("No sample: a pipeline cannot run the model's own generate method.")
