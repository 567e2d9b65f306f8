import os

import lightning
import regression

fabric = lightning.Fabric()
if "LT_CLI_USED" not in os.environ:  # `fabric run` forbids the call
    fabric.launch()
model, optimizer = fabric.setup(regression.model, regression.optimizer)
regression.fit(model, optimizer, fabric.setup_dataloaders(regression.batches), fabric.backward)
regression.say_result(fabric.global_rank, fabric.world_size)
fabric.barrier()
