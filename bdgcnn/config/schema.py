"""Every key of a config, with its default. docs/config.md says what each does."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from bdgcnn.config.channels import UNCLAIMED_NAME, Channels
from bdgcnn.config.extras import DiscriminantSection, PairsSection, Target
from bdgcnn.config.fields import (
    BranchName,
    ChannelName,
    Count,
    Features,
    FileGroups,
    Formula,
    Fraction,
    Friends,
    Integer,
    LabelValue,
    Location,
    Number,
    OneOrMore,
    Positive,
    Section,
    Seed,
    Several,
    Sized,
    Table,
)
from bdgcnn.config.shifts import ShiftSection
from bdgcnn.errors import InputError
from bdgcnn.expressions import needs, parity, parse, quote
from bdgcnn.expressions.parity import NEITHER

# Finding neighbours takes time in proportion to the square of this.
MAX_CLOUD_POINTS = 20_000
MAX_DRAWS = 1024
MAX_DEFINITIONS = 1000
MAX_SYSTEMATICS = 100
MAX_FOLDS = 32
MAX_TARGETS = 16
#: The one channel of a pure regression, which has every event.
NO_CHANNELS: dict[str, tuple[int, ...]] = {"all": ()}
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d+)?)$"

Width = Annotated[Count, Field(le=4096)]


class SplitSection(Section):
    """`data.split`: the shares of the events that are kept out of the training, and for what."""

    validation: Fraction = 0.1
    calibration: Fraction = 0.1
    test: Fraction = 0.1
    seed: Seed = 0

    @model_validator(mode="after")
    def _leaves_training_events(self) -> Self:
        # A recalibrated run has no training split.
        if round(self.validation + self.calibration + self.test, 9) > 1:
            raise ValueError("validation, calibration and test must add up to less than 1.")
        return self


class DataSection(Section):
    """`data`: which files and events to read, and each event's label, weight and observers."""

    files: FileGroups
    tree: str | None = None
    friends: Friends = ()
    event_id: Several[BranchName] = ()
    objects: Several[BranchName] = ()
    label: Formula | None = None
    cut: Formula | None = None
    weight: Formula | None = None
    observers: Several[Formula] = ()
    split: SplitSection = SplitSection()
    cache: Location | None = None
    arithmetic: Literal["root", "numpy"] | None = None
    as_in_format_3: bool = False

    def has_cut(self, cut: str | None) -> bool:
        """Whether the expression `cut` is this section's cut, however it is spaced or spelt."""
        return parse(self.cut or "true").steps == parse(cut or "true").steps


class PointsSection(Section):
    """`points`: how an event's branches become a cloud of points."""

    define: Table[dict[str, Formula]] = Field(default={}, max_length=MAX_DEFINITIONS)
    coordinates: OneOrMore[Formula]
    features: Features = Field(min_length=1)
    collections: Table[dict[ChannelName, dict[ChannelName, Number | BranchName]]] = {}
    pairs: PairsSection = PairsSection()
    cut: Formula | None = None
    index: BranchName | None = None
    sort_by: Formula | None = None
    max: Annotated[Count, Field(le=MAX_CLOUD_POINTS)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max and not self.sort_by:
            raise ValueError("max needs sort_by, such as the energy, so that the largest points are kept.")
        merged = [*self.collections, *{name for own in self.collections.values() for name in own}]
        if len(set(merged)) < len(merged):
            raise ValueError(
                f"collections: {max(merged, key=merged.count)!r} names a collection and a column."
            )
        for name, own in self.collections.items():
            if not any(isinstance(value, str) for value in own.values()):
                raise ValueError(f"collections.{name} needs a branch.")
        for name in (*self.define, *merged):
            if quote(name) != name:
                raise ValueError(f"{name!r} cannot be defined: it is reserved, or is not a plain name.")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        """The expressions that are worked out for each point: coordinates, features, then those of pairs."""
        return (*self.coordinates, *self.features, *self.pairs.ends.values())

    @property
    def feature_columns(self) -> slice:
        """Where the features are among the `columns`."""
        return slice(len(self.coordinates), len(self.coordinates) + len(self.features))


class PriorSection(Section):
    """`model.prior`, or an item of `model.priors`: the Gaussian prior on a layer's weights."""

    mean: Number | Literal["learned"] | None = None
    scale: Positive | Literal["auto", "fan_in", "learned"] | None = None


class ModelSection(Sized):
    """`model`: the network's layers and their priors."""

    AUTO = ("widths", "fused_width", "head")
    widths: OneOrMore[Width] = (32, 32, 32, 32)
    k: Annotated[Count, Field(le=1024)] = 8
    graph_features: Annotated[Integer, Field(ge=0, le=4096)] = 8
    edge_layers: Annotated[Count, Field(le=16)] = 1
    aggregation: Literal["max", "mean"] = "max"
    fused_width: Width = 64
    head: Several[Width] = (64,)
    logit_variance: Annotated[Number, Field(ge=1e-3, le=1e3)] = 1.0
    prior: PriorSection = PriorSection()
    priors: Table[dict[str, PriorSection]] = {}


class DropoutSection(Section):
    """`posterior.dropout`: Monte Carlo dropout (Gal and Ghahramani, 2016, arXiv:1506.02142)."""

    rate: Fraction = 0.02


class SwagSection(Section):
    """`posterior.swag`: a Gaussian fitted to the path of SGD (Maddox et al., 2019, arXiv:1902.02476)."""

    epochs: Count = 5
    learning_rate: Positive = 0.05
    rank: Annotated[Integer, Field(ge=2, le=1024)] = 20


class HmcSection(Section):
    """`posterior.hmc`: sampling the weights with NUTS (Hoffman and Gelman, 2014, arXiv:1111.4246)."""

    beta: Positive = 1.0
    chains: Annotated[Integer, Field(ge=2, le=64)] = 2
    warmup: Count = 60
    samples: Annotated[Integer, Field(ge=4, le=10_000)] = 300


def _usual_members(earlier_keys: dict[str, Any]) -> int:
    """The default of `members`. It follows the method, so that `method: point` alone is one network."""
    return 4 if earlier_keys.get("method") in ("bootstrap", "variational") else 1


class PosteriorSection(Section):
    """`posterior`: how the weights' posterior is approximated, with how many members and draws."""

    method: Literal["bootstrap", "variational", "point", "dropout", "laplace", "swag", "hmc"] = "bootstrap"
    members: Integer = Field(default_factory=_usual_members, ge=1, le=MAX_DRAWS)
    member: Count | None = None
    bootstrap: bool = False
    draws: Annotated[Count, Field(le=MAX_DRAWS)] = 32
    beta: Positive = 0.003
    anneal: Annotated[Number, Field(ge=0, le=1)] = 0.0
    warm_start: Location | None = None
    initial_sigma: Positive = 0.012
    objective: Literal["elbo", "predictive"] = "elbo"
    objective_draws: Annotated[Integer, Field(ge=2, le=64)] = 2
    dropout: DropoutSection = DropoutSection()
    swag: SwagSection = SwagSection()
    hmc: HmcSection = HmcSection()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.member and self.member > self.members:
            raise ValueError(f"member counts from 1 to members, which is {self.members}.")
        if self.draws < self.members:
            raise ValueError(f"draws must be at least members, {self.members}, or some would never be used.")
        if self.objective == "predictive" and self.method != "variational":
            raise ValueError("the predictive objective is for the method variational.")
        return self

    @property
    def description(self) -> str:
        """The method and its β, in a few words."""
        if self.method in ("bootstrap", "laplace"):
            return self.method  # β does not set their width
        beta = self.hmc.beta if self.method == "hmc" else self.beta
        tempered = ", tempered" if beta < 1 and self.distinct_networks(draws=2) > 1 else ""
        return f"{self.method} (β = {beta:g}{tempered})"

    def distinct_networks(self, draws: int) -> int:
        """How many different networks are among that many `draws` of one member."""
        return 1 if self.method == "point" else draws

    @property
    def draws_per_step(self) -> int:
        """How many networks each step of the training draws."""
        return self.objective_draws if self.objective == "predictive" else 1


class AugmentSection(Section):
    """`training.augment`: random changes to the clouds, made while training only."""

    flip: Several[BranchName] = ()
    noise: Table[dict[str, Positive]] = {}
    drop_points: Annotated[Number, Field(ge=0, lt=1)] = 0.0


class TrainingSection(Sized):
    """`training`: how long, how fast and on which device each member is trained."""

    AUTO = ("epochs", "batch_size", "patience")
    epochs: Count = 30
    batch_size: Count = 128
    patience: Count | None = None
    learning_rate: Positive = 0.01
    keep: Literal["latest", "best"] = "latest"
    label_noise: Annotated[Number, Field(ge=0, lt=0.5)] = 0.0
    device: Annotated[str, Field(pattern=DEVICE_PATTERN)] = "auto"
    precision: Literal["float32", "bf16"] = "float32"
    tensorboard: bool = False
    augment: AugmentSection = AugmentSection()
    systematics: bool = True
    balance: bool = False
    flatten: Annotated[Several[Formula], Field(max_length=3)] = ()
    start_from: Location | None = None
    start_weight: Annotated[Number, Field(ge=0, le=1)] = 0.1
    folds: Annotated[Count, Field(le=MAX_FOLDS)] = 1
    fold: Annotated[Integer, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold is not None and not self.fold < self.folds > 1:
            raise ValueError(f"fold counts from 0 to folds − 1, and needs folds above 1. It is {self.folds}.")
        return self


class RapsSection(Section):
    """`conformal.raps`: the penalty on large sets (Angelopoulos et al., 2021, arXiv:2009.14193)."""

    penalty: Annotated[Number, Field(ge=0)] = 0.01
    free: Annotated[Integer, Field(ge=0, le=4096)] = 1


class ConformalSection(Section):
    """`conformal`: how the set of plausible channels is chosen for each event."""

    alpha: Fraction = 0.05
    channel_alpha: Table[dict[ChannelName, Fraction]] = {}
    score: Literal["probability", "aps", "raps"] = "probability"
    raps: RapsSection = RapsSection()
    coverage: Literal["channel", "marginal"] = "channel"
    observer: Formula | None = None
    edges: Annotated[Several[Annotated[Number, Field(ge=-1e38, le=1e38)]], Field(max_length=100)] = ()

    @model_validator(mode="after")
    def _has_bins(self) -> Self:
        if bool(self.observer) != bool(self.edges):
            raise ValueError("observer and edges go together, as in {observer: energy, edges: [20, 35]}.")
        if self.channel_alpha and self.coverage == "marginal":
            raise ValueError("channel_alpha needs coverage: channel.")
        if list(self.edges) != sorted(set(self.edges)):
            raise ValueError("edges must rise.")
        return self

    @property
    def cuts_on_probability(self) -> bool:
        """Whether one threshold on each channel's probability gives the sets."""
        return self.score == "probability" and not self.observer


class OodSection(Section):
    """`ood`: the score that flags events unlike those of the training (out of distribution)."""

    score: Literal["distance", "entropy", "mutual_information"] = "distance"

    def check_can_vary(self, networks: int) -> None:
        """Raise InputError if, with that many different `networks`, every event would score the same."""
        if self.score == "mutual_information" and networks == 1:
            raise InputError("ood.score: with one network the mutual information is always 0. Use distance.")


class StressSection(Section):
    """`stress`: the shifts and the refits that the command `stress` tries."""

    shifts: Table[dict[str, ShiftSection]] = {}
    prior_scales: Several[Annotated[Number, Field(ge=1e-3, le=1e3)]] = (0.25, 4.0)
    label_noise: Several[Annotated[Fraction, Field(lt=0.5)]] = (0.01, 0.05)
    epochs: Count = 2


class ReportSection(Section):
    """`report`: the working points and the titles of the report."""

    efficiencies: OneOrMore[Fraction] = (0.5, 0.8, 0.9, 0.95)
    titles: Table[dict[str, str]] = {}
    heading: str = ""


class Config(Section):
    """A whole config, validated. `load_config` makes one."""

    output: Location
    seed: Seed = 1
    data: DataSection
    channels: dict[ChannelName, Several[LabelValue]]
    points: PointsSection
    event_features: Features = ()
    targets: Table[dict[ChannelName, Target]] = Field(default={}, max_length=MAX_TARGETS)
    discriminants: Table[dict[ChannelName, DiscriminantSection]] = {}
    systematics: Table[dict[ChannelName, ShiftSection]] = Field(default={}, max_length=MAX_SYSTEMATICS)
    model: ModelSection = ModelSection()
    posterior: PosteriorSection = PosteriorSection()
    training: TrainingSection = TrainingSection()
    conformal: ConformalSection = ConformalSection()
    ood: OodSection = OodSection()
    stress: StressSection = StressSection()
    report: ReportSection = ReportSection()

    @model_validator(mode="before")
    @classmethod
    def _regression_needs_no_channels(cls, given: Any) -> Any:
        is_pure = isinstance(given, dict) and given.get("targets") and not given.get("channels")
        return given | {"channels": NO_CHANNELS} if is_pure else given

    @property
    def classifies(self) -> bool:
        """Whether it has channels, and is not a pure regression."""
        return len(self.channels) > 1

    def check_classifies(self, command: str) -> None:
        """Raise InputError if this is a pure regression, which that `command` has no use for."""
        if not self.classifies:
            raise InputError(f"{command} is about channels, and this config has only targets.")

    @model_validator(mode="after")
    def _has_something_to_predict(self) -> Self:
        if not (self.classifies or (self.targets and self.channels == NO_CHANNELS)):
            raise ValueError("channels: give at least 2, or only targets.")
        if not self.classifies and self.data.label:
            raise ValueError("data.label needs channels. For a pure regression, leave it out.")
        names = [
            f"{name}{suffix}"
            for name in self.targets
            for suffix in ("", "_std", "_std_epistemic", "_low", "_high", "_draws")
        ]
        if len(set(names)) < len(names):
            raise ValueError(
                f"targets: two would write bdgcnn_target_{max(names, key=names.count)}. Rename one."
            )
        for name, spec in self.discriminants.items():
            if set(spec.signal) >= set(self.channels):
                raise ValueError(f"discriminants.{name} has no background.")
        return self

    @property
    def references(self) -> list[str]:
        """For each target, the expression that it is regressed as a ratio to."""
        return [target.ratio_to or "1" for target in self.targets.values()]

    @property
    def periodic_targets(self) -> list[int]:
        """The positions of the periodic ones among the targets."""
        return [at for at, target in enumerate(self.targets.values()) if target.periodic]

    @property
    def target_outputs(self) -> int:
        """How many outputs follow the logits: the targets' means, their widths, and the angles' cosines."""
        return 2 * len(self.targets) + len(self.periodic_targets)

    @property
    def needs_references(self) -> bool:
        """Whether a row needs every `ratio_to` to be scored. Otherwise it lacks just that target."""
        return self.data.as_in_format_3 or (not self.classifies and len(self.targets) == 1)

    @property
    def event_inputs(self) -> tuple[str, ...]:
        """The expressions that scoring needs for each event: its features, and what targets are ratios to."""
        return (*self.event_features, *(own.ratio_to for own in self.targets.values() if own.ratio_to))

    @property
    def groups(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """For each discriminant, masks [channels] of its signal and of its background."""
        groups = {}
        for name, spec in self.discriminants.items():
            signal = np.isin(list(self.channels), spec.signal)
            groups[name] = (
                signal,
                np.isin(list(self.channels), spec.background) if spec.background else ~signal,
            )
        return groups

    @field_validator("channels", mode="before")
    @classmethod
    def _names_alone(cls, given: Any) -> Any:
        """Take a plain list of names as channels that claim no label value."""
        is_names = isinstance(given, list) and all(isinstance(name, str) for name in given)
        return dict.fromkeys(given) if is_names else given

    @property
    def channel_order(self) -> Channels:
        """The channels, in the order that every array has them."""
        return Channels.from_mapping(self.channels)

    def as_typed(self) -> dict[str, Any]:
        """Every key with its value, and "auto" for those that the sample is still to decide."""
        typed = self.model_dump(mode="json")
        for name, section in (("model", self.model), ("training", self.training)):
            typed[name] |= dict.fromkeys(section.undecided, "auto")
        return typed

    def with_data(self, **changes: Any) -> Self:
        """A copy in which the keys of `data` that are named in `changes` are set."""
        return self.replace(data=self.data.replace(**changes))

    @property
    def without_sets(self) -> Self:
        """A copy with the default `conformal`, to read files that lack the observer of the sets' bins."""
        return self.replace(conformal={})

    @property
    def input_names(self) -> tuple[str, ...]:
        """The expressions that the network sees: coordinates, point features, then event features."""
        return (*self.points.columns, *self.event_features)

    @property
    def all_inputs(self) -> list[str]:
        """Every expression that decides what the network sees. A row is known by their branches."""
        points = self.points
        return [
            text
            for text in (*points.columns, points.sort_by, points.cut, *self.event_features, *self.references)
            if text
        ]

    @property
    def titles(self) -> list[str]:
        """What the report calls each channel, in the channels' order."""
        return [self.report.titles.get(name, name) for name in self.channels]

    @property
    def trained_across(self) -> dict[str, ShiftSection]:
        """The systematics that training and calibration draw values of.

        Other weights and other files are not among them: over their priors, they average to the nominal.
        """
        declared = self.systematics.items() if self.training.systematics else ()
        return {name: shift for name, shift in declared if shift.kind == "inputs"}

    def binning_observer(self, observers: np.ndarray, conformal: ConformalSection) -> np.ndarray | None:
        """The values `[events]` in whose bins the sets are calibrated. None if they have no bins.

        Args:
            observers: `[events, observers]`, in the order of this config's `data.observers`.
            conformal: the spec that names the observer. It may be another config's.
        """
        return observers[:, self.data.observers.index(conformal.observer)] if conformal.observer else None

    @model_validator(mode="after")
    def _ood_score_can_vary(self) -> Self:
        spec = self.posterior
        members = 1 if spec.member else spec.members
        self.ood.check_can_vary(members * spec.distinct_networks(spec.draws))
        return self

    @model_validator(mode="after")
    def _learned_priors_can_be_learned(self) -> Self:
        priors = (self.model.prior, *self.model.priors.values())
        if self.posterior.method == "bootstrap" and any("learned" in (one.mean, one.scale) for one in priors):
            raise ValueError("a learned prior needs posterior.method: variational.")
        return self

    @model_validator(mode="after")
    def _systematics_can_be_fitted(self) -> Self:
        for name, shift in self.systematics.items():
            if shift.kind == "inputs" and not shift.sigma:
                raise ValueError(f"systematics.{name} needs sigma, the strength at one standard deviation.")
            if name in (*self.channels, UNCLAIMED_NAME):
                raise ValueError(f"systematics.{name}: the fit has a channel of that name. Choose another.")
        return self

    @model_validator(mode="after")
    def _training_is_consistent(self) -> Self:
        spec = self.training
        if spec.start_from and (self.posterior.warm_start or spec.folds > 1):
            raise ValueError("training.start_from goes with neither posterior.warm_start nor training.folds.")
        return self

    @model_validator(mode="after")
    def _bins_are_in_an_observer(self) -> Self:
        if self.conformal.observer and self.conformal.observer not in self.data.observers:
            raise ValueError(f"conformal.observer: add {self.conformal.observer!r} to data.observers too.")
        return self

    @model_validator(mode="after")
    def _labels_are_unambiguous(self) -> Self:
        claims = Counter(value for values in self.channels.values() for value in set(values))
        if shared := [value for value, count in claims.items() if count > 1]:
            raise ValueError(f"channels: the label value {shared[0]} is claimed by more than one channel.")
        of_files = [group.channel for group in self.data.files if group.channel]
        others = [shift.files for shift in (self.systematics | self.stress.shifts).values() if shift.files]
        groups = [group for files in others for group in (*files.up, *(files.down or ()))]
        named = {
            "data.files": of_files,
            "a shift's files": [group.channel for group in groups if group.channel],
            "targets": [name for target in self.targets.values() for name in target.channels],
            "discriminants": [
                name for own in self.discriminants.values() for name in (*own.signal, *own.background)
            ],
            "conformal.channel_alpha": list(self.conformal.channel_alpha),
            "report.titles": list(self.report.titles),
        }
        known = ", ".join(self.channels)
        for key, names in named.items():
            if unknown := [name for name in names if name not in self.channels]:
                raise ValueError(f"{key}: {unknown[0]!r} is not one of the channels {known}.")
        for name, values in self.channels.items():
            if self.data.label and not values and not of_files:
                raise ValueError(f"channels.{name} needs a label value, as in '{name}: 3'.")
        if self.points.index and not self.data.objects:
            raise ValueError("points.index needs data.objects, the per-tau branches, such as Tau_*.")
        return self

    @model_validator(mode="after")
    def _augmentation_fits_the_inputs(self) -> Self:
        defined, branches = needs(self.input_names, self.points.define)
        for name in self.training.augment.flip:
            if name not in (*defined, *(branch.name for branch in branches)):
                raise ValueError(f"training.augment.flip: no coordinate or feature uses {name!r}.")
            for text in self.input_names:
                if parity(text, name, self.points.define) == NEITHER:
                    raise ValueError(
                        f"training.augment.flip: when {name!r} changes sign, {text!r} neither stays nor "
                        "changes sign. Rewrite that input, or do not flip."
                    )
        programs = [parse(text).steps for text in self.points.columns]
        for text in self.training.augment.noise:
            if parse(text).steps not in programs:
                problem = f"{text!r} is not one of the coordinates or features."
                raise ValueError(f"training.augment.noise: {problem}")
        return self
