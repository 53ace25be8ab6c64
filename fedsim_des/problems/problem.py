"""The `problem` block of a scenario, and each seed's instance of it."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationInfo, field_validator, model_validator

from fedsim_des.core.errors import InputError, InputWarning
from fedsim_des.core.streams import stream
from fedsim_des.problems import flower_partitions  # noqa: F401  It registers its kind.
from fedsim_des.problems.counting import Ints, stratified
from fedsim_des.problems.dataset import Dataset, Needs, Samples
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.problems.memory import require_memory
from fedsim_des.problems.models import ModuleModel, seeded
from fedsim_des.problems.objective import Objective
from fedsim_des.problems.padding import PADDING
from fedsim_des.problems.partitions import UNUSED, Iid, Natural, Partition
from fedsim_des.problems.pretrained import Transformer
from fedsim_des.problems.scaling import prepared
from fedsim_des.problems.sources import DataSource
from fedsim_des.problems.sources.base import Generated, Stored
from fedsim_des.problems.sources.huggingface import NEXT_TOKEN, HuggingFaceData

Fraction = Annotated[float, Field(ge=0, lt=1)]
Chosen = dict[str, tuple[Samples, Ints]]
"""For `train`, `test` and `validation`: the arrays, and which of their rows are used."""


class Problem(Objective):
    """The data, how it is dealt to the clients, and what is trained on it."""

    data: DataSource
    """Where the samples come from."""
    partition: Partition | None = None
    """How training rows are dealt. By default `natural` where the data names clients, and otherwise `iid`."""
    test_fraction: Fraction | None = None
    """The share of all rows to test on, for data with no test split of its own. By default 0.2 for `synthetic` and
    `digits`, and otherwise none."""
    validation_fraction: Fraction = 0.0
    """The share of rows to hold out for validation."""
    test_clients: Literal["seen", "all"] = "seen"
    """Where test rows name their clients: `seen` keeps only the rows of clients that train."""
    weights: Literal["samples", "equal"] = "samples"
    """Each client's share of the objective: by its number of rows, or the same for all that have any."""

    @field_validator("data")
    @classmethod
    def _as_the_model_reads_it(cls, data: DataSource, info: ValidationInfo) -> DataSource:
        if not (isinstance(data, HuggingFaceData) and isinstance(model := info.data.get("model"), Transformer)):
            return data
        defaults: dict[str, Any] = (
            {} if data.tokenizer else {"tokenizer": model.source, "tokenizer_revision": model.revision}
        )
        if model.head == "causal_lm" and "label" not in data.model_fields_set:
            defaults["label"] = NEXT_TOKEN
        return data.model_copy(update=defaults)

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if sum(self._fractions.values()) >= 1:
            message = f"with a test_fraction of {self._fractions['test']}, this leaves no rows to train on"
            raise InputError(message, ("validation_fraction",))
        return self

    def natural_clients(self) -> int | None:
        """The number of clients that the data itself names, if it does."""
        source = self.data.for_run(None, 0) if isinstance(self.data, Stored) else None
        names = source.dataset(self._needs).client_names if source else None
        return None if names is None else len(names)

    def instance(self, clients: int, seed: int) -> Instance:
        """This seed's data, dealt to `clients` clients."""
        require_memory(clients * 64, f"{clients:,} clients", "Lower 'clients'", ("clients",))
        instance = self._instance(self._dataset(clients, seed, PADDING), clients, seed)
        # A loss shows what it makes of the labels only when it runs, which takes data.
        if self._takes_labels_as_values(instance):
            regression = self.model_copy(update={"data": self.data.model_copy(update={"task": "regression"})})
            return regression.instance(clients, seed)
        if (ignored := self.ignored_label(instance)) != PADDING:
            instance = replace(self._instance(self._dataset(clients, seed, ignored), clients, seed), ignored=ignored)
        return instance

    def _takes_labels_as_values(self, instance: Instance) -> bool:
        """Whether whole numbers that were guessed to be classes are targets, which renumbering would change."""
        guessed = isinstance(self.data, Stored) and not self.data.task and not self._needs.task
        names = [name for name in instance.class_names or () if name != PADDING] if self.loss and guessed else []
        if not names or isinstance(names[0], str) or names == [0, 1] or instance.multilabel:
            return False
        from fedsim_des.problems.torch_losses import fits_values

        with suppress(Exception), seeded(0):  # `check` says what is wrong with the model.
            return fits_values(self.loss, *self._trial(instance), len(names))
        return False

    @property
    def pools_rows(self) -> bool:
        return self.weights == "samples"

    def _instance(self, data: Dataset, clients: int, seed: int) -> Instance:
        partition = self.partition or (Iid() if data.client_names is None else Natural())
        members = (
            partition.members(data, clients, stream(seed, "partition")) if isinstance(partition, Natural) else None
        )
        chosen = self._choose_rows(data, members, seed)
        rows = chosen["train"][1]
        owners = np.asarray(partition.owners(data, rows, clients, stream(seed, "partition")))
        if partition.leaves_rows:
            rows, owners = rows[owners != UNUSED], owners[owners != UNUSED]
        if owners.shape != rows.shape or owners.dtype.kind not in "iu" or owners.min() < 0 or owners.max() >= clients:
            message = f"owners() must give each of the {len(rows):,} rows a client from 0 to {clients - 1}"
            raise InputError(message, ("problem", "partition"))
        sizes = np.bincount(owners, minlength=clients)
        weights = sizes if self.weights == "samples" else sizes > 0
        splits = {"train": Split(data.train.x, data.train.y, rows)}
        for name, (part, held) in chosen.items():
            if name == "train" or not len(held):
                continue
            if members is not None and part.client is not None:
                own = np.where(np.isin(part.client[held], members), np.searchsorted(members, part.client[held]), -1)
            else:
                own = partition.held_out(data, rows, owners, part, held, stream(seed, f"{name} clients"))
            splits[name] = Split(part.x, part.y, held, own)
        moments = None
        if isinstance(source := self.data, Stored) and source.prepares:
            splits, moments = prepared(splits, self.dtype, source.standardize, source.impute, data.feature_names)
        instance = Instance(
            train=replace(splits["train"], rows=rows[np.argsort(owners, kind="stable")]),
            offsets=np.concatenate([[0], np.cumsum(sizes)]),
            shares=weights / weights.sum(),
            task=data.task,
            outputs=data.outputs,
            test=splits.get("test"),
            validation=splits.get("validation"),
            class_names=data.class_names,
            feature_names=data.feature_names,
            client_names=None if members is None or not data.client_names else [data.client_names[i] for i in members],
            moments=moments,
            origin=data.origin(),
            multilabel=data.multilabel,
            fields=data.train.fields,
        )
        if not sizes.all():
            # No count in the text, so that a study of many seeds says it once.
            message = "some clients hold no training rows: they have no weight and are never selected"
            warnings.warn(message, InputWarning, stacklevel=1)
        return instance

    @property
    def _fractions(self) -> dict[str, float]:
        test = self.data.default_test_fraction if self.test_fraction is None else self.test_fraction
        return {"test": test, "validation": self.validation_fraction}

    @property
    def _needs(self) -> Needs:
        task = self.model.tasks[0] if len(self.model.tasks) == 1 else None
        images = self.model.kind in ("lenet5", "cnn")
        unrounded = isinstance(self.data, Stored) and self.data.standardize
        return Needs(self.dtype, task, isinstance(self.model, ModuleModel), images, unrounded)  # type: ignore[arg-type]

    def _dataset(self, clients: int, seed: int, ignored: int) -> Dataset:
        if isinstance(self.data, Stored) and (source := self.data.for_run(clients, seed)):
            return source.dataset(self._needs, ignored)
        if not isinstance(self.data, Generated):
            raise InputError("a class of data source must extend Stored or Generated", ("problem", "data"))
        training = 1 - sum(self._fractions.values())
        with self.data.located_errors():
            return self.data.generate(clients, seed, self.dtype, *(f / training for f in self._fractions.values()))

    def _choose_rows(self, data: Dataset, members: Ints | None, seed: int) -> Chosen:
        """Hold rows out, leave out the clients that take no part, and then draw the asked number of training rows."""
        pool, owner = np.arange(len(data.train.y)), data.train.client
        groups = next(g for g in (owner, data.classes, np.zeros_like(pool)) if g is not None)
        chosen: Chosen = {}
        for name, fraction in self._fractions.items():
            if (own := getattr(data, name)) is not None:
                chosen[name] = own, np.arange(len(own.y))
            elif fraction:
                count = max(1, round(fraction * len(groups)))
                if count >= len(pool):
                    raise InputError("this leaves no rows to train on", ("problem", f"{name}_fraction"))
                held = stratified(groups[pool], count, stream(seed, f"{name} rows"))
                chosen[name], pool = (data.train, pool[held]), pool[~held]
        if self.test_fraction is not None and data.test is not None and isinstance(self.data, Stored):
            warnings.warn("test_fraction is not used: the data has its own test split", InputWarning, stacklevel=1)
        if members is not None and owner is not None:
            pool = pool[np.isin(owner[pool], members)]
        if isinstance(self.data, Stored) and self.data.samples:
            if self.data.samples > len(pool):
                raise InputError(f"there are only {len(pool):,} rows to train on", ("problem", "data", "samples"))
            pool = pool[~stratified(groups[pool], len(pool) - self.data.samples, stream(seed, "training rows"))]
        if not len(pool):
            raise InputError("the chosen clients hold no training rows", ("problem", "partition"))
        return {"train": (data.train, pool)} | (chosen if owner is None else self._of_seen(chosen, owner[pool]))

    def _of_seen(self, chosen: Chosen, seen: Ints) -> Chosen:
        kept = dict(chosen)
        for name, (part, rows) in chosen.items():
            if part.client is not None and (name, self.test_clients) != ("test", "all"):
                kept[name] = part, rows[np.isin(part.client[rows], seen)]
        if "test" in kept and not len(kept["test"][1]):
            message = "no test row belongs to a client that trains; set 'test_clients: all' to test on the others"
            raise InputError(message, ("problem", "data"))
        return kept
