"""Models of scikit-learn, LightGBM and XGBoost, trained here, with their own predictions."""

import numpy as np
import onnxmltools
import skl2onnx
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx.common.data_types import StringTensorType
from sklearn import datasets
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

FEATURES = 30
SAMPLE_ROWS = 300
ZIPMAP_OUTPUTS = ("output_label", "output_probability")


def _table(classes, missing=0.0):
    x, y = datasets.make_classification(
        5000, FEATURES, n_informative=15, n_classes=classes, random_state=0
    )
    x[np.random.default_rng(0).random(x.shape) < missing] = np.nan
    return x.astype(np.float32), y


def _save(model, proto, estimator, rows, input_name, outputs):
    model.path.write_bytes(proto.SerializeToString())
    for part in (rows[:SAMPLE_ROWS], rows[-1:]):
        predictions = (estimator.predict(part), estimator.predict_proba(part))
        model.add_sample({input_name: part}, dict(zip(outputs, predictions, strict=True)))


def sklearn_pipeline(model):
    """Imputed and scaled numbers beside a one-hot category, with strings for labels."""
    x, y = _table(3, missing=0.05)
    x[:, 0] = (y + np.random.default_rng(1).integers(0, 3, len(y))) % 4
    columns = ColumnTransformer(
        [
            ("category", OneHotEncoder(sparse_output=False), [0]),
            ("numbers", make_pipeline(SimpleImputer(), StandardScaler()), [*range(1, FEATURES)]),
        ]
    )
    labels = np.array(["low", "middle", "high"])[y]
    pipeline = make_pipeline(columns, LogisticRegression()).fit(x, labels)
    _save(model, skl2onnx.to_onnx(pipeline, x[:1]), pipeline, x, "X", ZIPMAP_OUTPUTS)


def sklearn_forest(model):
    x, y = datasets.load_digits(return_X_y=True)
    x = x.astype(np.float32)
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0).fit(x, y)
    _save(model, skl2onnx.to_onnx(forest, x[:1]), forest, x, "X", ZIPMAP_OUTPUTS)


def sklearn_tfidf(model):
    rng = np.random.default_rng(0)
    topics = ["Kernel thread cache vector tile", "flour Butter oven sugar dough"]
    # No word has one letter: scikit-learn skips those, and skl2onnx's tokenizer does not.
    common = " the an of, with AND very good. new"
    y = rng.integers(0, 2, 400)
    texts = [" ".join(rng.choice((topics[k] + common).split(), rng.integers(3, 15))) for k in y]
    vectorizer = TfidfVectorizer(ngram_range=(1, 2))
    pipeline = make_pipeline(vectorizer, LogisticRegression()).fit(texts, y)
    proto = skl2onnx.to_onnx(pipeline, initial_types=[("text", StringTensorType([None]))])
    _save(model, proto, pipeline, np.array(texts, object), "text", ZIPMAP_OUTPUTS)


def sklearn_hasher(model):
    rng = np.random.default_rng(0)
    words = rng.choice(["kernel", "thread", "cache", "Größe", "oven", "sugar"], (400, 3))
    hasher = FeatureHasher(32, input_type="string", dtype=np.float32)
    pipeline = make_pipeline(hasher, LogisticRegression()).fit(words, (words == "oven").sum(1))
    proto = skl2onnx.to_onnx(pipeline, initial_types=[("words", StringTensorType([None, 3]))])
    _save(model, proto, pipeline, words.astype(object), "words", ZIPMAP_OUTPUTS)


def lightgbm(model):
    from lightgbm import LGBMClassifier

    x, y = _table(3, missing=0.02)
    booster = LGBMClassifier(n_estimators=60, n_jobs=1, random_state=0, verbose=-1).fit(x, y)
    types = [("X", FloatTensorType([None, FEATURES]))]
    proto = onnxmltools.convert_lightgbm(booster, initial_types=types)
    _save(model, proto, booster, x, "X", ("label", "probabilities"))


def xgboost(model):
    from xgboost import XGBClassifier

    x, y = _table(2, missing=0.02)
    booster = XGBClassifier(n_estimators=200, learning_rate=0.1, n_jobs=1).fit(x, y)
    types = [("X", FloatTensorType([None, FEATURES]))]
    proto = onnxmltools.convert_xgboost(booster, initial_types=types)
    _save(model, proto, booster, x, "X", ("label", "probabilities"))
