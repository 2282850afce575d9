"""Turns `--model` into an architecture, and an architecture into a network."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import timm
import timm.data
import torch
import torchvision
import yaml
from huggingface_hub.errors import RemoteEntryNotFoundError
from timm.models import adapt_input_conv
from timm.models._hub import download_from_hf
from timm.models._input import _RESERVED_MODEL_ARG_KEYS
from torch import nn

from lockstep.config.objects import name_of
from lockstep.config.task_kinds import task_kind
from lockstep.formats.ownership import MODEL_CONFIG, WEIGHTS
from lockstep.nets import hf
from lockstep.nets.depths import HEAD_DEPTHS, DepthProbe, count_depths
from lockstep.nets.folder import (
    FORMAT_WITH_A_VIEW,
    FORMAT_WITH_DEPTHS,
    TRANSFORMERS,
    find_model_folder,
    read_config,
    read_range,
)
from lockstep.nets.hf import MEAN_OF_PATCHES, TransformersNet, without_hub_kernels
from lockstep.nets.library_view import was_saved_again
from lockstep.nets.published import HUB_PREFIXES, fetch_from_hub
from lockstep.nets.small import FastNet, PreActResNet
from lockstep.nets.tfnas import TfNas, check_config, config_from_search
from lockstep.nets.weights import fit_weights, read_state, read_tensors, resample_grid
from lockstep.support.console import log
from lockstep.support.errors import UsageError, brief, some, suggestion
from lockstep.support.files import list_bundled, open_text, read_json
from lockstep.support.sizes import Size
from lockstep.support.tensors import State

_WITH_AUXILIARY_HEADS = ("inception_v3", "googlenet")
_TORCHVISION_SPELLING = {"drop_rate": "dropout", "drop_path_rate": "stochastic_depth_prob"}

OWN_MODULE = "python"  # the family of a module that a caller built, and that Lockstep cannot build again
_SMALL_FAMILIES: dict[str, Callable[..., nn.Module]] = {"preact_resnet": PreActResNet, "fastnet": FastNet}
_IMAGENET = {"input_size": [3, 224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_CIFAR = {"input_size": [3, 32, 32], "mean": [0.4914, 0.4822, 0.4465], "std": [0.247, 0.2435, 0.2616], "crop_pct": 1.0}
_KEPT_FROM_TIMM = ("fixed_input_size", "first_conv", "classifier", "license")
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w.-]+)?")
_FILE_SUFFIXES = (".yaml", ".yml", ".config", ".json", ".pth", ".tar", ".safetensors")
_TORCH_FILE_STARTS = (b"PK", b"\x80\x02")  # torch.save writes a zip file, or in its older format a pickle


def find_weights(spec: str) -> tuple[str, Any]:
    """The architecture and published weights of NAME, or of NAME.WEIGHTS such as resnet50.IMAGENET1K_V1."""
    name, _, tag = spec.partition(".")
    names = torchvision.models.list_models(torchvision.models)
    if name not in names:
        raise UsageError(f"Unknown model torchvision/{name}.{suggestion(name, names)}")
    choices = torchvision.models.get_model_weights(name).__members__
    choice = tag.upper() or "DEFAULT"
    if choice not in choices:
        raise UsageError(f"torchvision/{name} has no weights called {tag}. It has: {', '.join(choices)}.")
    return name, choices[choice]


def data_config(weights: Any) -> dict[str, Any]:
    transform = weights.transforms()
    size = transform.crop_size[0]
    return {
        "input_size": [3, size, size],
        "mean": transform.mean,
        "std": transform.std,
        # timm floors size / crop_pct, so the quotient must not fall a hair short of torchvision's resize.
        "crop_pct": int(size / transform.resize_size[0] * 1e6) / 1e6,
        "interpolation": transform.interpolation.value,
    }


def own_arguments(name: str, size: int, pretrained: bool) -> dict[str, Any]:
    if name in _WITH_AUXILIARY_HEADS:
        return {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    if name.startswith("vit_"):
        return {"image_size": size}
    return {}


def build(name: str, num_classes: int, in_chans: int = 3, **arguments: Any) -> nn.Module:
    arguments = {_TORCHVISION_SPELLING.get(key, key): value for key, value in arguments.items()}
    network = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if in_chans != 3:
        stem = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        stem.in_channels = in_chans
        # Dividing by the root of 3 gives the sum of three random channels the variance of one.
        stem.weight = nn.Parameter(adapt_input_conv(in_chans, stem.weight.detach()) / (3**0.5 if in_chans == 1 else 1))
    return network


def download(weights: Any) -> State:
    state = weights.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")
    # The published DenseNets predate a ban on dots in module names.
    return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", key): value for key, value in state.items()}


def _without_reserved(arguments: Any, origin: object) -> dict[str, Any]:
    """As timm has it: a folder may configure a network, and not name files to load or a cache to write."""
    if not isinstance(arguments or {}, dict):
        raise UsageError(f"model_args in the {MODEL_CONFIG} of {origin} must be a mapping. Restore the file.")
    if reserved := sorted(_RESERVED_MODEL_ARG_KEYS.intersection(arguments or ())):
        log.warning(f"The model_args of {origin} cannot set {some(reserved)}, which is ignored.")
    return {key: value for key, value in (arguments or {}).items() if key not in reserved}


@dataclass(frozen=True)
class Guess:
    """Why the `data_config` or the classes of an architecture may not be those of its weights."""

    cause: str
    settings: tuple[str, ...] = ("mean", "std")  # those that say what is unknown
    other_remedy: str = ""  # a sentence

    @classmethod
    def of_input(cls, cause: str, known: dict[str, Any]) -> "Guess | None":
        unknown = tuple(name for name in ("mean", "std", "input_size") if name not in known)
        return cls(cause, unknown) if unknown else None


@dataclass
class Architecture:
    """All that is needed to build a network again. `source` and `classes` belong to its published weights."""

    family: str  # timm, torchvision, tfnas, TRANSFORMERS, one of _SMALL_FAMILIES, or OWN_MODULE
    name: str
    data_config: dict[str, Any]
    arguments: dict[str, Any] = field(default_factory=dict)
    source: Any = None
    num_classes: int = 1000
    classes: list[str] | None = None
    saved: dict[str, Any] = field(default_factory=dict)  # their config.json, if that is Lockstep's or timm's
    guess: Guess | None = None

    @classmethod
    def of_module(cls, module: nn.Module) -> "Architecture":
        """A module that timm made says how its weights want their input."""
        published = getattr(module, "pretrained_cfg", None)
        if not isinstance(published, dict):
            published = {}
        return cls(OWN_MODULE, name_of(module), _IMAGENET | published)

    @classmethod
    def from_folder(cls, folder: Path) -> "Architecture":
        config = read_config(folder)
        if not task_kind(config["task"]).takes("model"):
            raise UsageError(f"{folder} holds a {config['task']} model, and a classifier is needed.")
        known = config.get("pretrained_cfg", config)
        data_config = _IMAGENET | known | read_range(config, folder / MODEL_CONFIG)
        family = config.get("family", "timm")
        arguments = _without_reserved(config.get("model_args"), folder)
        if family == "tfnas":
            check_config(arguments["config"], folder)
        elif family == "timm" and (":" in config["architecture"] or not timm.is_model(config["architecture"])):
            raise UsageError(
                f"{folder} holds the model {config['architecture']}, which timm does not know. If your own Python "
                "file registers it, give that file as --model-code: Lockstep runs no code from a model folder."
            )
        return cls(
            family=family,
            name=config["architecture"],
            data_config=data_config,
            arguments=arguments,
            source=folder,
            num_classes=config.get("num_classes", data_config.get("num_classes", 1000)),
            classes=config.get("label_names"),
            saved=config,
            guess=Guess.of_input(f"{folder / MODEL_CONFIG} does not give the preprocessing", known),
        )

    def to_config(self, data_config: dict[str, Any], classes: list[str]) -> dict[str, Any]:
        kept = {key: self.data_config[key] for key in _KEPT_FROM_TIMM if self.data_config.get(key) is not None}
        return {
            "architecture": self.name,
            "family": self.family,
            "model_args": self.arguments,
            "num_classes": len(classes),
            "pretrained_cfg": kept | data_config | {"num_classes": len(classes)},
            "label_names": classes,
        }

    @property
    def needs_its_size(self) -> bool:
        is_torchvision_vit = self.family == "torchvision" and self.name.startswith("vit_")
        return is_torchvision_vit or bool(self.data_config.get("fixed_input_size"))

    @property
    def trained_size(self) -> Size:
        """Of its published weights."""
        return Size.of(self.data_config["input_size"])

    @property
    def head_depths(self) -> int:
        return self.arguments.get(HEAD_DEPTHS, 1)

    def count_depths(self) -> int:
        """Those that a probe can take."""
        if self.family != "timm":
            return 1
        with contextlib.suppress(Exception), torch.device("meta"):  # building it for use names any fault
            return count_depths(_construct(self.with_head_depths(1), 1, published=None))
        return 1

    def with_head_depths(self, depths: int) -> "Architecture":
        """The head of its published weights is of no use at another number."""
        if depths == self.head_depths:
            return self
        if self.family != "timm":
            raise UsageError(f"--head-depths needs one of timm's models, and {self.name} is none. Remove it.")
        arguments = {key: value for key, value in self.arguments.items() if key != HEAD_DEPTHS}
        arguments |= {HEAD_DEPTHS: depths} if depths > 1 else {}
        return dataclasses.replace(self, arguments=arguments, num_classes=0, classes=None)

    def with_towers_pooling(self) -> "Architecture":
        """In place of that of a classifier that is built on the tower."""
        if self.family != TRANSFORMERS or not isinstance(self.source, str):
            return self
        return dataclasses.replace(self, arguments={"config": self.arguments["config"]})

    def fitted(self, size: Size | int, pretrained: bool, **arguments: Any) -> "Architecture":
        """With the arguments that are not None, for inputs of `size`."""
        size = Size.of(size)
        own: dict[str, Any] = {}
        if self.family == "torchvision":
            own = own_arguments(self.name, size.height, pretrained) | self.arguments
            if self.needs_its_size:
                if not size.is_square:
                    raise UsageError(f"torchvision's {self.name} takes square inputs only. Give one of timm's ViTs.")
                own["image_size"] = size.height
        elif self.needs_its_size and size != self.trained_size:
            own = {"img_size": size.for_timm}  # ViTs need it, and ResNets refuse it
        given = {key: value for key, value in arguments.items() if value is not None}
        return dataclasses.replace(self, arguments=self.arguments | own | given)


def _from_yaml(path: Path) -> Architecture:
    with open_text(path) as file:
        try:
            definition = yaml.safe_load(file)
        except yaml.YAMLError as error:
            raise UsageError(f"{path} is not valid YAML: {brief(error)}. Mend it.") from error
    # Compared with a list, since the file may give a family that cannot be hashed.
    if not isinstance(definition, dict) or definition.get("family") not in list(_SMALL_FAMILIES):
        raise UsageError(f"{path} must set family to one of {', '.join(_SMALL_FAMILIES)}, as the files in models/ do.")
    family = definition.pop("family")
    return Architecture(family, path.stem, _CIFAR, arguments=definition, num_classes=10)


def _from_tfnas_file(path: Path) -> Architecture:
    """The file is a model.config, or a search checkpoint to derive one from."""
    with open(path, "rb") as raw:
        is_torch_file = raw.read(2) in _TORCH_FILE_STARTS or path.suffix == ".safetensors"
    config = config_from_search(read_tensors(path), path) if is_torch_file else read_json(path)
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a TF-NAS model.config: it must hold one JSON object.")
    check_config(config, path)
    num_classes = config["classifier"]["out_features"]
    return Architecture("tfnas", "tfnas", _IMAGENET, arguments={"config": config}, num_classes=num_classes)


def _from_file(path: Path) -> Architecture:
    if path.suffix in (".yaml", ".yml"):
        return _from_yaml(path)
    return _from_tfnas_file(path)


def _with_timm_weights(spec: str, name: str, config: dict[str, Any], *, arguments: dict[str, Any]) -> Architecture:
    return Architecture(
        family="timm",
        name=name,
        data_config=timm.models.PretrainedCfg().to_dict() | config,
        arguments=arguments,
        source=spec,
        num_classes=config.get("num_classes", 1000),
        classes=config.get("label_names"),
    )


def _from_transformers(source: str, published: dict[str, Any]) -> Architecture:
    config = hf.image_config(published, source)
    labels = hf.read_published_labels(published)
    has_imagenet_labels = len(labels) == 1000 and labels[0].startswith("tench")  # data names those by their synsets
    pooling = {"global_pool": MEAN_OF_PATCHES} if labels and "vision_config" in published else {}
    known, fault = hf.data_config(source, config)
    return Architecture(
        family=TRANSFORMERS,
        name=config["model_type"],
        data_config=_IMAGENET | known,
        arguments={"config": config, **pooling},
        source=source,
        num_classes=len(labels),
        classes=None if has_imagenet_labels else labels or None,
        saved={"problem_type": published.get("problem_type")},
        guess=Guess.of_input(fault, known),
    )


def _from_hub(spec: str) -> Architecture:
    repository = spec.partition(":")[2]
    try:
        whole_config = read_json(Path(download_from_hf(repository, MODEL_CONFIG)))  # timm drops the keys that are ours
        if isinstance(whole_config, dict) and whole_config.keys() >= {"format_version", "family"}:
            return _from_any_folder(fetch_from_hub(spec))
    except UsageError:
        raise
    except RemoteEntryNotFoundError as error:
        raise UsageError(f"{spec} is no model of timm's or transformers': {brief(error)}. Give another.") from error
    except Exception as error:
        raise UsageError(f"Cannot download {spec}: {brief(error)}. Check the name and the network.") from error
    if hf.is_in_their_format(whole_config):
        if "@" in repository:
            raise UsageError(f"{spec} names a revision. Fetch it with `hf download`, and give its folder as --model.")
        return _from_transformers(repository, whole_config)
    if not isinstance(whole_config, dict) or "architecture" not in whole_config:
        raise UsageError(
            f"{spec} is no model of timm's or transformers': its {MODEL_CONFIG} has neither an architecture nor a "
            "model_type. Give another."
        )
    config, name, arguments = timm.models.load_model_config_from_hf(repository)
    architecture = _with_timm_weights(
        spec, name, config | read_range(whole_config, spec), arguments=_without_reserved(arguments, spec)
    )
    return dataclasses.replace(architecture, saved=whole_config)


def _from_any_folder(folder: Path) -> Architecture:
    config = read_json(folder / MODEL_CONFIG)
    if hf.is_in_their_format(config):
        return _from_transformers(str(folder), config)
    if isinstance(config, dict) and "model_type" in config and was_saved_again(folder / WEIGHTS):
        return _from_transformers(str(folder), config)
    return Architecture.from_folder(folder)


def _from_timm(spec: str) -> Architecture:
    name = spec.partition(".")[0]
    if ":" in spec or not timm.is_model(name):
        nearest = suggestion(name, [*timm.list_models(), *list_bundled("models")])
        raise UsageError(
            f"Unknown model {spec}.{nearest} Give a name from `lockstep models`, USER/NAME on the Hub, or a path."
        )
    try:
        found = timm.models.get_pretrained_cfg(spec)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(f"{name}.*")) or "none"
        raise UsageError(f"Unknown weights {spec}. The published ones are: {tags}.") from error
    config = (found or timm.models.PretrainedCfg()).to_dict()
    if found and found.has_weights:
        return _with_timm_weights(spec, name, config, arguments={})
    return Architecture("timm", name, config)


def find_architecture(spec: str) -> Architecture:
    models = list_bundled("models")
    path = Path(spec.removeprefix("local-dir:"))
    if spec.startswith("torchvision/"):
        name, weights = find_weights(spec.removeprefix("torchvision/"))
        return Architecture("torchvision", name, data_config(weights), source=weights)
    if spec in models or path.is_file():
        return _from_file(models.get(spec, path))
    if spec.startswith("local-dir:") or (path.is_dir() and not timm.is_model(spec)):
        return _from_any_folder(find_model_folder(str(path)))
    if spec.startswith(HUB_PREFIXES):
        return _from_hub(spec)
    if _REPOSITORY.fullmatch(spec) and not path.parent.exists() and path.suffix not in _FILE_SUFFIXES:
        return _from_hub(HUB_PREFIXES[0] + spec)
    return _from_timm(spec)


@without_hub_kernels()
def _construct(architecture: Architecture, num_classes: int, published: str | None) -> nn.Module:
    """`published` names weights that the family's own library loads."""
    arguments: dict[str, Any] = architecture.arguments | {"num_classes": num_classes}
    if architecture.family == "timm":
        depths = arguments.pop(HEAD_DEPTHS, None)
        network = timm.create_model(published or architecture.name, pretrained=bool(published), **arguments)
        return DepthProbe(network, depths, num_classes) if depths else network
    if architecture.family == "torchvision":
        return build(architecture.name, **arguments)
    if architecture.family == TRANSFORMERS:
        return TransformersNet(**arguments, source=published)
    if architecture.family == "tfnas":
        return TfNas(**arguments)
    return _SMALL_FAMILIES[architecture.family](**arguments)


def _load_with_timm(architecture: Architecture, num_classes: int, timm_weights: str) -> nn.Module | None:
    """None if the weights are for another input size, and timm's loader does not resample this family's."""
    try:
        return _construct(architecture, num_classes, timm_weights)
    except RuntimeError as error:
        if "img_size" in architecture.arguments and "size mismatch" in str(error):
            return None
        raise


def _load_published_state(source: Any) -> State:
    if isinstance(source, Path):
        return read_state(source / WEIGHTS)
    if isinstance(source, str):
        return timm.create_model(source, pretrained=True).state_dict()
    return download(source)


def _construct_and_load(architecture: Architecture, num_classes: int, *, source: Any, whole: bool) -> nn.Module:
    """`source` is a timm or transformers name, a model folder, torchvision's weights, or None for random weights."""
    if architecture.family == TRANSFORMERS and isinstance(source, str):
        if whole and (problem := architecture.saved.get("problem_type")) not in (None, "single_label_classification"):
            raise UsageError(
                f"The head of {source} is for {problem}, and Lockstep would read it as one class an image. Run it in "
                "transformers, or train on it with --config probe and its --task."
            )
        network = _construct(architecture, num_classes, source)
        if whole and isinstance(network, TransformersNet):
            network.require_published_head(source)
        return network
    timm_weights = source if isinstance(source, str) else None
    if isinstance(source, Path) and architecture.family == "timm" and not whole:
        timm_weights = f"local-dir:{source}"  # its loader also renames the tensors of older folders
    trained_size = architecture.trained_size
    size = Size.of(architecture.arguments.get("img_size") or trained_size)
    # timm takes a saved grid of patches for a square, and leaves alone one that has as many patches as the new.
    misleads_timm = size != trained_size and (size.area == trained_size.area or not trained_size.is_square)
    # It also takes any stem for one of three colours, and starts another anew.
    channels = {architecture.data_config["input_size"][0], architecture.arguments.get("in_chans", 3)}
    misleads_timm |= architecture.data_config["input_size"][0] != 3 and not channels <= {1, 3}
    # And it would read a head that gives numbers in their own units, where training needs the standardized one. A
    # probe on several depths it cannot read at all.
    misleads_timm |= architecture.saved.get("format_version") in (FORMAT_WITH_A_VIEW, FORMAT_WITH_DEPTHS)
    if timm_weights and not misleads_timm:
        loaded = _load_with_timm(architecture, num_classes, timm_weights)
        if loaded is not None:
            return loaded
    network = _construct(architecture, num_classes, published=None)
    if source is None:
        return network
    origin = source / WEIGHTS if isinstance(source, Path) else source
    state = resample_grid(_load_published_state(source), network, trained_size)
    if isinstance(network, TransformersNet):
        network.refuse_other_names(state, origin, saved_by=architecture.arguments["config"].get("transformers_version"))
    fit_weights(network, state, origin=origin, whole=whole, width=num_classes)
    return network


def build_classifier(architecture: Architecture, num_classes: int, pretrained: bool, whole: bool = False) -> nn.Module:
    """With `whole`, the weights must cover the network, head included."""
    name = architecture.name
    if architecture.family == OWN_MODULE:
        raise UsageError(
            f"{architecture.source} holds the weights of your own module ({name}), which only your code can build. "
            "In Python, give that module as model= to lockstep.load, or to lockstep.fit with initial_checkpoint=."
        )
    source = architecture.source if pretrained else None
    if pretrained and source is None:
        raise UsageError(f"{name} has no published weights. Remove --pretrained, or give --initial-checkpoint.")
    if not num_classes:
        raise UsageError(
            f"{architecture.source} is a backbone, with no head to give an answer. Train one with --config probe, or "
            "take its features with `lockstep embed`."
        )
    try:
        return _construct_and_load(architecture, num_classes, source=source, whole=whole)
    except UsageError:
        raise
    except (TypeError, AssertionError) as error:
        raise UsageError(
            f"Cannot build {name}: {brief(error)}. It may not take one of --drop, --drop-path, --drop-block, --gp, "
            "--bn-eps, --aux-factor, --model-kwargs or this --img-size."
        ) from error
    except Exception as error:
        if source is None:
            raise UsageError(f"Cannot build {name}: {brief(error)}. Check --model-kwargs and --img-size.") from error
        raise UsageError(
            f"Cannot download or load the weights of {name}: {brief(error)}. Check the network and the name, "
            "or give a local file as --initial-checkpoint."
        ) from error


def read_published_classes(architecture: Architecture) -> tuple[list[str], list[str]]:
    """The identifiers that data is matched with, and the names that people read."""
    if architecture.classes:
        return architecture.classes, architecture.classes
    subset = timm.data.infer_imagenet_subset({"num_classes": architecture.num_classes})
    if subset is None:
        numbers = [str(index) for index in range(architecture.num_classes)]
        return numbers, numbers
    info = timm.data.ImageNetInfo(subset)
    return info.label_names(), [text.partition(",")[0] for text in info.label_descriptions()]
