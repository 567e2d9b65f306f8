"""python train.py -m lr=0.1,0.01 hydra/launcher=oarlock"""

import logging

import hydra
from omegaconf import DictConfig


@hydra.main(version_base=None, config_path=".", config_name="config")
def train(config: DictConfig) -> float:
    weight = 0.0
    for _ in range(config.steps):
        weight -= config.lr * 2 * (weight - 3)
    loss = (weight - 3) ** 2
    logging.info("lr %s: loss %.4f", config.lr, loss)
    return loss


if __name__ == "__main__":
    train()
