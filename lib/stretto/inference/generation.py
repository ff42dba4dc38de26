"""`stretto.generate`: a finished model's answers to some prompts."""

from torch import nn

from stretto.comm.mesh import Mesh, build_mesh
from stretto.config import GenerateConfig
from stretto.errors import StrettoError
from stretto.inference.loading import ModelLoader
from stretto.inference.trained import Trained
from stretto.models.pipeline import Pipeline
from stretto.planning.kernels import kernels_for_inference
from stretto.training.samples import complete, encode_prompts


def generate(config: GenerateConfig) -> list[str]:
    """Print and return what the model adds to each prompt. Further replicas only repeat the first's work."""
    parallel = config.parallel
    with (
        build_mesh(config.device, parallel.least_tp, parallel.timeout, parallel.least_pp) as mesh,
        kernels_for_inference(mesh.device, config.train),
    ):
        return _generate(config, mesh)


def _generate(config: GenerateConfig, mesh: Mesh) -> list[str]:
    trained = Trained.open(config, mesh.control)
    loader, tokenizer = ModelLoader(trained, mesh, config.train, config.parallel), trained.tokenizer
    options = {key: getattr(config, key) for key in ("max_new_tokens", "temperature", "top_p", "seed")}
    model: nn.Module | Pipeline
    if mesh.pp > 1:
        lengths = [len(ids) for ids in encode_prompts(tokenizer, config.prompts, config.chat)]
        plan = loader.plan(lambda planner: planner.for_generation(lengths, config.max_new_tokens))
        model, options["slices"] = loader.load_stages(plan), plan.slices
    else:
        model = loader.load()
    if not hasattr(model, "generate"):
        raise StrettoError(
            f"{trained.blueprint.target} has no generate method. Give it one like stretto.GPT's."
        )
    return complete(model, tokenizer, config.prompts, config.chat, mesh.rank == 0, **options)
