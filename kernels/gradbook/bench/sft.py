"""The suite `sft`: the recipe `chat` under TRL's `SFTTrainer`, from its first step to its last."""

import tempfile
import time
from dataclasses import dataclass, replace

from gradbook.bench import peers, recipes
from gradbook.bench.host import CHAT
from gradbook.bench.job import Settings
from gradbook.bench.tuning import Tuning, with_their_stock
from gradbook.measure.results import Row
from gradbook.measure.timing import synchronize

METHOD = (
    "The recipe chat of the suite `host`, for 300 steps of TRL's SFTTrainer in bf16, timed around "
    "`trainer.train()`, so captures count. gradbook_replay is `patch_trainer` with its defaults. Its mean "
    "loss is checked against the stock trainer's."
)
_LOSS_TOLERANCE = 5e-3


@dataclass
class UnderTrainer(Tuning):
    def run(self, row: Row) -> Row:
        trl, steps, device = peers.load("trl"), 3 if self.settings.tiny else 300, self.settings.device
        rows = recipes.conversations(self.recipe, steps * self.recipe.batch)
        columns = {"input_ids": [ids.tolist() for ids, _ in rows], "labels": [y.tolist() for _, y in rows]}
        with tempfile.TemporaryDirectory() as folder:
            config = trl.SFTConfig(
                folder, per_device_train_batch_size=self.recipe.batch, max_steps=steps, bf16=True,
                max_length=self.recipe.length, use_cpu=device == "cpu", save_strategy="no",
                logging_strategy="no", report_to=[], disable_tqdm=True,
            )  # fmt: skip
            model, data = (
                recipes.build(self.recipe, "eager", device),
                peers.load("datasets").Dataset.from_dict(columns),
            )
            trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=recipes.tokenizer())
            trainer.remove_callback(peers.load("transformers").PrinterCallback)
            if self.candidate != "eager":
                peers.load("gradbook.hf").patch_trainer(trainer, strict=True)
            start, loss = time.perf_counter(), trainer.train().training_loss
            synchronize(device)
            seconds = time.perf_counter() - start
        metrics = {"loss": loss, "tokens_per_s": sum(len(ids) for ids, _ in rows) / seconds}
        return replace(row, ms=seconds / steps * 1e3, rounds=steps, metrics=metrics)


def sft(settings: Settings) -> list[Tuning]:
    jobs = [
        UnderTrainer("sft", "chat", CHAT, candidate, settings) for candidate in ("eager", "gradbook_replay")
    ]
    return with_their_stock(jobs, {"chat": "chat"})


def checked(rows: list[Row]) -> list[Row]:
    """The rows, with no time for a run whose mean loss is not the stock trainer's."""
    stock = next((row for row in rows if (row.candidate, row.failure) == ("eager", None)), None)

    def check(row: Row) -> Row:
        if row.failure is not None:
            return row
        blank = Row(row.suite, row.case, row.shape, row.candidate)
        if stock is None:
            return replace(blank, failure="not checked: the stock trainer did not run")
        if not (drift := abs(row["loss"] / stock["loss"] - 1)) <= _LOSS_TOLERANCE:
            return replace(blank, failure=f"wrong result: the loss is {drift:.3g} from stock's")
        return replace(row, metrics=row.metrics | {"error": drift})

    return [check(row) for row in rows]
