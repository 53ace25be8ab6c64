"""Data sets of the `datasets` library: text, which is tokenised here, images and numbers."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.files import COMPRESSIONS, reading
from fedsim_des.core.options import Count, ExistingPath
from fedsim_des.core.tabular import TEXT, Sheet
from fedsim_des.problems.dataset import Raw, Samples
from fedsim_des.problems.fields import packed
from fedsim_des.problems.hub import Pretrained, files_of, load_tokenizer, using
from fedsim_des.problems.memory import require_memory
from fedsim_des.problems.padding import PADDING
from fedsim_des.problems.sources.arrays import as_array
from fedsim_des.problems.sources.base import Stored
from fedsim_des.problems.sources.tables import Column, Columns, Csv

NEXT_TOKEN = "next_token"
_READERS = {".json": "from_json", ".jsonl": "from_json", ".parquet": "from_parquet"}
_TOKENS = {"input_ids", "attention_mask", "token_type_ids"}
_TOKENISED_AT_ONCE = 4096


class _Part(NamedTuple):
    """The columns of one split that are used."""

    inputs: dict[str, list[Any]]
    labels: Any
    clients: Any
    class_names: list[str] | None = None


class HuggingFaceData(Stored, kind="huggingface"):
    """A data set of the `datasets` library. Text is tokenised; all else reaches the model under its column's name."""

    name: str | None = None
    """Its name on the hub."""
    path: ExistingPath | None = None
    """Or a folder, from `save_to_disk` or as `load_dataset` reads it; or a CSV, JSON lines or Parquet file."""
    test_path: ExistingPath | None = None
    """A second file, of test rows."""
    subset: str | None = None
    """The configuration of a data set that has several."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    train_split: str = "train"
    """The split to train on."""
    test_split: str | None = None
    """The split to test on. By default `test`, if there is one."""
    inputs: Columns | None = None
    """A column of text, or a pair; or columns of images or numbers. By default `text`, or the only one left."""
    label: Column = "label"
    """The column to predict, which may also be `labels`; or `next_token`, as is the default for a `causal_lm`."""
    client: Column | None = None
    """The column that names each row's client."""
    tokenizer: Pretrained | None = None
    """A name on the hub, or a folder. By default the model's."""
    tokenizer_revision: str | None = None
    """A branch, tag or commit of that name."""
    max_length: Count = 128
    """Texts are cut to this many tokens, and padded to the longest."""
    encoding: str = "utf-8-sig"
    """For a CSV file, as in `csv`."""
    merge_spellings: bool | None = None
    """Whether labels or clients such as `Yes` and `yes.` are one. If unset, a mix is an error."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name is None) == (self.path is None):
            raise ValueError("give either the data set's `name` on the hub, or the `path` of a folder or file")
        return self

    def paths(self) -> list[Path]:
        given = filter(None, (self.path, self.test_path))
        found = [file for path in given for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
        # `datasets` leaves files named cache-* beside a data set that it has worked on.
        own = [file for file in found if file.is_file() and not file.match("cache-*.arrow")]
        return own + files_of(self.tokenizer, ".json", ".txt", ".model")

    def read(self) -> Raw:
        parts = self._parts()
        sizes = [len(next(iter(part.inputs.values()))) for part in parts]
        inputs, labels = self._arrays(parts)
        x, fields = packed(inputs)
        xs, ys = (np.split(array, sizes[:1]) for array in (x, labels))
        clients = [None if part.clients is None else as_array(part.clients) for part in parts]
        train, *test = (Samples(*each, fields) for each in zip(xs, ys, clients, strict=False))
        return Raw(train, test[0] if test else None, class_names=parts[0].class_names)

    def _parts(self) -> list[_Part]:
        if self.path and self.path.is_file():
            parts = [self._file(self.path, True)]
        else:
            splits = self._splits()
            test = self.test_split or ("test" if "test" in splits and not self.test_path else None)
            names = {"train_split": self.train_split} | ({"test_split": test} if test else {})
            for key, name in names.items():
                if name not in splits:
                    raise InputError(unknown("split", name, map(str, splits)), (key,))
            parts = [self._columns(splits[name], name, key == "train_split") for key, name in names.items()]
        return [parts[0], self._file(self.test_path, False)] if self.test_path else parts

    def _splits(self) -> Mapping[str, Any]:
        source = str(self.path or self.name)
        with using("datasets", f"load {source}", ("path" if self.path else "name",)) as datasets:
            if self.path and any((self.path / name).exists() for name in ("dataset_dict.json", "state.json")):
                found = datasets.load_from_disk(source)
            else:
                found = datasets.load_dataset(source, self.subset, revision=self.revision)
        return found if isinstance(found, Mapping) else {"train": found}

    def _file(self, path: Path, trains: bool) -> _Part:
        suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
        if suffix not in _READERS:
            with reading(path, "a table", "path" if trains else "test_path"):
                return self._delimited(path, trains)
        with using("datasets", f"read {path}") as datasets, TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            data = getattr(datasets.Dataset, _READERS[suffix])(str(path), cache_dir=cache, keep_in_memory=True)
        return self._columns(data, path.name, trains)

    def _delimited(self, path: Path, trains: bool) -> _Part:
        """Read as `csv` reads it, since `datasets` knows one separator and takes the text 'None' for a gap."""
        required = (self.inputs or ("text",)) if self.label == NEXT_TOKEN else self.label
        reader = self._reader(path, required)
        table = reader.table(path)
        names = self._input_names([name.lower() for name in table.names if name], self.label)
        inputs = {name: table.cells(name).tolist() for name in names}
        named = self.client and (trains or table.has(self.client))
        clients = reader.spelled([table], self.client)[0] if self.client and named else None
        return _Part(inputs, None if self.label == NEXT_TOKEN else reader.labels([table])[0], clients)

    def _reader(self, path: Path, label: Any) -> Csv:
        options = {key: getattr(self, key) for key in ("task", "encoding", "merge_spellings")}
        return Csv.model_validate({"path": path, "label": label, **options})

    def _spelled(self, values: Any, column: str | None, split: str) -> Any:
        """Labels or clients, under the rules that tables have for names."""
        if not (column and values and isinstance(values[0], str)):
            return values
        cells = np.strings.strip(np.array(values, TEXT))
        table = Sheet(Path(split), [column], [cells], np.arange(1, len(values) + 1))
        return self._reader(Path(), column).spelled([table], column)[0]

    def _columns(self, data: Any, split: str, trains: bool) -> _Part:
        def column(name: str, key: str) -> list[Any]:
            if name not in data.column_names:
                raise InputError(unknown("column", name, data.column_names), (key,))
            with using("datasets", f"read the column '{name}'", (key,)):
                values = data.with_format(None).select_columns(name)[:][name]
            for row in (row for row, value in enumerate(values) if value is None):
                raise InputError(f"row {row} (counted from 0) of {split} has no '{name}'", (key,))
            return values

        if not len(data):
            raise InputError(f"{split} has no rows")
        plural = self.label == "label" and {"label", "labels"} & set(data.column_names) == {"labels"}
        label = "labels" if plural else self.label
        labels = None if label == NEXT_TOKEN else column(label, "label")
        classes = getattr(data.features.get(label), "names", None)
        if classes and labels and min(labels) < 0:
            advice = "" if trains else "; name a split that has them, such as `test_split: validation`"
            raise InputError(f"some rows of {split} have no label{advice}", ("label",))
        named = self.client and (trains or self.client in data.column_names)
        clients = column(self.client, "client") if self.client and named else None
        inputs = {name: column(name, "inputs") for name in self._input_names(data.column_names, label)}
        return _Part(inputs, self._spelled(labels, label, split), self._spelled(clients, self.client, split), classes)

    def _input_names(self, columns: list[str], label: str) -> list[str]:
        taken = {name.lower() for name in (label, self.client) if name}
        others = [name for name in columns if name.lower() not in taken]
        if both := [name for name in self.inputs or () if name.lower() == label.lower()]:
            raise InputError(f"'{both[0]}' is the label, so it cannot be an input", ("inputs",))
        if self.inputs or "text" in others:
            return list(self.inputs or ["text"])
        if len(others) != 1 and not ("input_ids" in others and set(others) <= _TOKENS):
            raise InputError(f"say which columns the model reads, of: {', '.join(columns)}", ("inputs",))
        return others

    def _arrays(self, parts: list[_Part]) -> tuple[dict[str, NDArray], NDArray]:
        """The inputs and the labels of all parts' rows."""
        if parts[0].inputs.keys() != parts[-1].inputs.keys():
            raise InputError("the test rows have other columns than the training rows; set `inputs`")
        columns = {name: [value for part in parts for value in part.inputs[name]] for name in parts[0].inputs}
        if texts := [values for values in columns.values() if isinstance(values[0], str)]:
            if len(texts) < len(columns) or len(texts) > 2:
                raise InputError("text is one column, or a pair, with no other inputs beside it", ("inputs",))
            if not all(map(any, texts)):
                raise InputError("a column of text is empty in every row", ("inputs",))
            inputs = self._tokenised(texts)
        else:
            inputs = {name: _stacked(values, name) for name, values in columns.items()}
        if self.label != NEXT_TOKEN:
            if len({isinstance(part.labels[0], str) for part in parts}) > 1:
                raise InputError("the training and the test labels must both be text, or both be numbers")
            return inputs, _stacked([label for part in parts for label in part.labels], self.label)
        if "input_ids" not in inputs:
            raise InputError(f"{NEXT_TOKEN} needs text, or a column of input_ids", ("label",))
        labels = np.where(inputs.get("attention_mask", True), inputs["input_ids"], PADDING)
        return {name: values[:, :-1] for name, values in inputs.items()}, labels[:, 1:]

    def _tokenised(self, texts: list[list[str]]) -> dict[str, NDArray]:
        if self.tokenizer is None:
            raise InputError(
                "text needs a `tokenizer`, or a `model` of kind huggingface, which brings one", ("inputs",)
            )
        tokenizer, rows = load_tokenizer(self.tokenizer, self.tokenizer_revision), len(texts[0])
        advice = "Lower 'max_length', or use fewer rows"
        require_memory(rows * self.max_length * 8 * 3, f"{rows:,} tokenised texts", advice, ("max_length",))
        options = {"padding": "max_length", "truncation": True, "return_attention_mask": True, "return_tensors": "np"}
        with using("transformers", "tokenise the text", ("tokenizer",)):
            pieces = [
                dict(
                    tokenizer(*(t[at : at + _TOKENISED_AT_ONCE] for t in texts), max_length=self.max_length, **options)
                )
                for at in range(0, rows, _TOKENISED_AT_ONCE)
            ]
        longest = max(piece["attention_mask"].sum(1).max() for piece in pieces)
        return {name: np.concatenate([piece[name][:, :longest] for piece in pieces]) for name in pieces[0]}


def _stacked(values: list[Any], column: str) -> NDArray:
    """Images become (channels, height, width)."""
    if hasattr(values[0], "getbands"):
        mode = "L" if all(image.mode in ("1", "L") for image in values) else "RGB"
        values = [np.moveaxis(np.atleast_3d(image.convert(mode)), 2, 0) for image in values]
    try:
        return as_array(values)
    except ValueError:
        raise InputError(f"the rows of '{column}' differ in shape: pad or resize them to one") from None
