"""Fitted scikit-learn, LightGBM and XGBoost models, and their files. No library is imported unless used."""

import json
import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from gymnasium import spaces
from scipy.special import softmax

from deep_minmax.core.errors import InputError
from deep_minmax.data.names import listed
from deep_minmax.data.spaces import Array
from deep_minmax.data.transitions import Transitions
from deep_minmax.policies.options import PolicyOptions
from deep_minmax.policies.wording import TablePolicy, Wording, meaning

BOOSTER_SUFFIXES = (".txt", ".json", ".ubj", ".model")


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


def booster_library(path: Path) -> str | None:
    """The library whose own format the file is in."""
    head = _head(path)
    if re.match(rb"tree\s+version=", head):
        return "lightgbm"
    return "xgboost" if re.match(rb"(?s)\{.{1,16}learner", head) else None


def is_pickled_model(path: Path) -> bool:
    return path.suffix.lower() == ".joblib" or bool(re.search(rb"sklearn|lightgbm|xgboost", _head(path)))


def load_pickled(path: Path, options: PolicyOptions) -> Any:
    if not options.trust_code:
        raise InputError(
            f"{path} is a pickle and not a DOPE policy, so loading it would run code. If you trust it, give "
            "trust_code=true (policy_options.trust_code=true on the command line)."
        )
    try:
        return joblib.load(path)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} needs code that isn't here ({error}). Install the version that saved it, or load it in "
            "a Python file that defines what it needs, and give file.py:name."
        ) from error


def load_booster(path: Path, _: PolicyOptions) -> Any:
    if (name := booster_library(path)) is None:
        raise InputError(f"{path} is not a model from LightGBM's or XGBoost's save_model.")
    try:
        library = import_module(name)
    except ImportError:
        raise InputError(f"{path} needs {name}. Install it with: pip install {name}") from None
    # Given the content, XGBoost doesn't go by the suffix, and neither library has to encode the path.
    if name == "xgboost":
        return library.Booster(model_file=bytearray(path.read_bytes()))
    return library.Booster(model_str=path.read_text("utf-8"))


def _library(model: Any) -> str:
    homes = (base.__module__.partition(".")[0] for base in type(model).__mro__)
    return next((home for home in homes if home in ("lightgbm", "xgboost")), "")


class BoosterModel:
    """A bare Booster, with scikit-learn's interface. Its classes are numbers: it keeps no labels."""

    def __init__(self, booster: Any) -> None:
        self.booster = booster
        if _library(booster) == "lightgbm":
            self.feature_names_in_, self.n_features_in_ = booster.feature_name(), booster.num_feature()
            header = booster.dump_model(num_iteration=1)
            objective, classes = header.get("objective", ""), header["num_class"]
        else:
            self.feature_names_in_, self.n_features_in_ = booster.feature_names, booster.num_features()
            learner = json.loads(booster.save_config())["learner"]
            objective, classes = learner["objective"]["name"], learner["learner_model_param"]["num_class"]
        self.gives_margins = objective in ("multi:softmax", "binary:logitraw")
        if objective.startswith(("binary", "multi")):
            self.classes_ = np.arange(max(2, int(classes)))

    def _scores(self, features: Any) -> Array:
        if _library(self.booster) == "lightgbm":
            return np.asarray(self.booster.predict(features))
        rounds = int(self.booster.attr("best_iteration") or -1) + 1  # As XGBClassifier, after early stopping.
        kind = "margin" if self.gives_margins else "value"
        return np.asarray(
            self.booster.inplace_predict(features, iteration_range=(0, rounds), predict_type=kind)
        )

    def predict_proba(self, features: Any) -> Array:
        scores = self._scores(features)
        if scores.ndim == 1:
            scores = np.column_stack([0 * scores if self.gives_margins else 1 - scores, scores])
        chances: Array = softmax(scores, 1) if self.gives_margins else scores / scores.sum(1, keepdims=True)
        return chances

    def predict(self, features: Any) -> Array:
        is_classifier = hasattr(self, "classes_")
        return np.argmax(self.predict_proba(features), 1) if is_classifier else self._scores(features)


@dataclass(frozen=True, eq=False)
class ModelPolicy(TablePolicy):
    """A model's `predict` or, if `sampled`, its `predict_proba`."""

    model: Any
    sampled: bool

    def __post_init__(self) -> None:
        if _library(self.model) and type(self.model).__name__ == "Booster":
            object.__setattr__(self, "model", BoosterModel(self.model))
        classes = list(getattr(self.model, "classes_", ()))
        if any(np.ndim(each) or each not in range(len(self.numbering or ())) for each in classes):
            object.__setattr__(self, "numbering", None)  # It has labels, so the option is for another policy.
        if self.sampled and not (hasattr(self.model, "predict_proba") and hasattr(self.model, "classes_")):
            raise InputError(
                "This model gives no probabilities of classes, so it can't be sampled. "
                "Give a fitted classifier with predict_proba, or leave out deterministic=false."
            )

    def __call__(self, frame: pd.DataFrame) -> Any:
        return self._answer(self._features(frame, by_position=False))

    def decide(self, wording: Wording, rows: Array) -> Any:
        features = self._features(wording.table.frame(rows), by_position=not wording.is_named)
        return wording.read(self._answer(features))

    def check(self, wording: Wording) -> list[str]:
        if self.sampled and not wording.is_discrete:
            raise InputError(
                "samples classes, but the log's actions are continuous. "
                "Read the log with log.action_kind=discrete, or leave out deterministic=false."
            )
        classes = np.asarray(getattr(self.model, "classes_", ()), object)
        if wording.is_discrete and not any(isinstance(each, str) for each in classes):
            wording.places(classes)  # Classes 0, 1, 2 are not the actions 1, 2, 3, even if 0 is never chosen.
        if wording.is_named == bool(self._names):
            return []
        names = listed(self._names or wording.table.names)
        return [f"and the log don't both name their columns, so they were matched in order: {names}."]

    def check_numbering(self, data: Transitions) -> None:
        """Boosters need classes from 0, so a log's actions 1, 2, 3 are often renumbered for them."""
        classes = [str(each) for each in getattr(self.model, "classes_", ())]
        if self.numbering is not None or "0" not in classes or isinstance(data.action_space, spaces.Box):
            return
        taken = [data.action_label(i) for i in np.unique(data.action) - data.action_space.start]
        if 0 not in map(meaning, taken) and len(classes) == len(taken):
            raise InputError(
                f"has the classes {listed(classes)}, but the log takes the actions {listed(taken)}. "
                "Say which action each class stands for, with the policy option labels=[...]."
            )

    @property
    def _names(self) -> list[str]:
        names = getattr(self.model, "feature_names_in_", None)
        names = [] if names is None else list(names)
        return [] if names == [f"Column_{i}" for i in range(len(names))] else names  # LightGBM's stand-ins.

    def _answer(self, features: Any) -> Any:
        if self.sampled:
            return pd.DataFrame(self.model.predict_proba(features), columns=list(self.model.classes_))
        return self.model.predict(features)

    def _features(self, frame: pd.DataFrame, by_position: bool) -> pd.DataFrame | Array:
        names = self._names
        columns = _spread(frame, keep=names)
        # LightGBM writes a name's spaces as underscores.
        known = {str(name).replace(" ", "_"): column for name, column in columns.items()} | columns
        absent = [name for name in names if name not in known]
        if names and not absent:
            return self._typed(pd.DataFrame({name: known[name] for name in names}))
        count = getattr(self.model, "n_features_in_", len(columns))
        if (absent and not by_position) or count != len(columns):
            raise InputError(
                f"needs {f'the columns {listed(absent)}' if names else f'{count} columns'}, but the log's "
                f"observations are {listed(list(columns))}. Choose them with log.columns.observation, "
                "or give a function that picks the model's columns, with inputs=frame."
            )
        features = pd.DataFrame(columns)
        return self._typed(features.set_axis(names, axis=1)) if names else np.asarray(features)

    def _typed(self, features: pd.DataFrame) -> pd.DataFrame:
        """The boosters take categories only in pandas' type for them, which they match by label."""
        model = self.model.booster if isinstance(self.model, BoosterModel) else self.model
        if _library(model) == "lightgbm":
            booster = getattr(model, "booster_", model)
            marked = booster.params.get("categorical_column") or booster.params.get("categorical_feature")
            places = marked if booster.pandas_categorical else None
        elif _library(model) == "xgboost":
            booster = model.get_booster() if hasattr(model, "get_booster") else model
            places = [i for i, kind in enumerate(booster.feature_types or ()) if kind == "c"]
            if places and (not hasattr(booster, "get_categories") or booster.get_categories().empty()):
                raise InputError(
                    "knows its categories only by number. Train it with XGBoost 3.1 or later, "
                    "or give a function that numbers them as in training, with inputs=frame."
                )
        else:
            return features
        return features.astype(dict.fromkeys(features.columns[list(places or ())], "category"))


def _spread(frame: pd.DataFrame, keep: list[str]) -> dict[str, Any]:
    """The columns, with a column of vectors `x` as x_0, x_1, ... unless it is to be kept."""
    columns: dict[str, Any] = {}
    for name, column in frame.items():
        if name not in keep and isinstance(column.iloc[0], np.ndarray):
            values = np.stack(column.tolist()).reshape(len(column), -1)
            columns |= {f"{name}_{i}": each for i, each in enumerate(values.T)}
        else:
            columns[name] = column
    return columns
