"""All the training examples of a run, at five bytes a token."""

import array
import hashlib
from collections.abc import Iterable

import numpy as np

from doran_jax.data.text.encoding import Encoded
from doran_jax.data.text.example import Example


class Corpus:
    def __init__(self, records: Iterable[Encoded]) -> None:
        tokens, supervised, ends = array.array("i"), bytearray(), array.array("q", [0])
        self.overlong = 0
        for encoded in records:
            self.overlong += encoded.overlong
            for example in encoded.examples:
                tokens.frombytes(example.tokens.tobytes())
                supervised += example.supervised.tobytes()
                ends.append(len(tokens))
        self.tokens, self.supervised = np.frombuffer(tokens, np.int32), np.frombuffer(supervised, bool)
        self.offsets = np.frombuffer(ends, np.int64)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Example(self.tokens[span], self.supervised[span])

    @property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max())

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for part in (self.tokens, self.supervised, self.offsets):
            digest.update(part.data)
        return digest.hexdigest()[:16]
