"""Loads the adapters that a command names. PEFT only warns of weights that do not fit, and answers without them."""

from typing import Any

from hotlap.errors import HotlapError, describe


def load_or_refuse(wrapper: Any, location: str, name: str) -> None:
    """Each weight has to find its place in the PeftModel. `from_pretrained` does not tell, so this may follow it."""
    found = wrapper.load_adapter(location, name, torch_device="cpu")
    if misfits := sorted({*found.missing_keys, *found.unexpected_keys}):
        raise HotlapError(f"it does not fit its base model at {misfits[0]}")


def is_for_the_whole_model(location: str) -> bool:
    """Of a checkpoint that loads with or without its encoder of images. The layers' paths differ between the two."""
    try:
        from peft import load_peft_weights

        return any(".language_model." in key or ".visual." in key for key in load_peft_weights(location, "cpu"))
    except Exception:  # Loading it will say what is wrong.
        return False


def inject_adapter(model: Any, location: str, base: str) -> None:
    """transformers' own loader drops DoRA's magnitudes."""
    from peft import PeftConfig, PeftModel

    try:
        wrapper = PeftModel(model, PeftConfig.from_pretrained(location))
        load_or_refuse(wrapper, location, wrapper.active_adapter)
    except Exception as error:
        mend = f'check that it was trained on "{base}", and save it again'
        raise HotlapError(f'the adapter "{location}" did not load ({describe(error)}): {mend}') from None


def with_adapter(model: Any, location: str) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise HotlapError("--adapter needs PEFT: pip install peft") from None
    try:
        wrapper = PeftModel.from_pretrained(model, location)
        load_or_refuse(wrapper, location, wrapper.active_adapter)
    except Exception as error:
        raise HotlapError(
            f'--adapter "{location}" did not load ({describe(error)}): give the folder of an adapter for this model'
        ) from None
    return wrapper
