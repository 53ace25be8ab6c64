"""Pretrained models of the `transformers` library, whole or with LoRA adapters from `peft`."""

import warnings
from collections.abc import Hashable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.files import Loaded, load_once, stamps
from fedsim_des.core.options import Count, ExistingPath, Options
from fedsim_des.problems.hub import SAFELY, Pretrained, files_of, load_tokenizer, using
from fedsim_des.problems.models import ModuleModel, Shape, seeded
from fedsim_des.problems.templates import copy_of

if TYPE_CHECKING:
    from torch import nn

_HEADS = {
    "sequence_classification": ("AutoModelForSequenceClassification", "SEQ_CLS"),
    "token_classification": ("AutoModelForTokenClassification", "TOKEN_CLS"),
    "causal_lm": ("AutoModelForCausalLM", "CAUSAL_LM"),
    "image_classification": ("AutoModelForImageClassification", None),
}
"""The class in `transformers`, and the task in `peft`."""


class Lora(Options):
    """Freeze the model, and train its head and a product B A beside some weights. A and B are averaged separately."""

    rank: Count = 8
    """The rows of A."""
    alpha: Annotated[float, Field(gt=0)] = 16
    """B A is multiplied by `alpha` / `rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """On the adapters' inputs."""
    target_modules: tuple[str, ...] | str | None = None
    """The names of the layers to adapt, or `all-linear`. By default `peft`'s choice, or all if it has none."""
    freeze_a: bool = False
    """Leave A as it was drawn, the same for all. Only B travels, and its average is that of the clients' B A."""

    def adapt(self, module: Any, task: str | None, whole: list[str]) -> "nn.Module":
        """The layers named in `whole` are trained as they are."""
        targets: Any = self.target_modules
        with using("peft", "add the adapters") as peft, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # It sets that itself.
            known = module.config.model_type in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
            targets = targets or (None if known else "all-linear")
            config = peft.LoraConfig(
                task_type=task,
                r=self.rank,
                lora_alpha=self.alpha,
                lora_dropout=self.dropout,
                target_modules=list(targets) if isinstance(targets, tuple) else targets,
                modules_to_save=whole or None,
            )
            module = peft.get_peft_model(module, config)
        for name, parameter in module.named_parameters():
            if self.freeze_a and (".lora_A." in name or ".lora_embedding_B." in name):  # The factor that is random.
                parameter.requires_grad_(False)
        return module


def _switch(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class Transformer(ModuleModel, kind="huggingface"):
    """A pretrained model of `transformers`, with weights in safetensors. Code that comes with a model is never run."""

    only_scores = True
    probe_rows = 4
    library_bytes = 256 * 2**20

    name: Pretrained | None = None
    """Its name on the hub."""
    path: ExistingPath | None = None
    """Or a folder that `save_pretrained` wrote."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    head: Literal["sequence_classification", "token_classification", "causal_lm", "image_classification"] = (
        "sequence_classification"
    )
    """What it predicts; classification includes regression. Each seed draws a head that the weights lack."""
    lora: Annotated[Lora | bool | None, BeforeValidator(_switch)] = None
    """`true`, or its options. Without it, every weight is trained and sent."""

    _carried: Loaded[dict[str, bytes]] | None = PrivateAttr(default=None)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either the model's `name` on the hub, or the `path` of its folder")
        if self.path and not self.path.is_dir():
            raise InputError("must be the folder that holds config.json and the weights", ("path",))
        return self

    @property
    def source(self) -> str | Path:
        return self.path or self.name or ""

    def files(self) -> list[Path]:
        return [] if self._carried else files_of(self.source, ".json", ".safetensors")

    def preloaded(self) -> Self:
        if not (files := self.files()):
            return self
        copy = self.model_copy()
        copy._carried = load_once(stamps(files), lambda: {file.name: file.read_bytes() for file in files})
        return copy

    def build(self, input_shape: Shape, outputs: int) -> "nn.Module":
        import torch

        where = self._carried or self.source, self.revision, stamps(self.files())
        base, missing = _load(*where, self.head, outputs, frozen=bool(self.lora))
        module: Any = copy_of(base)
        spread = getattr(module.config, "initializer_range", 0.02)
        for name, parameter in module.named_parameters():
            if name in missing and parameter.ndim > 1:
                parameter.data = torch.randn_like(parameter) * spread
        if not isinstance(self.lora, Lora):
            return module
        body = f"{module.base_model_prefix}."
        heads = [
            name for name, _ in module.named_parameters() if self.head != "causal_lm" and not name.startswith(body)
        ]
        whole = {
            name.rpartition(".")[0] if name.startswith(body) else name.split(".")[0] for name in (*heads, *missing)
        }
        return self.lora.adapt(module, _HEADS[self.head][1], sorted(whole))


@lru_cache(maxsize=1)
def _load(
    source: Any, revision: str | None, stamp: Hashable, head: str, outputs: int, frozen: bool
) -> tuple["nn.Module", set[str]]:
    """The model, and the names of the parameters that its files lack."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, seeded(0):
        if isinstance(source, Loaded):
            for name, content in source.content.items():
                Path(folder, name).write_bytes(content)
            source = Path(folder)
        module, missing = _read(source, revision, head, outputs)
    return module.requires_grad_(False) if frozen else module, missing


def _read(source: str | Path, revision: str | None, head: str, outputs: int) -> tuple["nn.Module", set[str]]:
    with using("transformers", f"load {source}") as transformers:
        config = transformers.AutoConfig.from_pretrained(source, revision=revision, **SAFELY)
        config.use_cache = False
        if head != "causal_lm":
            config.num_labels = outputs
        elif type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
            raise ValueError("it is an encoder, which would see the token that it is to predict")
        if head == "sequence_classification" and getattr(config, "pad_token_id", None) is None:
            # A decoder classifies at the last token that is not padding.
            config.pad_token_id = getattr(config, "eos_token_id", None)
            with suppress(InputError):
                config.pad_token_id = load_tokenizer(source, revision).pad_token_id
        module, found = getattr(transformers, _HEADS[head][0]).from_pretrained(
            source,
            config=config,
            revision=revision,
            dtype="float32",
            attn_implementation="eager",  # The model's own settings could name a kernel on the hub.
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **SAFELY,
        )
        missing = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
        missing &= dict(module.named_parameters()).keys()
        body = f"{module.base_model_prefix}."
        if lacking := sorted(name for name in missing if name.startswith(body) and ".pooler." not in name):
            raise ValueError(
                f"its weights do not fit its config.json: {len(lacking)} are missing, such as {lacking[0]}"
            )
    return module, missing
