"""`companion tokenizer`: train one, or extend one."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from companion.cli.options import (
    Columns,
    Documents,
    Encoding,
    Files,
    SampleChars,
    SkipBad,
    open_source,
)
from companion.cli.training import AsJson
from companion.console import warn
from companion.errors import CompanionError
from companion.folders import output_folder, refuse_to_overwrite


def train_tokenizer(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Data of any kind.")],
    vocab_size: Annotated[int, Option(help="Entries in all, with bytes and control tokens.")],
    out: Annotated[Path, Option(help="A new folder.")],
    kind: Annotated[
        Literal["bpe", "sentencepiece", "char"], Option(help="Byte-level BPE, or another kind.")
    ] = "bpe",
    sample_chars: SampleChars = 20_000_000,
    documents: Documents = "auto",
    columns: Columns = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
) -> None:
    """Learn a vocabulary from text, or from the text inside records."""
    from companion import tokenizer

    refuse_to_overwrite(out)
    source = open_source(files, documents, columns, encoding, skip_bad)
    trained = tokenizer.train_tokenizer(source.sample(sample_chars), vocab_size, kind)
    source.report()
    if trained.vocab_size < vocab_size and kind != "char":
        warn(f"the text has only enough in it for {trained.vocab_size:,} entries.")
    with output_folder(out) as draft:
        tokenizer.save_tokenizer(trained, draft)
    print(out)


def extend(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A model, a run, a hub name, or a tokenizer alone.")
    ],
    files: Files,
    new_tokens: Annotated[int, Option(min=1, help="How many tokens to learn.")],
    out: Annotated[Path, Option(help="A new folder.")],
    mode: Annotated[
        Literal["add", "replace"],
        Option(help="add grows the vocabulary. replace reuses the ids of other scripts' tokens."),
    ] = "add",
    keep: Annotated[
        list[str] | None,
        Option(metavar="SCRIPT", help="Scripts that replace must spare too, as in greek,han."),
    ] = None,
    sample_chars: SampleChars = 10_000_000,
    documents: Documents = "auto",
    columns: Columns = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = False,
    as_json: AsJson = False,
) -> None:
    """Give a tokenizer, and its model, tokens for a new language."""
    from companion.workflows import extend as workflow

    if keep and mode == "add":
        raise CompanionError("--mode add keeps every token. Leave --keep out, or use replace.")
    source = open_source(files, documents, columns, encoding, skip_bad)
    report = workflow.extend(model, source, new_tokens, out, mode, keep or (), sample_chars)
    if as_json:
        return print(json.dumps(report))
    print(f"{'':16}{'before':>9}{'after':>9}")
    print("vocabulary      {before:9,}{after:9,}".format(**report["vocab_size"]))
    print("tokens per word {before:9.2f}{after:9.2f}".format(**report["tokens_per_word"]))
    print("bytes per token {before:9.2f}{after:9.2f}".format(**report["bytes_per_token"]))
    what = "model" if report["has_model"] else "tokenizer, with no model,"
    print(f"\nThe {what} has {report['new_tokens']:,} new tokens, and is in {out}.")
