"""Choosing a device, and setting torch up so that the results do not depend on the environment."""

import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from bdgcnn.cores import granted_cores
from bdgcnn.errors import InputError
from bdgcnn.nn import BayesianDGCNN

# The job scripts of `submit --gpus` set this.
NEEDS_GPU = "BDGCNN_NEEDS_GPU"
#: Of the network when it scores. The head, which is small, works in float64.
SCORING_PRECISION = "float32"
_USE_THE_CPU = "To use the CPU, give --device cpu or, for train, --set training.device=cpu."


def pick_device(name: str, local_rank: int | None = None) -> torch.device:
    """The device that `name` means: "auto", "cpu", "cuda" or "cuda:N".

    "auto" is the CPU only if the job has no GPU. A GPU is tried out before it is returned, and one that torch
    cannot use raises InputError. With a `local_rank`, "auto" and "cuda" mean that rank's own GPU.
    """
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if name != "auto" and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise InputError(f"There is no device {name!r}. Use auto, cpu, cuda or cuda:N.")
    # torch gives its reason, such as an old driver, only as a warning.
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            if not index and local_rank is not None:
                # Where each task is given its own GPU, every one sees just that.
                index = str(local_rank % torch.cuda.device_count())
            return _tried_out(torch.device(f"cuda:{int(index)}" if index else "cuda"))
    if cards := _cards():
        cause = " ".join(str(complaint.message) for complaint in complaints) or "it cannot start CUDA"
        raise _cannot_use(cards[0], cause if torch.version.cuda else "it was built without CUDA")
    if os.environ.get(NEEDS_GPU):
        raise InputError(
            f"The job asked for a GPU, but torch {torch.__version__} finds none on this node, and neither "
            "does nvidia-smi. Check that the job was given one, that --setup loads its driver, and that "
            "torch is a CUDA build; or submit without --gpus."
        )
    if name != "auto":
        raise InputError(f"There is no device {name!r}: torch sees 0 GPU(s). Use auto or cpu.")
    return torch.device("cpu")


def _tried_out(device: torch.device) -> torch.device:
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(f"There is no device {str(device)!r}: torch sees {count} GPU(s). Use auto or cpu.")
    # torch lists a card that is too old for it, and fails only at the first kernel.
    try:
        trial = torch.ones(2, device=device) + 1
        trial.sum().item()
    except (RuntimeError, AssertionError) as error:
        raise _cannot_use(next(iter(_cards()), str(device)), str(error).partition("\n")[0]) from None
    return trial.device  # which has the card's number


def _cannot_use(card: str, cause: str) -> InputError:
    return InputError(
        f"This job has a GPU ({card}), but torch {torch.__version__} cannot use it: {cause.rstrip('. ')}. "
        "Install a build of torch for this card and driver, from pytorch.org/get-started; an older CUDA "
        f"version serves older ones. {_USE_THE_CPU}"
    )


def _cards() -> list[str]:
    """The NVIDIA cards that this job may use, with their driver's version, whatever torch makes of them."""
    # These are how users and schedulers hide all the cards.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles") or not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if listing.returncode:
        # A driver that was updated without a reboot: the card is there, and no program can use it.
        return [listing.stdout.splitlines()[0]] if "mismatch" in listing.stdout else []
    return [line.replace(", ", ", driver ") for line in listing.stdout.splitlines() if line.strip()]


def describe_device(device: torch.device) -> str:
    """The `device` as logs and outputs name it, such as "cpu" or "cuda:0 (NVIDIA H100)"."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextmanager
def torch_settings(network: BayesianDGCNN, device: torch.device) -> Iterator[None]:
    """Set torch up to run `network` on `device` reproducibly, inside a `with` block.

    It keeps to the granted cores and to true float32, and makes a GPU repeat its sums exactly.
    """
    threads = torch.get_num_threads()
    # The compiled trunk has its own threads, and a GPU needs none; torch's would only spin.
    torch.set_num_threads(1 if network.compiled_trunk or device.type == "cuda" else granted_cores())
    # Beside the GPU's kernels, no operation is left whose sums could come in another order.
    is_plain = device.type == "cuda" and not network.has_gpu_kernels(network.fuse.mean)
    switch = is_plain and not torch.are_deterministic_algorithms_enabled()
    if switch:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with _true_float32(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_num_threads(threads)
        if switch:
            torch.use_deterministic_algorithms(False)


@contextmanager
def _true_float32() -> Iterator[None]:
    """A cluster's image or the caller may have let matrix products round to TF32 or bfloat16."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    precisions = {backend: backend.fp32_precision for backend in backends}
    lowered = {backend: before for backend, before in precisions.items() if before not in ("none", "ieee")}
    for backend in lowered:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, before in lowered.items():
            backend.fp32_precision = before
