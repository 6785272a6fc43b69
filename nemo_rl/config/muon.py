"""This module defines the `kwargs` of `policy.optimizer.name=muon`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nemo_rl.config.section import Count, NonNegative, Number, Section

MUON = "muon"
_Decay = Annotated[NonNegative, Field(lt=1)]


class MuonSettings(Section):
    """These are AdamW's arguments, and some more, so that a config can change just its `name`.

    docs/guides/muon.md explains them.
    """

    lr: NonNegative
    weight_decay: NonNegative = 0.01
    betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    adamw_lr: NonNegative | None = None
    momentum: _Decay = 0.95
    nesterov: bool = True
    ns_steps: Count = 5
    ns_coefficients: tuple[Number, Number, Number] = (3.4445, -4.775, 2.0315)
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"

    @model_validator(mode="after")
    def _adamw_has_a_rate(self) -> Self:
        if self.adjust_lr_fn == "original" and self.adamw_lr is None:
            raise ValueError(
                "adjust_lr_fn=original needs an lr far too large for AdamW; set adamw_lr too"
            )
        return self
