"""Reads a Hugging Face config, in whichever form it comes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}; expected a JSON object.")
    return contents


def some(names: Any, limit: int = 4) -> str:
    """For a message that says what was found."""
    names = list(map(str, names))
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit) or "nothing"


def not_found(wanted: str, folder: Path) -> FileNotFoundError:
    if not folder.is_dir():
        return FileNotFoundError(f"There is no folder {folder}; expected a local one with {wanted}.")
    return FileNotFoundError(f"{folder} has no {wanted}; found {some(sorted(os.listdir(folder)))}.")


def read_config(source: Any) -> dict[str, Any]:
    """The language model's settings, from `config.json`, its folder, a mapping or a `transformers` config."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        path = path if path.is_file() or path.suffix == ".json" else path / "config.json"
        if not path.is_file():
            raise not_found(path.name, path.parent)
        source = read_json(path)
    elif hasattr(source, "to_dict"):
        source = source.to_dict()
    if not isinstance(source, Mapping):
        raise TypeError(f"config is {source!r}; expected a path, a mapping or a transformers config.")
    if source.get("text_config"):
        inherited = {key: source[key] for key in ("model_type", "quantization_config") if key in source}
        return inherited | read_config(source["text_config"])
    return dict(source)


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings from either layout of a config, completed as `transformers` does."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    longest, original = config.get("max_position_embeddings"), "original_max_position_embeddings"
    rope = {"rope_type": given.get("type", "default"), "rope_theta": config.get("rope_theta") or 10000}
    rope |= {key: value for key, value in given.items() if value is not None}
    if context := config.get(original) or rope.get(original) or longest:
        rope[original] = context
    return ({"factor": longest / context} if longest and context else {}) | rope
