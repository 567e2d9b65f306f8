"""Teaches a tiny GPT-2 to count, with Transformers' Trainer. A restart resumes from a checkpoint.

The model starts from random weights, so nothing is downloaded.
"""

import hashlib
import os
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

TOKENS = 32


def last_checkpoint(folder: Path) -> str | None:
    """The trainer's state is written last, so a checkpoint that has it is whole."""
    whole = [path.parent for path in folder.glob("checkpoint-*/trainer_state.json")]
    return max(map(str, whole), key=lambda path: int(path.rpartition("-")[2]), default=None)


def main() -> None:
    folder = Path(os.environ.get("OARLOCK_OUTPUT_DIR", "output"))
    arguments = TrainingArguments(
        output_dir=str(folder),
        max_steps=60,
        learning_rate=0.01,
        save_steps=20,
        save_total_limit=2,
        logging_steps=20,
        disable_tqdm=True,
        report_to="none",
    )
    set_seed(0)
    shape = {"vocab_size": TOKENS, "n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0))
    counting = (torch.arange(TOKENS * 5)[:, None] + torch.arange(8)) % TOKENS
    rows = [{"input_ids": row, "labels": row} for row in counting]

    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=last_checkpoint(folder))

    with torch.no_grad():
        loss = model.cpu()(counting, labels=counting).loss.item()
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    rank = f"rank {arguments.process_index} of {arguments.world_size}"
    print(f"{rank}: final loss {loss:.6f}, weights {digest}\n", end="")


if __name__ == "__main__":
    main()
