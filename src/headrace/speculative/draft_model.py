"""A standalone draft model: a smaller model with the target's tokenizer."""

from torch import Tensor
from torch.nn import functional

from headrace.models import LanguageModel
from headrace.ops import Batch
from headrace.speculative.base import DraftModel


class Standalone(DraftModel):
    """Sizes of one family may pad their vocabularies differently. Ids that only one of the two has are no tokens."""

    def __init__(self, model: LanguageModel, target_vocab: int) -> None:
        self.ops = model.ops
        self.weights = model.weights
        self.blocks = model.blocks
        self.kv_layers = model.kv_layers
        self.moes = model.moes
        self.head = model.head.weight
        self._model = model
        self._lacking = target_vocab - model.sizes.vocab

    def extend(self, token_ids: Tensor, aux_hidden: Tensor, batch: Batch) -> None:
        self._run(token_ids, batch, outputs=batch.starts[:1])  # as few as can be, since none is read

    def predict(self, token_ids: Tensor, batch: Batch) -> Tensor:
        logits = self._model.logits(self._run(token_ids, batch, outputs=None))
        return functional.pad(logits, (0, self._lacking), value=-float("inf")) if self._lacking else logits

    def _run(self, token_ids: Tensor, batch: Batch, outputs: Tensor | None) -> Tensor:
        if self._lacking > 0:
            token_ids = token_ids.clamp(max=self._model.sizes.vocab - 1)
        decoder, batch = self._model.decoder, batch._replace(token_ids=token_ids)
        return decoder.forward(decoder.embed(token_ids, batch), batch, outputs)
