"""The session that programs get through the switch."""

from __future__ import annotations

import copy
from typing import Any

from ort_core import session
from ort_core.options import SessionOptions


class InferenceSession(session.InferenceSession):
    """As in onnxruntime, a provider or option that cannot be had gives only a warning."""

    _lenient = True

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: SessionOptions | None = None,
        providers: Any = None,
        provider_options: Any = None,
        **ignored: object,
    ) -> None:
        if isinstance(sess_options, SessionOptions) and sess_options.intra_op_num_threads < 0:
            sess_options = copy.copy(sess_options)
            sess_options.intra_op_num_threads = 0
        super().__init__(path_or_bytes, sess_options, providers, provider_options)
