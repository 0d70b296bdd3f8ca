"""Which tokens' rows a LoRA run has to train, because its starting model never has."""

from safetensors import safe_open
from torch import Tensor

from companion.hub import base_of, find_model
from companion.model.embeddings import BY_TOKEN
from companion.model.folder import read_tensors, weight_files
from companion.model.token_rows import never_trained
from companion.recipe import Recipe
from companion.tokenizer import Tokenizer
from companion.train.new_vocabulary import new_tokens


def rows_to_train(recipe: Recipe, tokenizer: Tokenizer) -> list[int]:
    """Tokens that the recipe's tokenizer adds and, for SFT, the chat template's untrained ones."""
    if not (recipe.lora.rank and recipe.init_from and recipe.objective in ("pretrain", "sft")):
        return []
    ids = set(new_tokens(recipe.init_from, tokenizer) if recipe.tokenizer else [])
    if recipe.objective == "sft":
        spelled = map(tokenizer.token_id, tokenizer._chat.template.own_tokens)
        known = [token for token in spelled if token is not None]
        for matrix in _tables(recipe.init_from):
            ids.update(never_trained(matrix, [token for token in known if token < len(matrix)]))
    return sorted(ids)


def _tables(name: str) -> list[Tensor]:
    """A model's embedding and head, of any architecture, read without the rest."""
    folder = find_model(name)
    folder = find_model(base_of(folder) or folder)
    found: dict[str, Tensor] = {}
    for file in weight_files(folder):
        if file.suffix != ".safetensors":
            found = read_tensors(folder, None)
            break
        with safe_open(file, "pt") as stored:
            found |= {key: stored.get_tensor(key) for key in filter(BY_TOKEN.search, stored.keys())}
    return [weight for key, weight in found.items() if BY_TOKEN.search(key) and weight.ndim == 2]
