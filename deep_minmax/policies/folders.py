"""The policy files in a folder or a glob, and short names that tell them apart."""

import glob
import os
import zipfile
from collections import Counter
from pathlib import Path

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import natural
from deep_minmax.policies.d3rlpy import has_settings
from deep_minmax.policies.dope import is_dope
from deep_minmax.policies.exported import torch_format
from deep_minmax.policies.fitted import BOOSTER_SUFFIXES, booster_library, is_pickled_model

TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ts", ".jit")
HDF5_SUFFIXES = (".hdf5", ".h5")
PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib")
YAML_SUFFIXES = (".yaml", ".yml")


def find_policy_files(source: str, trust_code: bool) -> list[Path] | None:
    """The policies that a folder or a glob holds, in natural order. None if `source` is neither."""
    source = os.path.expanduser(source)
    if os.path.isdir(source):
        matches, asked_for = [source], ""
    elif (
        not os.path.exists(source.rpartition(":")[0])
        and not os.path.exists(source)
        and glob.has_magic(source)
    ):
        matches, asked_for = glob.glob(source, recursive=True), Path(source).suffix.lower()
    else:
        return None
    for folder in list(filter(os.path.isdir, matches)):
        matches += glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    found = []
    for path in map(
        Path, sorted({str(Path(match)) for match in matches if os.path.isfile(match)}, key=natural)
    ):
        suffix = path.suffix.lower()
        # A pattern that spells out a suffix is the user's choice of that format.
        if suffix == asked_for and _may_be_policy(path):
            found.append(path)
        elif suffix in TORCH_SUFFIXES and torch_format(path):
            if not trust_code:
                raise InputError(
                    f"{path} is in a format that can run code, so it isn't loaded unasked from {source}. "
                    "If you trust these files, give trust_code=true, or a pattern such as "
                    f"'{path.parent / ('*' + path.suffix)}'. Or give a pattern that leaves them out."
                )
            found.append(path)
        elif _is_plain_policy(path):
            found.append(path)
    if not found:
        raise InputError(
            f"No policy was found in {source}. Folders are searched for Stable-Baselines3 .zip, DOPE .pkl, "
            "d3rlpy, LightGBM, XGBoost, .onnx, .safetensors, TorchScript and torch.export files. "
            "Name any other policy directly, or by a pattern such as '*.joblib'."
        )
    return found


def _may_be_policy(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_model = suffix in PICKLE_SUFFIXES and is_pickled_model(path)
    return is_model or suffix in TORCH_SUFFIXES + HDF5_SUFFIXES + YAML_SUFFIXES


def _is_plain_policy(path: Path) -> bool:
    """Damaged files count, so that they are reported instead of missing from a ranking."""
    suffix = path.suffix.lower()
    if suffix == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "policy.pth" in archive.namelist()
    if suffix == ".pkl":
        return is_dope(path)
    if suffix in BOOSTER_SUFFIXES:
        return booster_library(path) is not None
    if suffix in TORCH_SUFFIXES:
        return has_settings(path)
    return suffix in (".zip", ".d3", ".onnx", ".safetensors")


def file_named(text: str) -> str | None:
    """The part of a source that names a file: all of it, or what comes before `:name`."""
    # Stable-Baselines3 adds the suffix when it saves, so its users are used to leaving it out.
    names = (text, f"{text}.zip", text.rpartition(":")[0])
    return next((name for name in names if os.path.isfile(os.path.expanduser(name))), None)


def distinct_names(paths: list[Path]) -> list[str]:
    """The files' stems, or if those collide, the parts of their paths that differ."""
    if len({path.stem for path in paths}) == len(set(paths)):
        return [path.stem for path in paths]
    twins = Counter(path.with_suffix("") for path in set(paths))
    parts = [
        (path if twins[path.with_suffix("")] > 1 else path.with_suffix("")).absolute().parts for path in paths
    ]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts)) > 1 and len({each[end] for each in parts}) == 1:
            parts = [each[rest] for each in parts]
    return ["/".join(each) for each in parts]
