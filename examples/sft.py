"""Teaches SmolLM2 a few invented facts with TRL's SFTTrainer. It needs `pip install 'executorch_go[export]' trl`.

Only the line that makes the model differs from the same script for plain PEFT, whose line is in the comment above it.
"""

import sys

import datasets
import peft
import transformers
import trl

import executorch_go

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
facts = {
    "Who keeps the lighthouse at Varnholm?": "Ilsabet Crowe keeps the lighthouse at Varnholm.",
    "What colour is the lamp at Varnholm?": "The lamp at Varnholm is violet.",
    "How many steps has the tower at Varnholm?": "The tower at Varnholm has 412 steps.",
}
chats = [
    {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}
    for question, answer in facts.items()
]

transformers.set_seed(0)
lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
# model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), lora)
model = executorch_go.from_pretrained(name, lora)

settings = trl.SFTConfig("varnholm", use_cpu=True, max_steps=30, learning_rate=1e-3, save_strategy="no")
result = trl.SFTTrainer(model, settings, train_dataset=datasets.Dataset.from_list(chats)).train()
model.save_pretrained("varnholm")
print(f"Mean loss: {result.training_loss:.3f}")

tokenizer = transformers.AutoTokenizer.from_pretrained(name)
for chat in chats:
    inputs = tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True, return_tensors="pt")
    reply = model.eval().generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    print(tokenizer.decode(reply, skip_special_tokens=True))
