"""A gcnn model for transformers. `plain.py`, beside this file, computes it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from .plain import END_ID, LanguageModel, LayerState, Weights

IGNORED_LABEL = -100


class GcnnConfig(PretrainedConfig):
    """`gcnn` is the `config.json` of gcnn's own folder. `spelled_shape` is its shape, with an object for each layer."""

    model_type = "gcnn"


@dataclass
class GcnnState:
    """What the model keeps of the first `length` columns of a batch. Its size does not grow with them."""

    layers: list[LayerState]
    length: int
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length


@dataclass
class GcnnOutput(ModelOutput):
    """The logits are log-probabilities. Versions of transformers look for the state under either name."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    past_key_values: GcnnState | None = None
    cache: GcnnState | None = None


class GcnnForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = GcnnConfig
    # A state cannot be taken back to an earlier token, which assisted generation would need.
    _is_stateful = True

    def __init__(self, config: GcnnConfig) -> None:
        super().__init__(config)
        self.decoder = LanguageModel(config.spelled_shape, config.vocab_size, config.dropout)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Draws the parameters that no file has given."""
        for name, parameter in module.named_parameters(recurse=False):
            if name == "weight_g":
                nn.init.ones_(parameter)
            else:
                nn.init.normal_(parameter, std=0.02)

    @staticmethod
    def _fix_state_dict_key_on_load(key: str) -> tuple[str, bool]:
        """transformers 4 would take `weight_g` and `weight_v` for old names, and leave those parameters random."""
        return key, False

    def get_input_embeddings(self) -> Weights:
        return self.decoder.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        past_key_values: GcnnState | None = None,
        cache: GcnnState | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> GcnnOutput:
        """A text is read after `</s>`, unless it starts with that. Padding is passed over, wherever it is."""
        state = cache or past_key_values
        time = input_ids.shape[1]
        is_token = (torch.ones_like(input_ids) if attention_mask is None else attention_mask[:, -time:]).bool()
        ids, is_read = (input_ids, is_token) if state else _with_start(input_ids, is_token)
        # Each row's tokens move to its front, where the padding cannot reach them.
        ids = ids.gather(1, (~is_read).byte().argsort(dim=1, stable=True))
        counts = is_read.cumsum(1)[:, -time:]
        if state or use_cache:
            features, layers = self._advance(ids, counts[:, -1], state.layers if state else None)
            state = GcnnState(layers, time + (state.length if state else 0))
        else:
            features = self.decoder.features(ids)
        places = (counts[:, -logits_to_keep:, None] - 1).clamp(min=0)
        logits = self.decoder.distribution(features.take_along_dim(places, 1))

        loss = None
        if labels is not None:
            # Padding neither predicts nor is predicted.
            labels = labels.masked_fill(~(is_token & is_token.roll(1, 1)), IGNORED_LABEL)
            loss = self.loss_function(logits, labels, self.config.vocab_size, **options)
        output = GcnnOutput(loss=loss, logits=logits, past_key_values=state, cache=state)
        return output.to_tuple() if options.get("return_dict") is False else output

    def _advance(
        self, ids: Tensor, lengths: Tensor, starts: list[LayerState] | None
    ) -> tuple[Tensor, list[LayerState]]:
        """Reads the first `lengths` ids of each row. Shorter rows are read again, for the states at their ends."""
        longest = max(1, *lengths.tolist())
        features, ends = self.decoder.advance(ids[:, :longest], starts)
        for length in set(lengths.tolist()) - {longest}:
            rows = (lengths == length).nonzero()[:, 0]
            own = _select(starts, rows) if starts else []
            if length > 0:
                own = self.decoder.advance(ids[rows, :length], own or None)[1]
            ends = [
                [whole.index_copy(0, rows, part) for whole, part in zip(*layer, strict=True)]
                for layer in zip(ends, own, strict=True)
            ]
        return features, ends

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: GcnnState | None = None,
        cache: GcnnState | None = None,
        use_cache: bool = True,
        **options: Any,
    ) -> dict[str, Any]:
        state = cache or past_key_values
        return {
            "input_ids": input_ids[:, state.length if state else 0 :],
            "attention_mask": attention_mask,
            "cache": state,
            "use_cache": use_cache,
            "logits_to_keep": 1,
        }

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def _reorder_cache(self, state: GcnnState, beams: Tensor) -> GcnnState:
        return GcnnState(_select(state.layers, beams), state.length)


def _with_start(ids: Tensor, is_token: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a column of `</s>`, which counts as padding in the rows whose first token is one already."""
    has_start = ((ids == END_ID) & is_token & (is_token.cumsum(1) == 1)).any(1, keepdim=True)
    return functional.pad(ids, (1, 0), value=END_ID), torch.cat([~has_start, is_token], 1)


def _select(layers: list[LayerState], rows: Tensor) -> list[LayerState]:
    return [[part[rows] for part in layer] for layer in layers]
