"""Upload an export to the Hugging Face hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from companion.console import note
from companion.errors import CompanionError, first_line
from companion.hub import TOKEN_WITHHELD, withholds_token

WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")


def check_push(repository: str) -> None:
    """What can be known without the network, and so before the export."""
    import huggingface_hub as hub

    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository, re.ASCII):
        raise CompanionError(f"--push takes a hub name as owner/name, not {repository!r}.")
    if not hub.get_token():
        raise CompanionError("--push needs a token that may write. Run `hf auth login` first.")
    if withholds_token():
        raise CompanionError(f"--push needs your token. {TOKEN_WITHHELD} Or unset HF_ENDPOINT.")


def push(files: Sequence[Path], repository: str, public: bool = False) -> str:
    """Add the files in one commit, and return the model's address."""
    import huggingface_hub as hub

    api = hub.HfApi()
    kept = f"The export is in {files[0].parent}, and `hf upload` can send it from there."
    try:
        address = api.create_repo(repository, private=not public, exist_ok=True)
        there = api.model_info(repository)
        is_private, ours = there.private, {file.name for file in files}
        for name in (file.rfilename for file in there.siblings or []):
            if name in ours or name.lower().endswith(WEIGHTS):
                raise CompanionError(
                    f"{repository} already holds {name!r}, so nothing was uploaded. Choose "
                    f"another name. {kept}"
                )
        if not is_private and not public:
            raise CompanionError(
                f"{repository} already exists and is public, so nothing was uploaded. Choose "
                f"another name, or add --public. {kept}"
            )
        additions = [hub.CommitOperationAdd(file.name, file) for file in files]
        api.create_commit(repository, additions, commit_message="Add the exported model")
    except CompanionError:
        raise
    except Exception as error:  # the hub's own errors, and those of whichever HTTP client it uses
        raise CompanionError(
            f"Could not push to {repository} ({first_line(error)}). Check the network, and that "
            f"your token may write there. {kept}"
        ) from error
    if is_private and public:
        note(f"{repository} already existed as a private model, and stays private.")
    return str(address)
