"""The adapters that are served under names of their own."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hotlap.bench.adapters import load_or_refuse
from hotlap.errors import HotlapError, describe

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")  # PEFT makes module names of them.
_ALONE = "serve it alone, as --model_id"


def parse_adapters(texts: list[str], model_name: str) -> dict[str, Path]:
    """Each is NAME=FOLDER, or a folder, which gives its own name."""
    adapters: dict[str, Path] = {}
    for text in texts:
        name, has_name, location = text.partition("=")
        folder = Path(location if has_name else text).expanduser()
        name = name if has_name else _NOT_IN_A_NAME.sub("-", folder.resolve().name)
        if not name or _NOT_IN_A_NAME.search(name):
            raise HotlapError(f'--adapter "{text}": expected NAME=FOLDER, with a name of letters, digits, - and _')
        if name in (*adapters, model_name, "__base__"):
            raise HotlapError(f'--adapter "{text}": the name {name} is taken, so give another as NAME=FOLDER')
        if not (folder / "adapter_config.json").is_file():
            raise HotlapError(f'--adapter "{text}": give a folder that has an adapter_config.json')
        adapters[name] = folder
    if adapters and not find_spec("peft"):
        raise HotlapError("--adapter needs PEFT: pip install peft")
    return adapters


def with_adapters(model: Any, adapters: dict[str, Path]) -> Any:
    if not adapters:
        return model.eval()
    from peft import PeftModel

    if hasattr(model, "peft_config"):  # The model's own name is served with no adapter at all.
        raise HotlapError("--model_id is an adapter already: give its base model, and both folders as --adapter")
    weights = [weight for weight in model.parameters() if weight.dtype == model.dtype]  # Quantised ones have no norm.
    norms = _norms(weights)
    for index, (name, folder) in enumerate(adapters.items()):
        try:
            if index == 0:
                model = PeftModel.from_pretrained(model, folder, name, torch_device=str(model.device))
            load_or_refuse(model, str(folder), name)
        except Exception as error:
            message = f'--adapter "{folder}" did not load ({describe(error)}): give an adapter for this model'
            raise HotlapError(message) from None
        if not _norms(weights).allclose(norms, rtol=0, atol=0, equal_nan=True):
            raise HotlapError(f'--adapter "{folder}" changes the base model\'s weights, as PiSSA does: {_ALONE}')
    copied = {frozenset(getattr(config, "modules_to_save", None) or ()) for config in model.peft_config.values()}
    if len(copied) > 1:
        raise HotlapError("PEFT cannot mix adapters whose modules_to_save differ: start a server for each")
    return model.eval()


def _norms(weights: list[Any]) -> Any:
    import torch

    return torch.stack([torch.linalg.vector_norm(weight.detach(), dtype=torch.float32) for weight in weights])
