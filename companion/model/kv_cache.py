"""The keys and values of the tokens so far, so that each new token costs one short pass."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


class KVCache:
    """Pass the same cache to each call of the model, with only the tokens that are new."""

    def __init__(self) -> None:
        self.keys: dict[int, Float[Tensor, "B G S d"]] = {}  # by layer
        self.values: dict[int, Float[Tensor, "B G S d"]] = {}
        self.documents: Int[Tensor, "B S"] | None = None

    @property
    def length(self) -> int:
        """How many tokens of each row it holds."""
        return self.keys[0].shape[2] if self.keys else 0

    def extend(
        self, layer: int, k: Float[Tensor, "B G T d"], v: Float[Tensor, "B G T d"]
    ) -> tuple[Float[Tensor, "B G S d"], Float[Tensor, "B G S d"]]:
        """Add one layer's new keys and values, and return all that the layer has."""
        if layer in self.keys:
            k = torch.cat([self.keys[layer], k], dim=2)
            v = torch.cat([self.values[layer], v], dim=2)
        self.keys[layer], self.values[layer] = k, v
        return k, v

    def extend_documents(self, documents: Int[Tensor, "B T"]) -> Int[Tensor, "B S"]:
        """Add the new tokens' document ids, and return those of every token."""
        if self.documents is not None:
            documents = torch.cat([self.documents, documents], dim=1)
        self.documents = documents
        return documents

    def select(self, rows: Tensor) -> None:
        """Keep these rows, in this order. Beam search uses it to follow its best beams."""
        self.keys = {layer: k[rows] for layer, k in self.keys.items()}
        self.values = {layer: v[rows] for layer, v in self.values.items()}
        if self.documents is not None:
            self.documents = self.documents[rows]


class PreallocatedCache(KVCache):
    """The same, for decoding: new tokens go into spare room, and the old ones are not copied.

    Writing in place spoils gradients, so this cache is for inference only.
    """

    def __init__(self) -> None:
        super().__init__()
        # `keys` and `values` are views of the part of these that is in use.
        self.rooms: dict[int, tuple[Tensor, Tensor]] = {}

    def extend(
        self, layer: int, k: Float[Tensor, "B G T d"], v: Float[Tensor, "B G T d"]
    ) -> tuple[Float[Tensor, "B G S d"], Float[Tensor, "B G S d"]]:
        past = self.keys[layer].shape[2] if layer in self.keys else 0
        length = past + k.shape[2]
        if layer not in self.rooms or length > self.rooms[layer][0].shape[2]:
            self.rooms[layer] = (
                _with_room(self.keys.get(layer), k),
                _with_room(self.values.get(layer), v),
            )
        keys, values = self.rooms[layer]
        keys[:, :, past:length], values[:, :, past:length] = k, v
        self._use(layer, length)
        return self.keys[layer], self.values[layer]

    def select(self, rows: Tensor) -> None:
        for layer, (keys, values) in self.rooms.items():
            self.rooms[layer] = keys[rows], values[rows]
            self._use(layer, self.keys[layer].shape[2])
        if self.documents is not None:
            self.documents = self.documents[rows]

    def _use(self, layer: int, length: int) -> None:
        keys, values = self.rooms[layer]
        self.keys[layer] = keys.narrow(2, 0, length)
        self.values[layer] = values.narrow(2, 0, length)


def _with_room(old: Tensor | None, new: Float[Tensor, "B G T d"]) -> Tensor:
    """Room for both and a quarter more, so that a growing text moves ever more rarely."""
    B, G, T, d = new.shape
    needed = T if old is None else T + old.shape[2]
    with torch.inference_mode(False):  # or else it could be written to only in that mode
        room = new.new_empty(B, G, needed + max(32, needed // 4), d)
    if old is not None:
        room[:, :, : old.shape[2]] = old
    return room
