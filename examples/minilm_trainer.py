"""Tune the fine-tuning of MiniLM by a Hugging Face Trainer. Nothing is added to the Trainer.

The model is downloaded by name. The sentences are made from a few words, so that the example runs quickly on a CPU.
"""

import random
import tempfile

import transformers

import autoreg

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "service", "book", "concert"]
OPINIONS = [["awful", "dull", "poor", "dreadful", "a waste"], ["superb", "lovely", "great", "delightful", "a joy"]]

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
rows = [
    {**tokenizer(f"The {thing} was {opinion}."), "label": label}
    for label, opinions in enumerate(OPINIONS)
    for opinion in opinions
    for thing in THINGS
]
random.shuffle(rows)

with tempfile.TemporaryDirectory() as folder:
    trainer = transformers.Trainer(
        model=transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2),
        args=transformers.TrainingArguments(folder, eval_strategy="epoch", save_strategy="no", num_train_epochs=3),
        train_dataset=rows[:32],
        eval_dataset=rows[32:],
        processing_class=tokenizer,
    )
    result = autoreg.tune(trainer, trainings=3)
    print(result)
    reloaded = transformers.AutoModelForSequenceClassification.from_pretrained(result.export(folder))
