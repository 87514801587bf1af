"""Starts `trtcmp tune`. Bad options are refused before torch is imported."""

from pathlib import Path
from tempfile import TemporaryDirectory

from trtcmp._bundle.bundle import Bundle
from trtcmp._config.commands import BuildConfig, TuneConfig
from trtcmp._leaves.tuning.bases import existing_bases
from trtcmp._leaves.tuning.report import Tuning
from trtcmp._leaves.tuning.request import TuneRequest
from trtcmp._util.console import say, warn
from trtcmp._util.errors import TrtcmpError


def start_tuning(config: TuneConfig) -> Tuning:
    """Run the search that the config asks for, and return its report."""
    request = TuneRequest(config)
    bases = existing_bases(request)
    from trtcmp._leaves.tuning.tuning import run_tuning

    return run_tuning(request, bases)


def refit_stale_schedules(bundle: Bundle, build: BuildConfig) -> None:
    """Fit each skip schedule again whose parent a build has just changed.

    One that cannot be fitted here stays in the bundle, and is refused until `tune` has fitted it.
    """
    loading = build.model_dump(
        include={"offload", "trust_remote_code", "allow_pickle"}, exclude_defaults=True
    )
    if not isinstance(build.model, str | Path):
        loading["model"] = build.model
    for name, variant in bundle.manifest.variants.items():
        if not variant.has_stale_schedule:
            continue
        say(f"Fitting the skipped steps of {name} again, since its parent, {variant.parent}, has changed")
        options = variant.refit_options(name)
        try:
            with TemporaryDirectory(prefix="trtcmp-") as out:
                tuning = start_tuning(TuneConfig.read(bundle=bundle.root, out=out, **options, **loading))
            problem = None if tuning.verdict == "pass" else "It no longer reaches its target."
        except TrtcmpError as error:
            problem = str(error)
        if problem:
            command = TuneConfig.command_line(bundle.root, values=options)
            warn(f"{name} could not be fitted as it was. {problem} To try again: {command}")
