"""The encoder's loss function, and one optimization step."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from encoder.batches import Batch
from encoder.network import FrameEncoder
from encoder.optimizer import Muon
from torch import Tensor, nn
from torch.nn import functional

METRIC_NAMES = ("speaker_loss", "accuracy", "channel_cosine", "speech_loss")

_LOGIT_SCALE = 30


def compute_channel_cosine(embeddings: Tensor) -> Tensor:
    """Return the mean cosine between different speakers of a row. It is positive if the channel is encoded."""
    count = embeddings.shape[1]
    return (embeddings.sum(1).square().sum(1).mean() - count) / (count * (count - 1))


class Objective(nn.Module):
    """Additive-margin softmax over the training speakers, a channel penalty, and speech detection."""

    def __init__(self, network: FrameEncoder, class_count: int) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.centers = nn.Parameter(0.05 * torch.randn(class_count, network.embedding_size))

    @torch.no_grad()
    def initialize_centers(self, examples: Iterable[Batch]) -> None:
        """Set the center of each class to the embedding of its example, so that trained weights need no saved head."""
        self.network.eval()
        for bands, labels in examples:
            self.centers[labels.flatten()] = self.network(bands.flatten(0, 1))[0]
        self.network.train()

    def forward(self, bands: Tensor, labels: Tensor, margin: Tensor, channel_penalty: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and the values of METRIC_NAMES."""
        with torch.autocast(bands.device.type, torch.bfloat16, enabled=bands.is_cuda):
            embeddings, speech_logits = self.network(bands.flatten(0, 1))
        speech_count, targets = labels.numel(), labels.flatten()
        embeddings = embeddings[:speech_count]
        cosines = embeddings @ functional.normalize(self.centers).T
        is_target = targets[:, None] == torch.arange(len(self.centers), device=bands.device)
        speaker_loss = functional.cross_entropy(_LOGIT_SCALE * (cosines - margin * is_target), targets)
        accuracy = (cosines.argmax(1) == targets).float().mean()
        channel_cosine = compute_channel_cosine(embeddings.unflatten(0, labels.shape))
        speech_loss = functional.softplus(-speech_logits[:speech_count]).mean()
        speech_loss = speech_loss + functional.softplus(speech_logits[speech_count:]).mean()
        loss = speaker_loss + channel_penalty * channel_cosine + speech_loss / 2
        return loss, torch.stack([speaker_loss, accuracy, channel_cosine, speech_loss]).detach()


def _initialize_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


class Trainer:
    """Each step averages the gradients of `shard_count` results of `draw_batch`, with a thread for each.

    On a CPU, a shard for each core is faster than one batch on all cores.
    """

    def __init__(
        self,
        objective: Objective,
        draw_batch: Callable[[], Batch],
        weight_decay: float,
        *,
        shard_count: int,
        compiled: bool,
    ) -> None:
        self._parameters, self._shard_count = list(objective.parameters()), shard_count
        self._map = ThreadPoolExecutor(shard_count, initializer=_initialize_thread).map if shard_count > 1 else map
        self._draw_shards = lambda: self._map(lambda _: draw_batch(), range(shard_count))
        self._shards = self._draw_shards()
        self._compute_loss = torch.compile(objective, dynamic=False) if compiled else objective
        matrices = {
            name: parameter
            for name, parameter in objective.named_parameters()
            if len(parameter) > 16 and parameter[0].numel() >= 64
        }
        del matrices["centers"]
        others = [parameter for name, parameter in objective.named_parameters() if name not in matrices]
        self._optimizers = [
            Muon(matrices.values(), 0, weight_decay),
            torch.optim.AdamW(others, 0, weight_decay=0.02, fused=True),
        ]

    def run_step(self, learning_rate: float, margin: float, channel_penalty: float) -> Tensor:
        """Update the weights, and return the values of METRIC_NAMES."""

        def compute_gradients(batch: Batch) -> tuple[tuple[Tensor, ...], Tensor]:
            scalars = (batch.bands.new_full((), value) for value in (margin, channel_penalty))
            loss, metrics = self._compute_loss(*batch, *scalars)
            return torch.autograd.grad(loss / self._shard_count, self._parameters), metrics

        gradients, metrics = zip(*self._map(compute_gradients, self._shards), strict=True)
        self._shards = self._draw_shards()  # the threads draw them while the optimizers run
        for parameter, first, *others in zip(self._parameters, *gradients, strict=True):
            # The fused optimizer needs the parameter's memory layout.
            parameter.grad = torch.empty_like(parameter).copy_(sum(others, first))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(metrics).mean(0)
