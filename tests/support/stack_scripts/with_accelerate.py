import regression
from accelerate import Accelerator

accelerator = Accelerator()
prepared = accelerator.prepare(regression.model, regression.optimizer, regression.batches)
regression.fit(*prepared, accelerator.backward)
regression.say_result(accelerator.process_index, accelerator.num_processes)
accelerator.wait_for_everyone()
accelerator.end_training()
