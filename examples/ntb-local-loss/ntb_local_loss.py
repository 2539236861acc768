import torch

import neurobench_temporal as ntb

ntb.require_contract(1)


class LocalLoss(ntb.LearningRule):
    """Each layer learns from a loss of its own, and no gradient passes between layers.

    The lower layers predict the class through fixed random readouts, as in DECOLLE.
    """

    name = "local-loss"
    citation = "After Kaiser, Mostafa and Neftci, Frontiers in Neuroscience 2020"

    def train_step(self, network, batch, state, update):
        layers = network.chain()
        if not layers or network.task.per_step or network.encoder is not None:
            raise ntb.UserError("local-loss needs a plain chain of layers, and one label a sample.")
        x, weights = batch.inputs, network.time_weights(batch.inputs, batch.lengths)
        # Seeded, so that the readouts are the same at every step and need no checkpoint.
        random = torch.Generator().manual_seed(0)
        for layer in layers:
            x, _ = layer(x.detach(), None, batch.lengths)
            pooled = torch.einsum("tb,tbn->bn", weights, x)
            if layer is layers[-1]:
                logits = network.decode(pooled, weights)
            else:
                readout = torch.randn(x.shape[-1], network.decoder.out_features, generator=random)
                logits = pooled @ readout.to(x) / x.shape[-1] ** 0.5
            loss = network.task.loss(logits, batch.targets)
            loss.backward()
        update()
        return loss.detach(), None


@ntb.hookimpl
def register_rules(register):
    register(LocalLoss)
