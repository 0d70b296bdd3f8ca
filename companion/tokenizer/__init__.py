"""Train, load and save tokenizers, and turn conversations into tokens."""

from companion.tokenizer.messages import Message
from companion.tokenizer.tokenizer import Tokenizer, load_tokenizer, save_tokenizer
from companion.tokenizer.train import train_tokenizer

__all__ = ["Message", "Tokenizer", "load_tokenizer", "save_tokenizer", "train_tokenizer"]
