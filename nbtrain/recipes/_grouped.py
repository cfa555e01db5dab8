"""Presets for models whose parts have optimizers of their own. They only name the groups; the updater does the rest."""

from collections.abc import Sequence
from typing import Any, Literal

from torch import nn

from nbtrain._errors import ConfigError, some
from nbtrain._nested import unwrap
from nbtrain.recipes._base import Recipe

Part = str | Sequence[str]
Order = Literal["joint", "alternating"]


class _Preset(Recipe):
    def __init__(self, parts: dict[str, Part], order: Order) -> None:
        self._parts, self.order = parts, order

    def get_parameter_groups(self) -> dict[str, list[nn.Parameter]]:
        """The parameters of each named part. A parameter in two groups is an error."""
        model = unwrap(self.model)
        groups = {group: _parameters(model, group, part) for group, part in self._named_parts(model).items()}
        owners: dict[int, list[str]] = {}
        for group, parameters in groups.items():
            for parameter in parameters:
                owners.setdefault(id(parameter), []).append(group)
        shared = [
            f"{n} ({' and '.join(owners[id(p)])})" for n, p in model.named_parameters() if owners.get(id(p), [])[1:]
        ]
        if shared:
            raise ConfigError(f"These parameters are in two groups, and would be updated twice: {some(shared)}.")
        return groups

    def train_step(self, batch: Any, criterion: Any, optimizer_idx: int | None = None) -> tuple[Any, dict[str, Any]]:
        """The losses in the model's result: a `<group>_loss` for each group, and any `update_<group>` flags."""
        if criterion is not None and optimizer_idx is not None:
            raise ConfigError("Alternating updates need a loss for each group from the model; leave out loss=.")
        return super().train_step(batch, criterion, optimizer_idx)

    def _named_parts(self, model: nn.Module) -> dict[str, Part]:
        return self._parts


def _parameters(model: nn.Module, group: str, part: Part) -> list[nn.Parameter]:
    found: dict[int, nn.Parameter] = {}
    for name in [part] if isinstance(part, str) else part:
        named = model.named_parameters(remove_duplicate=False)
        inside = {id(p): p for full, p in named if full == name or full.startswith(f"{name}.")}
        if not inside:
            children = some(child for child, _ in model.named_children())
            raise ConfigError(
                f"The group {group!r} needs the model's {name!r}, but no parameters have that name. The model has: "
                f"{children}. Name the part in the recipe's arguments."
            )
        found |= inside
    return list(found.values())


class Coupled(_Preset):
    """An encoder and a decoder with an optimizer each.

    The model's result has `encoder_loss` and `decoder_loss`, and may have `update_encoder` and `update_decoder`.
    Each argument names one or more submodules or parameters. `order` is "joint" or "alternating".

    Examples:
        >>> Trainer(model, x, recipe=Coupled(encoder=["body", "to_latent"]), lr=[1e-3, 1e-4])
    """

    def __init__(self, *, encoder: Part = "encoder", decoder: Part = "decoder", order: Order = "joint") -> None:
        super().__init__({"encoder": encoder, "decoder": decoder}, order)


class Adversarial(_Preset):
    """A generator, or an autoencoder, and a discriminator, in that order.

    The model's result has `generator_loss` (or `autoencoder_loss`) and `discriminator_loss`. Each loss trains only
    its own group, so nothing needs detaching. With `order="alternating"` the discriminator sees the updated
    generator, and a `forward` that has an `optimizer_idx` argument need only compute that group's loss.

    Examples:
        >>> Trainer(gan, x, recipe=Adversarial(order="alternating"), lr=2e-4)
    """

    def __init__(
        self,
        *,
        generator: Part | None = None,
        autoencoder: Part | None = None,
        discriminator: Part = "discriminator",
        order: Order = "joint",
    ) -> None:
        if generator is not None and autoencoder is not None:
            raise ConfigError("Adversarial takes generator= or autoencoder=, not both.")
        parts = {"generator": generator, "autoencoder": autoencoder, "discriminator": discriminator}
        super().__init__({group: part for group, part in parts.items() if part is not None}, order)

    def _named_parts(self, model: nn.Module) -> dict[str, Part]:
        if len(self._parts) == 2:
            return self._parts
        if hasattr(model, "generator") or not (hasattr(model, "autoencoder") or hasattr(model, "encoder")):
            return {"generator": "generator", **self._parts}
        return {
            "autoencoder": "autoencoder" if hasattr(model, "autoencoder") else ["encoder", "decoder"],
            **self._parts,
        }


class CoupledAdversarial(_Preset):
    """An encoder, a decoder and a discriminator with an optimizer each, as in a VAE-GAN. See `Coupled`."""

    def __init__(
        self,
        *,
        encoder: Part = "encoder",
        decoder: Part = "decoder",
        discriminator: Part = "discriminator",
        order: Order = "joint",
    ) -> None:
        super().__init__({"encoder": encoder, "decoder": decoder, "discriminator": discriminator}, order)
