"""The chat templates that TRL's package carries, as their models' publishers wrote them."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from headrace.config.server_args import Flags
from headrace.frontend.chat.prompt import Chat
from headrace.frontend.chat.template_files import TemplateSources
from headrace.frontend.protocol.chat import Conversation
from headrace.frontend.protocol.fields import parse
from tests.frontend.parsers.support import vocabulary

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


@cache
def chat_of(source):
    tokenizer, _ = vocabulary("added")
    return Chat(Flags(model_path=""), TemplateSources(source), SPECIAL_TOKENS, tokenizer, None, None, "Only text.")


def render(source, **body):
    return chat_of(source).render(parse(Conversation, body))


def reference(source, messages, **variables):
    options = {"add_generation_prompt": True} | SPECIAL_TOKENS | variables
    return render_jinja_template([messages], chat_template=source, **options)[0][0]
