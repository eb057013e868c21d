"""Pickling what holds a user's functions. Lambdas and closures go by value, which `pickle` alone cannot do."""

import io
import pickle
from typing import Any


class ByValue:
    """An object whose attributes are pickled with cloudpickle, whichever pickler was given it."""

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, ByValue):  # in one stream, as a function may refer back to its model
                    return object.__new__, (type(value),), vars(value)
                return super().reducer_override(value)

        stream = io.BytesIO()
        Pickler(stream).dump(self)
        return pickle.loads, (stream.getvalue(),)

    # These objects are immutable, so a copy may be the original.
    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self
