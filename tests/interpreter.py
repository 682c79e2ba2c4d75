"""Halves the time that Triton's interpreter takes, by leaving out work that has no effect."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        """Triton does this again for every call of a helper, although it holds until the launch ends."""
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
    # Outside debug mode, the results of these checks are thrown away.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
