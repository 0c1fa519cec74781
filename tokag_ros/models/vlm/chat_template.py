"""Tokenizes questions in a VLM's chat template. A user's text never becomes a control token."""

from __future__ import annotations

from tokenizers import Tokenizer

from tokag_ros.models import TextError
from tokag_ros.models.vlm.decoding import Tokens
from tokag_ros.models.vlm.families import Family

_QUESTION_PLACEHOLDER = "\0"


class ChatTemplate:
    """The rendered template, split at the end of the image and around the question.

    Raises TextError if `system_prompt` contains a control token.
    """

    def __init__(self, family: Family, system_prompt: str) -> None:
        self._tokenizer = tokenizer = family.processor.tokenizer
        control_tokens = [_QUESTION_PLACEHOLDER, *tokenizer.get_added_vocab()]
        if any(token in system_prompt for token in control_tokens):
            raise TextError("system_prompt contains one of the model's control tokens; remove it")
        chat = family.render_chat(system_prompt, _QUESTION_PLACEHOLDER)
        head, image_token, tail = chat.partition(family.processor.image_token)
        self.prefix = head + image_token
        self._pieces = self._split_at_question(tail)
        text_only_chat = family.render_chat("", _QUESTION_PLACEHOLDER, has_image=False)
        self._text_only_pieces = self._split_at_question(text_only_chat)
        # The plain tokenizer has the same vocabulary, without control tokens such as <|im_end|>.
        backend = tokenizer.backend_tokenizer
        self._plain_tokenizer = Tokenizer(backend.model)
        self._plain_tokenizer.normalizer = backend.normalizer
        self._plain_tokenizer.pre_tokenizer = backend.pre_tokenizer
        # After a template that ends in "Assistant:", an answer starts with a space.
        self._answer_separator = "" if tail[-1].isspace() else " "

    def encode_question(self, text: str) -> Tokens:
        """Return all tokens between the image and the answer."""
        prefix_ids, suffix_ids = self._pieces
        return (*prefix_ids, *self.encode_text(text), *suffix_ids)

    def encode_text_only_question(self, text: str) -> Tokens:
        """Return the tokens of a whole chat without an image, up to the answer."""
        prefix_ids, suffix_ids = self._text_only_pieces
        return (*prefix_ids, *self.encode_text(text), *suffix_ids)

    def encode_answer(self, text: str) -> Tokens:
        """Return the tokens that the model would generate for an answer that starts with `text`."""
        return self.encode_text(self._answer_separator + text) if text else ()

    def encode_text(self, text: str) -> Tokens:
        return tuple(self._plain_tokenizer.encode(text).ids)

    def decode_tokens(self, tokens: Tokens, *, control_tokens: bool) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=not control_tokens)
        return text

    def _split_at_question(self, chat: str) -> list[list[int]]:
        pieces = chat.split(_QUESTION_PLACEHOLDER)
        return [self._tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
