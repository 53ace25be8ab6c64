"""What the sources and models of Hugging Face share: finding files, and using the libraries safely and quietly."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from fedsim_des.core.errors import InputError
from fedsim_des.core.usercode import locate

_SETTINGS = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "USE_HUB_KERNELS": "0"}
SAFELY = {"trust_remote_code": False}


def _name_or_folder(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value
    if (path := locate(value)).is_dir():
        return path
    if isinstance(value, Path) or value.startswith((".", "/", "~")):
        raise ValueError(f"no such folder: {path}")
    return str(value)


Pretrained = Annotated[str | Path, BeforeValidator(_name_or_folder)]
"""A name on the hub, or a folder."""


def files_of(source: str | Path | None, *suffixes: str) -> list[Path]:
    """Those of a pretrained model's folder; none for a name."""
    return sorted(path for path in source.iterdir() if path.suffix in suffixes) if isinstance(source, Path) else []


@contextmanager
def using(library: str, purpose: str, key: tuple[str, ...] = ()) -> Iterator[Any]:
    """The library, without telemetry or chatter. Whatever it raises is the input's fault."""
    if find_spec(library) is None:
        raise InputError(f"this needs {library}, which is in an extra: pip install 'fedsim-des[huggingface]'", key)
    os.environ.update(_SETTINGS)
    module = import_module(library)
    # The user may have imported them before the environment was set.
    import_module("huggingface_hub.constants").HF_HUB_DISABLE_TELEMETRY = True  # type: ignore[attr-defined]
    if library == "datasets":
        module.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    with ExitStack() as restore:
        if library != "peft":
            logging = import_module(f"{library}.utils.logging")
            restore.callback(logging.set_verbosity, logging.get_verbosity())
            logging.set_verbosity_error()
            if logging.is_progress_bar_enabled():
                restore.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        try:
            yield module
        except InputError:
            raise
        except Exception as error:
            cause = " ".join(str(error.__cause__ if library == "datasets" and error.__cause__ else error).split())
            if "trust_remote_code" in cause:
                cause = "it needs code that comes with it, which is never run"
            raise InputError(f"cannot {purpose}: {cause[:500] or 'it is empty or damaged'}", key) from error


def load_tokenizer(source: str | Path, revision: str | None = None) -> Any:
    """It pads on the right; with the end-of-text token, if it has none for padding."""
    with using("transformers", f"load the tokenizer of {source}", ("tokenizer",)) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision, **SAFELY)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # What a model's settings alone give.
            raise ValueError("it has no vocabulary")
    tokenizer.padding_side = "right"
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
