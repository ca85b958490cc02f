"""The sampling fields, which every API spells alike."""

from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from pydantic import BeforeValidator, Field

from ds4.engine.request import Sampling
from ds4.server.common.shapes import Integer, Shape, expecting
from ds4.service.options import checks
from ds4.service.requests import Generation

# These upper bounds are the HTTP APIs' own. The service checks the rest for every caller.
Penalty = Annotated[checks.Number, Field(ge=-2, le=2)]
Factor = Annotated[checks.Factor, Field(le=100)]
Alternatives = Annotated[Integer, Field(ge=0, le=20)]
_TokenId = Annotated[str, Field(pattern="^[0-9]{1,9}$"), expecting("keyed by token ids")]
Biases = Annotated[
    dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]],
    BeforeValidator(lambda given: {} if given == [] else given),  # llama.cpp's clients send [].
]


class SamplingFields(Shape):
    unsupported: ClassVar[Mapping[str, Sequence[object]]] = {
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "mirostat": (0,),
        "tfs_z": (1,),
        "typical_p": (1,),
        "xtc_probability": (0,),
    }

    temperature: Annotated[checks.Temperature, Field(le=100)] | None = None
    top_p: checks.Probability | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    min_p: checks.Probability | None = None
    repetition_penalty: Factor | None = None
    repeat_penalty: Factor | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Biases = Field(default_factory=dict)
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    ignore_eos: bool = False

    def build_generation(
        self,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        logprobs: int | None = None,
        n: int = 1,
    ) -> Generation:
        # Clients of vLLM and llama.cpp write "no seed" as -1.
        sampling = Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**64,
        )
        return Generation(
            sampling=sampling,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            stop=tuple(stop),
            n=n,
            logprobs=logprobs,
            ignore_eos=self.ignore_eos,
        )
