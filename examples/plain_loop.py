"""A loop without a Trainer. Its loader is slow, and it keeps every loss."""

import torch
from small import batches, network

from lightning_gpu_health import watch


def main():
    model, losses = network(256, 256), []
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model) as health:
        for batch in health.iterate(batches(80, delay=0.03)):
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss)  # should be loss.detach()


if __name__ == "__main__":
    main()
