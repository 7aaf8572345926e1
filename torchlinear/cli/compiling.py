"""The command `compile`."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from torchlinear.cli import terminal


def compile_kernels(
    prediction_only: Annotated[
        bool, typer.Option("--prediction-only", help="Leave out what only training and the torch layers need.")
    ] = False,
) -> None:
    """Compile the CPU kernels now, so that no later run waits for them."""
    import numba

    from torchlinear import compiler
    from torchlinear.kernels import cpu
    from torchlinear.runtime import warming

    folder = compiler.cache_folder(Path(cpu.__file__).parent)
    chosen = numba.config.CACHE_DIR
    if folder is None or (chosen and folder.parent != Path(chosen)):
        place = f"NUMBA_CACHE_DIR, {chosen}," if chosen else "the package's folder or the user's cache folder"
        raise ValueError(f"{place} cannot be written; set NUMBA_CACHE_DIR to a folder that can")
    steps = {"features": warming.warm_features, "prediction": warming.warm_chains}
    if not prediction_only and importlib.util.find_spec("torch"):
        from torchlinear.pipeline.warming import warm_layers, warm_training

        steps |= {"torch layers": warm_layers, "training": warm_training}
    compiler.failed_saves.clear()
    for name, step in steps.items():
        terminal.say(f"kernels for {name}")
        step()
        if compiler.failed_saves:
            raise ValueError(f"compiled code could not be saved in {compiler.failed_saves[0]}")
    home = Path(compiler.__file__).parent if folder.name == "__pycache__" else folder.parent
    terminal.show(f"The kernels for {compiler.processor_name()} processors are ready in {home}")
    if numba.config.CPU_FEATURES is None:
        terminal.note(
            "another kind of processor will compile again. For one cache that serves any x86-64 with AVX2, set "
            "NUMBA_CPU_NAME=x86-64-v3 and NUMBA_CPU_FEATURES=+avx2,+fma, both now and when the program runs"
        )
