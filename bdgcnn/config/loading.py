"""Configs to and from YAML, with errors that name the key."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.tokens import TagToken

from bdgcnn.config.schema import Config
from bdgcnn.errors import InputError
from bdgcnn.outputs import local_path

MAX_CONFIG_BYTES = 16 * 2**20
MAX_BRACKETS = 20
SET_AFTER_TRAINING = ("conformal", "ood", "stress", "report", "systematics", "discriminants")

GivenConfig = Config | Mapping[str, Any] | str | Path


def load_config(config: GivenConfig, settings: Sequence[str] = ()) -> Config:
    """Read and validate a config.

    Args:
        config: a YAML file, a mapping with the same keys, or a config that was loaded before.
        settings: changes to it, each of the form "a.b=VALUE" as for `--set`. VALUE is YAML.

    Raises:
        InputError: if the file cannot be read, or a key is missing, unknown or has a wrong value.
    """
    settings = as_list(settings)
    if isinstance(config, Config):
        # Without the defaults, since one of them can depend on a key that is now set.
        given = config.model_dump(mode="json", exclude_unset=True)
        return validate(_apply(given, settings), "--set") if settings else config
    if isinstance(config, Mapping):
        return validate(_apply(dict(config), settings), "config")
    raw = read_yaml(config, "config")
    if not isinstance(raw, dict):
        raise InputError(f"{config} is not a config: it must hold keys such as output, data and channels.")
    return validate(_apply(raw, settings), str(config))


def files_named(*options: object) -> list[str | Path]:
    """Those of the `options`, such as a config or a mix, that are text or a path, and so may name a file."""
    return [option for option in options if isinstance(option, str | Path)]


def as_list(settings: Sequence[str]) -> Sequence[str]:
    """The `settings`, for which a single one can stand."""
    return [settings] if isinstance(settings, str) else settings


def read_yaml(path: str | Path, kind: str) -> Any:
    """The content of the YAML file `path`. Messages call the file a `kind`, such as "config"."""
    try:
        with local_path(path).open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {kind} {path}: {error.strerror}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than 16 MB, so it is not a {kind}.")
    return parse_yaml(content, str(path))


def with_settings(config: Config, settings: Sequence[str]) -> Config:
    """A trained model's `config` with `settings` applied, refusing those that the training has fixed.

    What can still change is how files are read, calibrated, stressed and reported.
    """
    for setting in as_list(settings):
        key = setting.partition("=")[0].strip()
        reads_files = key.startswith("data.") and not key.startswith("data.split")
        if not reads_files and key.partition(".")[0] not in SET_AFTER_TRAINING:
            raise InputError(
                f"--set {key}: this is fixed by the training. Keys such as data.cut and conformal.score can "
                "be set."
            )
    changed = load_config(config, settings)
    if config.data.has_cut(changed.data.cut):
        if config.data.arithmetic not in (None, changed.data.arithmetic):
            raise InputError("--set data.arithmetic: it is fixed for the run's own cut. Train again.")
        return changed
    # NumPy's was chosen for the run's own cut, and this one may be pasted from ROOT.
    is_chosen = any(setting.strip().startswith("data.arithmetic") for setting in as_list(settings))
    return changed if is_chosen or changed.data.arithmetic == "root" else changed.with_data(arithmetic=None)


def with_stress_of(config: Config, path: str | Path | None) -> Config:
    """`config` with the `stress` and `systematics` of the file `path`, which need hold nothing else."""
    if path is None:
        return config
    raw = read_yaml(path, "config")
    if not isinstance(raw, dict) or not raw.keys() & {"stress", "systematics"}:
        raise InputError(f"{path} has no section `stress` or `systematics`. Declare the shifts under one.")
    sections = {key: raw.get(key) for key in ("stress", "systematics")}
    return validate(config.model_dump(mode="json") | sections, str(path))


def validate(raw: Mapping[str, Any], origin: str) -> Config:
    """The config that the mapping `raw` describes. An error's message starts with `origin`, its source."""
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise InputError(f"{origin}: {_describe(error)}") from None


def dump_config(config: Config) -> str:
    """`config` as YAML text, with every default written out."""
    yaml = YAML(pure=True)
    yaml.width = 4096  # so that an expression stays on one line
    text = io.StringIO()
    yaml.dump(config.as_typed(), text)
    return text.getvalue()


def parse_yaml(content: bytes | str, origin: str) -> Any:
    """The value that the YAML `content` holds. An error's message starts with `origin`, its source.

    This is YAML 1.2, in which 1e-3 is a number, "no" is text and a repeated key is an error.
    """
    try:
        scanner = YAML(typ="safe", pure=True)
        for token in scanner.scan(content):
            if scanner.scanner.flow_level > MAX_BRACKETS:
                raise InputError(f"line {token.start_mark.line + 1} nests more than {MAX_BRACKETS} brackets.")
            # "cut: ! veto" would otherwise lose its negation without a word.
            if isinstance(token, TagToken):
                raise InputError(
                    f"line {token.start_mark.line + 1} has a value that starts with '!', which YAML takes "
                    "for a tag. Put quotes around the whole expression."
                )
        return YAML(typ="safe", pure=True).load(content)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{origin}: {_describe_yaml(error, content)}") from None


def _describe_yaml(error: Exception, content: bytes | str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return f"not YAML in UTF-8: {' '.join(str(error).split())[:200]}"
    problem = str(getattr(error, "problem", None))
    hint = "" if "duplicate" in problem else " Indent with spaces, and quote values that hold ` * [ ] or :."
    if "\N{NO-BREAK SPACE}".encode() in (content.encode() if isinstance(content, str) else content):
        hint = " The text holds no-break spaces, as pasted text often does: type plain ones."
    return f"line {mark.line + 1} is not valid YAML: {problem[:200]}.{hint}"


def _apply(raw: dict[str, Any], settings: Sequence[str]) -> dict[str, Any]:
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set takes KEY=VALUE, such as training.epochs=5, not {setting!r}.")
        raw = _with_value(raw, key.strip().split("."), parse_yaml(text, f"--set {key}"), key)
    return raw


def _with_value(section: Any, path: list[str], value: Any, key: str) -> Any:
    """A copy of `section` with `value` under the nested keys `path`. Messages call that place `key`."""
    if not path:
        return value
    if not isinstance(section, dict | None):
        raise InputError(f"--set {key}: {path[0]!r} would lie inside a plain value or list. Set that whole.")
    section = section or {}
    return {**section, path[0]: _with_value(section.get(path[0]), path[1:], value, key)}


def _key_at(location: Sequence[str | int]) -> str:
    """The key, such as model.prior.scale, without the names of types that pydantic adds to its location."""
    return ".".join(str(part) for part in location if "[" not in str(part) and part != "constrained-float")


def _describe(error: ValidationError) -> str:
    """The first fault, in words. A value that may have several types gets a complaint from each."""
    problems = error.errors(include_url=False)
    first = problems[0]
    key = _key_at(first["loc"])
    prefix = f"{key}: " if key else ""
    if first["type"] == "missing":
        return f"the key {key} is required."
    if first["type"] == "value_error":
        return f"{prefix}{first['ctx']['error']}"
    complaints = [problem["msg"] for problem in problems if _key_at(problem["loc"]) == key]
    given = first["input"]
    shown = "" if isinstance(given, dict | list | tuple) else f" It is {str(given)[:80]!r}."
    return f"{prefix}{'; or: '.join(complaints)}.{shown}"
