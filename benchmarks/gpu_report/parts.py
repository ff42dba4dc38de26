"""What the report runs, the most telling first. With no `cards`, each part is a rehearsal at small sizes."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.gpu_report.runner import Command, Part

HYDRA = ("hydra",)


def _python(line: str, ranks: int = 1) -> list[str]:
    launcher = f"-m torch.distributed.run --standalone --nproc-per-node {ranks} " if ranks > 1 else ""
    return shlex.split(launcher + line)


def _ranks(cards: int) -> int:
    """As many as divide the heads of the benchmarks' models; two in a rehearsal."""
    return max(n for n in (1, 2, 4, 8) if n <= (cards or 2))


def check(cards: int, overrides: list[str], log: Path) -> Part:
    ranks = _ranks(cards)
    layout = f"parallel.tp={min(ranks, 2)} parallel.pp=1"
    small = f"device=cpu data.seq_len=64 {layout}"
    llama = f"model=llama-1b data.seq_len=2048 train.micro_batch=2 train.global_batch={4 * ranks} {layout}"
    gpt2 = f"model=gpt2-124m data.seq_len=1024 train.micro_batch=2 train.global_batch={4 * ranks} {layout}"
    narrow = "train.precision=fp8" + " parallel.wire=int8" * (ranks > 1)
    jobs = {"Llama-1B": llama, "Llama-1B in 8 bits": f"{llama} {narrow}", "GPT-2": gpt2}
    commands = [
        Command(title, [*_python(f"-m stretto.check {job}", ranks), *overrides], 240, HYDRA, lines="")
        for title, job in (jobs if cards else {"The tiny model": small}).items()
    ]
    return Part("Each fast path against its reference", commands)


def _tests(cards: int, title: str, seconds: int, selection: str, needs: tuple[str, ...] = ()) -> Command:
    arguments = _python(f"-m pytest -v -p no:cacheprovider --tb=short --durations=5 {selection}")
    device = {"STRETTO_TEST_DEVICE": "cuda" if cards else "cpu"}
    return Command(title, arguments, seconds, needs, environment=device, lines=r"FAILED|ERROR|^=+ .* in \d")


def nccl(cards: int, overrides: list[str], log: Path) -> Part:
    """Four ranks, which share a card if they must. Each failure costs a new start of them."""
    engines, graphs = "tests/training/test_engines.py::", "tests/training/test_graphs.py::"
    streams = (
        f"tests/comm/test_links.py {graphs}test_uncompiled_steps_are_replayed_too "
        f"{engines}test_two_sets_of_ranks_share_two_kv_heads {engines}test_replicas_do_not_drift "
        "--maxfail=4 -k 'not sockets and not cheap'"
    )
    compiled = f"{graphs}test_compiled_and_replayed_steps_match_one_process -k '2- and not lora and not full'"
    commands = [
        _tests(cards, "The side stream, replicas and graphs", 220, streams),
        _tests(cards, "Compiled steps in graphs, at TP 2 with two replicas", 150, compiled),
        _tests(
            cards, "ZeRO 0 to 3", 150, f"{engines}test_two_by_two_matches_one_process -k full", ("deepspeed",)
        ),
    ]
    return Part("Tests over NCCL" if cards else "Tests over Gloo, in NCCL's place", commands)


def pipeline(cards: int, overrides: list[str], log: Path) -> Part:
    """The tests' four ranks share a card if they must. The check's cannot, so on one card it has one rank."""
    exact = "tests/pipeline/test_exactness.py::"
    selection = (
        f"{exact}test_one_row_or_many {exact}test_dropout_depends_neither_on_stages_nor_on_recomputation "
        f"{exact}test_random_cases tests/pipeline/test_precision.py --maxfail=4"
    )
    sizes = "" if cards else "--preset tiny --tokens 256 --slices 4 8 --steps 1"
    ranks = _ranks(cards)
    job = "model=llama-1b data.seq_len=8192" if cards else "device=cpu data.seq_len=64"
    job += f" train.recompute=slice parallel.pp={ranks}"
    commands = [
        _tests(cards, "Pipelines against the dense model", 170, selection, HYDRA),
        Command(
            "One long row in slices",
            [*_python("-m benchmarks.slice_sizes"), *overrides, *sizes.split()],
            300,
            HYDRA,
        ),
        Command("The check", [*_python(f"-m stretto.check {job}", ranks), *overrides], 240, HYDRA, lines=""),
    ]
    return Part("Pipelines and long rows", commands)


def kernels(cards: int, overrides: list[str], log: Path) -> Part:
    ops = " ".join(
        f"tests/ops/test_{name}.py" for name in ("triton", "attention", "fp8", "adamw", "int8", "norm")
    )
    head, graphs = "tests/ops/test_cross_entropy.py::", "tests/training/test_graphs.py::"
    ops += f" {head}test_bf16_weight_gradients_add_up_in_fp32 {head}test_autocast_multiplies_in_its_type"
    steps = (
        f"{graphs}test_an_engine_replays_training_and_validation_of_one_shape_apart "
        f"{graphs}test_evaluation_is_replayed_even_for_a_model_with_dropout "
        "tests/training/test_node_lifetime.py::test_no_node_outlives_a_pass_that_inductor_compiles"
    )
    command = "tests/commands/test_train.py::test_the_loop_matches_a_textbook_one"
    commands = [
        _tests(cards, "Kernels", 200, f"{ops} -k 'not opcheck and not compile_for'"),
        _tests(cards, "Graphs and compilation on one card", 150, steps),
        _tests(cards, "The training command", 100, command, HYDRA),
    ]
    return Part("Tests on one device", commands)


def unlike_layers(cards: int, overrides: list[str], log: Path) -> Part:
    tests = (
        "tests/ops/test_attention.py::test_a_scale_and_a_soft_cap tests/ops/test_delta_rule.py "
        "tests/ops/test_norm.py tests/ops/test_scaled_ends.py tests/ops/test_triton.py::test_softmax "
        "-k 'not opcheck and not 3-'"  # which need three ranks
    )
    checks = [
        Command(f"The check of {name}", _families("check", [name], overrides, log), 300, HYDRA, lines="")
        for name in ("qwen3_5", "gemma4")
    ]
    return Part("Kernels of unlike layers", [_tests(cards, "Tests", 200, tests), *checks])


def families(cards: int, overrides: list[str], log: Path) -> Part:
    """The most wanted come first, as the time may run out. The proof has its own part."""
    arguments = _families("steps", [] if cards else ["qwen3_5"], ["train.prove=false", *overrides], log)
    return Part("The newer families", [Command("Whole steps", arguments, 455, HYDRA)])


def _families(part: str, names: list[str], overrides: list[str], log: Path) -> list[str]:
    options = [
        "--parts",
        part,
        "--rounds",
        "1",
        "--log",
        str(log),
        *(["--families", *names] if names else []),
    ]
    return [*_python("-m benchmarks.families"), *overrides, *options]


def one_device(
    title: str, case: str, contenders: list[str], cards: int, overrides: list[str], log: Path
) -> Part:
    names = "|".join(name for name in contenders if cards or "compiled" not in name)
    options = ["--cases", f"^{case}, training", "--contenders", f"^({names})$", "--log", str(log)]
    arguments = [*_python("-m benchmarks.one_device --rounds 1 --no-warm-start"), *options, *overrides]
    return Part(title, [Command("Whole steps", arguments, 455, HYDRA)])


def overlap(cards: int, overrides: list[str], log: Path) -> Part:
    """The peers have a command of their own, since a crash of one would end it."""
    ours, theirs = "stretto:1:graph stretto:2:graph stretto:2:int8:graph", "dtensor autotp:graph megatron"
    ranks, size = _ranks(cards), "--blocks llama --batches 4"
    if not cards:
        ours, theirs = ours.replace(":graph", ""), theirs.replace(":graph", "")
        size += " --tokens 64 --layers 1 --hidden 64 --heads 4 --repeats 1"

    def race(title: str, contenders: str, link: str, seconds: int, ranks: int = 1) -> Command:
        line = f"-m benchmarks.overlap {size} {link} --contenders {contenders}"
        return Command(title, _python(line, ranks), seconds, ("matplotlib",))

    against = f"{ours.split()[1]} {theirs}"
    if cards > 1:
        commands = [
            race("Slices, on the real link", ours, "--link real", 240, ranks),
            race("The peers, on the real link", against, "--link real", 240, ranks),
        ]
    else:
        link = "--link modelled " + ("--tp 4 --rates 370 50 25" if cards else "--tp 2 --ratios 1")
        commands = [
            race("Slices, on a modelled link", ours, link, 240),
            race("The peers, on a modelled link", against, link, 240),
        ]
    return Part("Overlap", commands)


def replicas(cards: int, overrides: list[str], log: Path) -> Part:
    size = "--rounds 7" if cards else "--shapes tiny --rounds 1"
    arguments = _python(f"-m benchmarks.data_parallel --link real {size}", max(cards, 2))
    skip = "needs two GPUs" if cards == 1 else None
    return Part("Replicas against DDP", [Command("Whole steps", arguments, 455, skip=skip)])


def generation(cards: int, overrides: list[str], log: Path) -> Part:
    size = "--preset llama-1b --new-tokens 64" if cards else "--preset tiny --lengths 8 32 --new-tokens 8"
    arguments = _python(f"-m benchmarks.generation {size}")
    return Part("Generation", [Command("Greedy decoding", arguments, 240, ("omegaconf", "transformers"))])


_TRANSFORMERS = ["transformers", "transformers, compiled", "transformers, Liger"]
PARTS: dict[str, Callable[[int, list[str], Path], Part]] = {
    "check": check,
    "llama": partial(one_device, "Llama-1B in bf16", "Llama", ["Stretto", "torchtitan", *_TRANSFORMERS]),
    "nccl": nccl,
    "pipeline": pipeline,
    "unlike": unlike_layers,
    "families": families,
    "gpt2": partial(one_device, "GPT-2", "GPT-2", ["Stretto", "Stretto, fp8", *_TRANSFORMERS]),
    "fp8": partial(
        one_device,
        "Llama-1B in fp8",
        "Llama",
        ["Stretto, fp8", "torchtitan, fp8", "transformers, compiled, fp8"],
    ),
    "overlap": overlap,
    "kernels": kernels,
    "generation": generation,
    "replicas": replicas,
}
