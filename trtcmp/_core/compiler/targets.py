"""Choosing a compiler for a GPU, and refusing impossible pairs before any work."""

import re
from collections.abc import Iterable

from trtcmp._bundle.manifest import CompiledWith, Plan
from trtcmp._config.precisions import NVFP4, PRECISIONS
from trtcmp._util import hardware
from trtcmp._util.errors import InputError, choose, install_command
from trtcmp._util.hardware import CLASSIC, RTX, RTX_CAPABILITIES

DEFAULT_TARGET = "sm89"
_AMPERE = 80
_FIRST_ALL_TO_ALL = {CLASSIC: "11.0", RTX: "1.7"}  # of TensorRT-RTX, the first that was seen to compile one
_CLASSIC_ONLY = (87, 90, 100, 103, 110)


class Toolchain(CompiledWith):
    """A compiler, its target and its settings: all that a plan depends on besides its graph."""

    @classmethod
    def of(cls, plan: Plan) -> "Toolchain":
        """Return the toolchain that compiled `plan`."""
        return cls(**plan.model_dump(include=set(cls.model_fields)))

    @property
    def capability(self) -> int:
        return int(self.target.removeprefix("sm"))

    def installed(self) -> "Toolchain":
        """Return the same choices with this machine's release of the compiler."""
        toolchain = choose_toolchain(
            self.target, self.compiler, self.optimization_level, self.weight_streaming
        )
        return toolchain.portable(self.version_compatible, self.hardware_compatible)

    def replaces(self, plan: Plan) -> bool:
        """Return whether a plan from this toolchain takes the place of `plan`.

        For one target and compiler, a graph has either a plan for each card or one for them all.
        """
        other_card = plan.card and self.card and plan.card != self.card
        return (plan.target, plan.compiler) == (self.target, self.compiler) and not other_card

    def for_precision(self, precision: str | None) -> "Toolchain":
        """Narrow a hardware-compatible toolchain to the GPUs that have this precision."""
        if self.oldest_gpu is None or precision not in PRECISIONS:
            return self
        return self.with_(oldest_gpu=max(self.oldest_gpu, PRECISIONS[precision].oldest_gpu))

    def portable(self, version_compatible: bool, hardware_compatible: str | None) -> "Toolchain":
        """Return this toolchain, set to make plans that later releases or other GPUs can run too."""
        level = hardware_compatible and choose(
            "--hardware-compatible level", hardware_compatible.replace("_", "-"), ("same", "ampere-plus")
        )
        if version_compatible and self.compiler == RTX:
            raise InputError(
                "--version-compatible needs classic TensorRT: a TensorRT-RTX plan runs only on the release "
                "that compiled it. Keep the ONNX graphs, and run `trtcmp compile` after an upgrade."
            )
        if level == "same" and self.compiler == RTX:
            raise InputError(
                "--hardware-compatible same would have no effect: a TensorRT-RTX plan already runs on "
                f"every {self.target} GPU. Leave it out, or give ampere-plus."
            )
        if level == "ampere-plus" and self.capability < _AMPERE:
            raise InputError(f"--hardware-compatible ampere-plus needs sm80 or later, not {self.target}.")
        return self.with_(
            version_compatible=version_compatible,
            hardware_compatible=level or None,
            oldest_gpu=_AMPERE if level == "ampere-plus" else None,
            card=None if level else self.card,
        )

    def supports(self, precision: str) -> bool:
        """Return whether the target has a quantized precision, such as fp8, or a dtype, such as bfloat16."""
        if precision in PRECISIONS:
            return self.capability >= PRECISIONS[precision].oldest_gpu
        return precision != "bfloat16" or self.capability >= _AMPERE

    def require(self, precisions: Iterable[str]) -> None:
        """Refuse any precision or dtype that the target lacks."""
        for precision in precisions:
            if self.supports(precision):
                continue
            if precision not in PRECISIONS:
                raise InputError(
                    f"{self.target} has no BF16. Use --dtype fp32, or a --target of sm80 or later."
                )
            usable = ",".join(filter(self.supports, PRECISIONS))
            raise InputError(
                f"{self.target} has no {precision.upper()}, which needs sm{PRECISIONS[precision].oldest_gpu} "
                f"or later. Use {usable} on this GPU (--precision), or choose another --target."
            )

    def require_ranks(self, ranks: int) -> None:
        """Refuse to split a graph over ranks if the compiler or the target lacks the collectives."""
        if ranks == 1:
            return
        oldest = _FIRST_ALL_TO_ALL[self.compiler]
        if release(self.compiler_version) < release(oldest):
            raise InputError(
                f"A split graph needs the collectives of {self.compiler} {oldest} or later, and this is "
                f"{self.compiler_version}. Upgrade it, or split the guidance with --cfg-parallel."
            )
        if self.capability < _AMPERE:
            raise InputError(f"A split graph needs sm{_AMPERE} or later, not {self.target}.")


def default_target(precisions: Iterable[str]) -> str | None:
    """Return sm120, the only desktop target with NVFP4, if that is asked for and no GPU is present."""
    needs_nvfp4 = NVFP4.name in {precision.lower() for precision in precisions}
    return "sm120" if needs_nvfp4 and hardware.find_gpu() is None else None


def _install_classic() -> str:
    return f"install classic TensorRT ({install_command('tensorrt')})"


def choose_toolchain(
    target: str | None = None,
    compiler: str = "auto",
    optimization_level: int = 3,
    weight_streaming: bool = False,
) -> Toolchain:
    """Return the toolchain for these options, or refuse one that cannot work on this machine.

    The compiler "auto" is classic TensorRT if that is installed and the target is the GPU present, and
    otherwise TensorRT-RTX.
    """
    gpu, installed = hardware.find_gpu(), hardware.installed_compilers()
    capability = parse_capability(target) if target else int((gpu.target if gpu else DEFAULT_TARGET)[2:])
    target = f"sm{capability}"
    present = gpu is not None and gpu.target == target
    compiler = choose("compiler", compiler.replace("-", "_"), ("auto", CLASSIC, RTX))
    if compiler == "auto":
        compiler = CLASSIC if present and CLASSIC in installed else RTX
    if compiler == RTX and capability not in RTX_CAPABILITIES:
        remedy = (
            _install_classic()
            if present
            else f"on a machine with that GPU, {_install_classic()} and build there"
        )
        raise InputError(
            f"TensorRT-RTX cannot compile for {target}, as in an H100, H200 or B200. To do so, {remedy}."
        )
    if compiler == CLASSIC and not present:
        raise InputError(f"Classic TensorRT compiles only for the GPU present, and no {target} GPU is.")
    if compiler not in installed:
        remedy = _install_classic() if compiler == CLASSIC else "run `pip install tensorrt-rtx`"
        raise InputError(f"The compiler {compiler} is not installed: {remedy}.")
    if compiler == CLASSIC and release(installed[CLASSIC]) < [10, 16]:
        raise InputError(
            f"TensorRT {installed[CLASSIC]} is too old: trtcmp needs 10.16 or later. "
            f"Either {_install_classic()}, or give --compiler tensorrt-rtx."
        )
    system, architecture = hardware.host_platform()
    return Toolchain(
        target=target,
        compiler=CLASSIC if compiler == CLASSIC else RTX,
        compiler_version=installed[compiler],
        optimization_level=optimization_level,
        weight_streaming=weight_streaming,
        card=gpu.name if gpu and compiler == CLASSIC else None,
        system=system,
        architecture=architecture,
    )


def release(version: str) -> list[int]:
    """Return the four numbers of a version, to all of which a plan is tied.

    What follows them (".post1") only marks a repackaged wheel.
    """
    return [int(field) for field in re.findall(r"\d+", version.partition("+")[0])[:4]] or [0]


def parse_capability(target: str) -> int:
    """Return 89 for "sm89", "sm_89", "8.9" or "89". An unknown target is refused."""
    spelt = re.sub(r"^(sm_?)?(\d+)\.?(\d)$", r"sm\2\3", target.strip().lower())
    known = [f"sm{number}" for number in sorted(RTX_CAPABILITIES + _CLASSIC_ONLY)]
    return int(choose("target", spelt, known)[2:])


def gpu_needs_classic() -> bool:
    """Return whether TensorRT-RTX cannot serve this GPU. The Makefile then installs classic TensorRT."""
    gpu = hardware.find_gpu()
    return gpu is not None and int(gpu.target.removeprefix("sm")) not in RTX_CAPABILITIES
