"""Three sites tune LoRA adapters on a pretrained encoder. See docs/transformers.md."""

import argparse
import multiprocessing
import subprocess
import sys

import notes
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    Trainer,
    TrainingArguments,
    set_seed,
)

import fedscaffold.torch
import fedscaffold.transformers
from fedscaffold import Client, Coordinator
from fedscaffold_service import LocalService

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SITES, ROUNDS = ["north", "south", "west"], 5


def base(four_bit: bool):
    options = {}
    if four_bit:
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["classifier"]
        )
        options = {"quantization_config": nf4, "device_map": "auto"}
    return AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=3, **options)


def with_adapters(four_bit: bool):
    return get_peft_model(base(four_bit), LoraConfig(task_type="SEQ_CLS", r=8))


def train_site(address: str, site: int, four_bit: bool) -> None:
    torch.set_num_threads(1)
    model, tokenizer = with_adapters(four_bit), AutoTokenizer.from_pretrained(ENCODER)
    rows = [{**tokenizer(text), "labels": label} for text, label in notes.of_site(site)]
    args = TrainingArguments(
        SITES[site],
        max_steps=3,  # one round's work
        learning_rate=5e-3,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
    with Client(address, job="triage", name=SITES[site]) as client:
        fedscaffold.transformers.train(client, trainer)


def accuracy(model) -> float:
    texts, labels = zip(*notes.held_out(), strict=True)
    batch = AutoTokenizer.from_pretrained(ENCODER)(list(texts), padding=True, return_tensors="pt")
    with torch.no_grad():
        predicted = model.eval()(**batch.to(model.device)).logits.argmax(1).cpu()
    return (predicted == torch.tensor(labels)).float().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--4-bit", dest="four_bit", action="store_true", help="QLoRA; it needs bitsandbytes"
    )
    four_bit = parser.parse_args().four_bit
    set_seed(0)
    model = with_adapters(four_bit)
    model.save_pretrained("adapter")  # for its settings, which the job does not hold
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["fedscaffold.transformers", "peft"])
    with LocalService() as service, Coordinator(service.address) as coordinator:
        fedscaffold.torch.create_job(coordinator, "triage", model, rounds=ROUNDS, sites=SITES)
        print(f"accuracy before: {accuracy(model):.0%}")
        with processes.Pool(len(SITES)) as pool:
            pool.starmap(
                train_site, [(service.address, site, four_bit) for site in range(len(SITES))], 1
            )
        export = ["job", "export", "triage", "adapter", "--address", service.address]
        subprocess.run([sys.executable, "-m", "fedscaffold_service", *export], check=True)
    tuned = PeftModel.from_pretrained(base(four_bit), "adapter")
    print(f"accuracy after: {accuracy(tuned):.0%}")


if __name__ == "__main__":
    main()
