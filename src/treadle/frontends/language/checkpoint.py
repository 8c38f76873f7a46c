"""A language model as its files describe it, whatever their format."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from treadle.errors import ModelError
from treadle.frontends.language.attachments import Vocabulary
from treadle.frontends.language.rotary import Rotary
from treadle.frontends.language.tensors import Tensor
from treadle.frozen import frozen


@frozen
class Family:
    """How a family's layers differ from Llama's. Any of them may have biases."""

    #: Of the feed-forward gate.
    activation: str = "silu"
    #: Queries and keys are normalized, head by head.
    normalizes_heads: bool = False
    #: What attention and the feed-forward network add to the stream is normalized too.
    normalizes_results: bool = False
    #: Embeddings are multiplied by the root of their width.
    scales_embeddings: bool = False
    #: Q, K and V are stored as one tensor, and so are gate and up.
    is_fused: bool = False
    #: If not 0, every so many layers one sees all the context, and the others have the window.
    full_every: int = 0


#: By GGUF's name. Mistral is Llama with a window.
FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(normalizes_heads=True),
    "gemma2": Family("gelu_tanh", normalizes_results=True, scales_embeddings=True, full_every=2),
    "gemma3": Family(
        "gelu_tanh",
        normalizes_heads=True,
        normalizes_results=True,
        scales_embeddings=True,
        full_every=6,
    ),
    "phi3": Family(is_fused=True),
}


@frozen
class Layer:
    rotary: Rotary
    #: How many of the latest tokens attention sees, if not all.
    window: int | None = None


@frozen
class Description:
    family: Family
    layers: tuple[Layer, ...]
    width: int
    #: Of the feed-forward network.
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    #: The most tokens that it was trained on.
    context: int
    epsilon: float
    score_scale: float
    #: If not 0, scores or logits are squeezed to within so much of zero, by tanh.
    score_cap: float = 0.0
    logit_cap: float = 0.0
    #: What is added to the weights of each normalization.
    norm_offset: float = 0.0

    @property
    def short_context(self) -> int:
        """If not 0, a longer context needs rotary's other frequencies."""
        return max(each.rotary.short_context for each in self.layers)

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.kv_heads} heads of keys")
        if (turned := max(2 * len(x.rotary.frequencies) for x in self.layers)) > self.head_size:
            raise ModelError(f"{turned} elements of a head of {self.head_size} cannot be rotated")


@frozen
class Checkpoint:
    description: Description
    #: By GGUF's names. The rows of Q and K have rotary's pairs half a head apart.
    tensors: Mapping[str, Tensor]
    vocabulary: Callable[[], Vocabulary] = Vocabulary


def slides(layers: int, full_every: int) -> list[bool]:
    """Whether each layer has the window, if there is one."""
    return [not full_every or (number + 1) % full_every != 0 for number in range(layers)]


def check_depth(layers: int, tensors: Mapping[str, Tensor]) -> int:
    """Before anything is made for each layer."""
    if layers > len(tensors):
        raise ModelError(f"it should have {layers} layers, but has only {len(tensors)} tensors")
    return layers
